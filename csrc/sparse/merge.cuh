// Merges the parts of DeepSeek-V4's attention, turns the results back and quantises them. A warp has one head of a row.
#pragma once
#include <sparse/ptx.cuh>

#include "sparse/rotations.cuh"

struct TurnedMerge {
  const uint16_t* partials;  // [parts, rows, heads, LATENT]
  const float* weights;      // [parts, rows, heads]: log2 of their softmax denominators
  uint16_t* out;
  int rows, heads, parts;  // a lane has the weight of a part, so there are at most 32
  Rotations rotations;
};

DEVICE void merge_line(const TurnedMerge& m, int line, float (&sums)[2][8]) {
  constexpr int DEPTH = 4;  // parts in flight
  const int lane = threadIdx.x % 32, lines = m.rows * m.heads;
  uint4 values[DEPTH][2];
  const auto fetch = [&](int first) {
    UNROLL for (int i = 0; i < DEPTH; i++) UNROLL for (int half = 0; half < 2; half++) {
      const uint16_t* from = m.partials + int64_t((first + i) * lines + line) * LATENT + Rotations::column_of(half);
      values[i][half] = first + i < m.parts ? at<uint4>(from) : uint4{};
    }
  };
  const float own = lane < m.parts ? m.weights[lane * lines + line] : -INFINITY;
  fetch(0);
  float top = fmaxf(own, NO_SCORE);
  UNROLL for (int bit = 1; bit < 32; bit *= 2) top = fmaxf(top, __shfl_xor_sync(WARP, top, bit));
  const float weight = fast_exp2(own - top);
  float total = weight;
  UNROLL for (int bit = 1; bit < 32; bit *= 2) total += __shfl_xor_sync(WARP, total, bit);
  const float own_share = __fdividef(weight, total);
  _Pragma("unroll 1") for (int first = 0; first < m.parts; first += DEPTH) {
    if (first) fetch(first);
    UNROLL for (int i = 0; i < DEPTH; i++) {
      const float share = __shfl_sync(WARP, own_share, first + i);
      UNROLL for (int half = 0; half < 2; half++) {
        float wide[8];
        widen_bf16(values[i][half], wide);
        UNROLL for (int k = 0; k < 8; k++) sums[half][k] = fmaf(share, wide[k], sums[half][k]);
      }
    }
  }
}

// With so few registers, a block of the next projection fits beside two of these.
KERNEL(32 * SUMMING_WARPS, 4) merge_and_turn(ARGUMENT TurnedMerge m) {
  allow_next_kernel();
  const int across = ceil_div(m.heads, SUMMING_WARPS), head = blockIdx.x % across * SUMMING_WARPS;
  const int first = blockIdx.x / across * m.heads + head, warp = threadIdx.x / 32;
  await_previous_kernel();
  if (head + warp >= m.heads) return;
  float sums[2][8] = {};
  merge_line(m, first + warp, sums);
  const auto fetch = [&](int, int half, float (&x)[8]) {
    UNROLL for (int k = 0; k < 8; k++) x[k] = sums[half][k];
  };
  m.rotations.results(fetch, m.out, first, warp + 1, m.heads);
}
