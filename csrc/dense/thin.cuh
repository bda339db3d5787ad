// A dense projection of up to eight tokens. A block copies eight rows of weights to shared memory, and its warps share
// out the columns. The weights never change, so they are on their way before the previous kernel has finished.
#pragma once
#include "dense/dense.cuh"

namespace thin {
constexpr int WARPS = 8, ROWS = 8;
constexpr int SKEW = 64;  // between rows in shared memory, so that neighbours use different banks

// The rows follow, and then their scales.
struct alignas(128) Shared {
  float sums[WARPS][8][ROWS];
  Barrier full;
};

template <bool FP8> DEVICE void multiply(float* sums, uint4 codes, const uint4* x) {
  if constexpr (FP8) {
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
    UNROLL for (int i = 0; i < 4; i++) {
      const uint4 v = x[i / 2];
      warp_mma(sums, i % 2 ? v.z : v.x, 0, i % 2 ? v.w : v.y, 0, widen_pair(words[i], 0x1404),
          widen_pair(words[i], 0x3424));
    }
  } else {
    warp_mma(sums, x->x, 0, x->y, 0, codes.x, codes.y);
    warp_mma(sums, x->z, 0, x->w, 0, codes.z, codes.w);
  }
}

template <bool FP8> KERNEL(WARPS * 32, 4) kernel(ARGUMENT Dense p) {
  constexpr int WIDE = FP8 ? 2 : 1, BATCH = 2 / WIDE;  // steps whose tokens a warp fetches together
  const int thread = threadIdx.x, warp = thread / 32, group = thread % 32 / 4, quarter = thread % 4;
  const int bytes = p.cols * 2 / WIDE, steps = bytes / STEP;
  const int first = blockIdx.x * ROWS, rows = min(p.rows - first, ROWS);
  auto& shared = at<Shared>(shared_memory());
  uint8_t* weights = shared_memory() + sizeof(Shared);
  float* scales = reinterpret_cast<float*>(weights + ROWS * (p.piece + SKEW));
  const auto fetch = [&](int start) {
    const int size = min(bytes - start, p.piece);
    shared.full.arrive_and_expect(rows * size);
    for (int row = 0; row < rows; row++) {
      const uint8_t* from = p.codes + int64_t(first + row) * bytes + start;
      copy_bulk(weights + row * (p.piece + SKEW), from, size, &shared.full, cache_policy(true));
    }
  };
  allow_next_kernel();
  if (!warp && first_lane()) shared.full.init(1), fence_for_async(), fetch(0);
  const bool scaled = FP8 && p.scales;
  for (int i = thread; scaled && i < rows * steps; i += WARPS * 32) scales[i] = p.scales[int64_t(first) * steps + i];
  const int row = first + min(thread % ROWS, rows - 1), token = thread / ROWS;
  const float factor = p.factors ? p.factors[row] : 1, bias = p.bias ? __uint_as_float(p.bias[row] << 16) : 0;
  __syncthreads();
  await_previous_kernel();

  // A lane brings token `group` and row `group`, and receives that token's sums for two neighbouring rows.
  float sums[2] = {};
  const uint4* inputs = reinterpret_cast<const uint4*>(p.x + group * p.cols) + quarter * WIDE;
  const uint8_t* codes = weights + group * (p.piece + SKEW) + quarter * 16;
  for (int start = 0, parity = 0; start < bytes; start += p.piece, parity ^= 1) {
    if (start) {
      __syncthreads();
      if (!warp && first_lane()) fetch(start);
    }
    const int end = min(start + p.piece, bytes) / STEP;
    for (int next = start / STEP + warp; next < end; next += WARPS * BATCH) {
      uint4 x[BATCH][2 * WIDE] = {};
      UNROLL for (int b = 0; b < BATCH; b++) UNROLL for (int i = 0; i < 2 * WIDE; i++) {
        const int step = next + b * WARPS;
        if (step < end && group < p.tokens) x[b][i] = inputs[(step * 2 + i / WIDE) * 4 * WIDE + i % WIDE];
      }
      shared.full.wait(parity);
      UNROLL for (int b = 0; b < BATCH; b++) {
        const int step = next + b * WARPS;
        if (step >= end) break;
        float part[4] = {};
        UNROLL for (int half = 0; half < 2; half++) {
          multiply<FP8>(part, at<uint4>(codes + step * STEP - start + half * 64), x[b] + half * WIDE);
        }
        UNROLL for (int i = 0; i < 2; i++) sums[i] += part[i] * (scaled ? scales[(2 * quarter + i) * steps + step] : 1);
      }
    }
  }

  at<float2>(&shared.sums[warp][group][2 * quarter]) = {sums[0], sums[1]};
  __syncthreads();
  if (token >= p.tokens || thread % ROWS >= rows) return;
  float total = 0;
  UNROLL for (int w = 0; w < WARPS; w++) total += shared.sums[w][token][thread % ROWS];
  p.out[int64_t(token) * p.rows + row] = pack_bf16(fmaf(total, factor, bias), 0);
}

template <bool FP8> const char* run(Dense p, void* stream) {
  // A small matrix gains from arriving whole during the previous kernel, and an output head from more blocks.
  const int steps = p.cols * (FP8 ? 1 : 2) / STEP, most = p.rows > 16384 ? 32 : 64;
  p.piece = ceil_div(steps, ceil_div(steps, most)) * STEP;
  const int shared = sizeof(Shared) + ROWS * (p.piece + SKEW + (p.scales ? steps * sizeof(float) : 0));
  return launch(kernel<FP8>, {ceil_div(p.rows, ROWS), WARPS * 32, shared}, stream, p);
}
}  // namespace thin
