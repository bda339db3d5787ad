// A dense projection of up to eight tokens. A block takes 16 rows of weights, whose columns its warps share out in
// steps of 128 bytes. The weights never change, so they are on their way before the previous kernel has finished.
#include <loads.cuh>

#include "common.cuh"

#ifndef WARPS
#define WARPS 8
#define BATCH 2
#define EARLY 0
#define PREFETCH (32 << 20)
#endif

struct Thin {
  const uint8_t* codes;
  const float *scales, *factors;  // for each step of a row, and for each row; either may be null
  const uint16_t *bias, *x;
  uint16_t* out;
  int rows, cols, tokens;
};

// One lane's part of a step: 16 bytes from each half of it, in two rows. The tensor cores sum the columns in another
// order than they lie in, which does not matter, as the tokens are read in the same.
struct Part {
  uint4 codes[2][2];
  float scales[2];
};

// An e4m3 shifted into the low end of a bfloat16's exponent is its value times 2 ** -120, subnormals included.
template <int HALF> DEVICE uint32_t widen_pair(uint32_t word) {
  return scale_pair<0>(extend_bytes<HALF>(word) << 4 & 0x87f087f0, 0x7b80);
}

DEVICE void multiply_bf16(float* sums, uint4 upper, uint4 lower, uint4 x) {
  warp_mma(sums, upper.x, lower.x, upper.y, lower.y, x.x, x.y);
  warp_mma(sums, upper.z, lower.z, upper.w, lower.w, x.z, x.w);
}

DEVICE uint4 widen_words(uint32_t first, uint32_t second) {
  return {widen_pair<0>(first), widen_pair<1>(first), widen_pair<0>(second), widen_pair<1>(second)};
}

template <bool FP8> DEVICE void multiply(float* sums, const Part& part, const uint4 (&x)[2][1 + FP8]) {
  float step[4] = {};
  UNROLL for (int half = 0; half < 2; half++) {
    const uint4 upper = part.codes[0][half], lower = part.codes[1][half];
    if constexpr (FP8) {
      multiply_bf16(step, widen_words(upper.x, upper.y), widen_words(lower.x, lower.y), x[half][0]);
      multiply_bf16(step, widen_words(upper.z, upper.w), widen_words(lower.z, lower.w), x[half][1]);
    } else {
      multiply_bf16(step, upper, lower, x[half][0]);
    }
  }
  UNROLL for (int i = 0; i < 4; i++) sums[i] = fmaf(step[i], part.scales[i / 2], sums[i]);
}

template <bool FP8> KERNEL(WARPS * 32, 1) thin(ARGUMENT Thin p) {
  const int thread = threadIdx.x, warp = thread / 32, group = thread % 32 / 4, quarter = thread % 4;
  const int bytes = p.cols * (FP8 ? 1 : 2), steps = bytes / 128, first = blockIdx.x * 16;
  const int64_t rows[2] = {min(first + group, p.rows - 1), min(first + group + 8, p.rows - 1)};
  const uint64_t policy = cache_policy(true);
  if (EARLY) allow_next_kernel();

  Part parts[BATCH];
  const auto fetch = [&](int start) {
    UNROLL for (int b = 0; b < BATCH; b++) {
      const int step = start + b;
      if (step < steps) UNROLL for (int r = 0; r < 2; r++) {
        const uint8_t* from = p.codes + rows[r] * bytes + step * 128 + quarter * 16;
        parts[b].codes[r][0] = load_once(from, policy), parts[b].codes[r][1] = load_once(from + 64, policy);
        parts[b].scales[r] = FP8 && p.scales ? p.scales[rows[r] * steps + step] : 1;
      }
    }
  };
  fetch(warp * BATCH);
  const int fetched = WARPS * BATCH * 128;
  if (thread < 16 && first + thread < p.rows && bytes > fetched && int64_t(first) * bytes < PREFETCH) {
    prefetch_bulk(p.codes + int64_t(first + thread) * bytes + fetched, bytes - fetched);
  }
  const int row = min(first + thread % 16, p.rows - 1), token = thread / 16;
  const float factor = p.factors ? p.factors[row] : 1, bias = p.bias ? __uint_as_float(p.bias[row] << 16) : 0;
  await_previous_kernel();
  if (!EARLY) allow_next_kernel();

  float sums[4] = {};
  const uint4* inputs = reinterpret_cast<const uint4*>(p.x + group * p.cols);
  for (int start = warp * BATCH; start < steps; fetch(start += WARPS * BATCH)) {
    uint4 x[BATCH][2][1 + FP8] = {};
    UNROLL for (int b = 0; b < BATCH; b++) {
      if (start + b < steps && group < p.tokens) UNROLL for (int i = 0; i < 2 * (1 + FP8); i++) {
        const int half = i / (1 + FP8), piece = i % (1 + FP8);
        x[b][half][piece] = inputs[((start + b) * 8 + half * 4 + quarter) * (1 + FP8) + piece];
      }
    }
    UNROLL for (int b = 0; b < BATCH; b++) {
      if (start + b < steps) multiply<FP8>(sums, parts[b], x[b]);
    }
  }

  auto& shared = at<float[WARPS][8][16]>(shared_memory());
  UNROLL for (int i = 0; i < 4; i++) shared[warp][2 * quarter + i % 2][group + i / 2 * 8] = sums[i];
  __syncthreads();
  if (token >= p.tokens || first + thread % 16 >= p.rows) return;
  float total = 0;
  UNROLL for (int w = 0; w < WARPS; w++) total += shared[w][token][thread % 16];
  p.out[int64_t(token) * p.rows + row] = pack_bf16(fmaf(total, factor, bias), 0);
}

constexpr int THIN_SHARED = WARPS * 8 * 16 * sizeof(float);

extern "C" const char* moray_ready() {
  TRY(ready(thin<true>, THIN_SHARED));
  return ready(thin<false>, THIN_SHARED);
}

extern "C" const char* moray_thin(const uint8_t* codes, const float* scales, const float* factors, const uint16_t* bias,
    const uint16_t* x, uint16_t* out, void* stream, int rows, int cols, int tokens, int fp8) {
  const Thin p{codes, scales, factors, bias, x, out, rows, cols, tokens};
  return launch(fp8 ? thin<true> : thin<false>, {ceil_div(rows, 16), WARPS * 32, THIN_SHARED}, stream, p);
}
