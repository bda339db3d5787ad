// What DeepSeek-V4 does around attention, where doing it here spares two passes over the queries and the results.
#pragma once
#include "mla/absorbed/stages.cuh"

// RoPE turns a head's last columns, in neighbouring pairs. kernels/sparse/hopper.py has the twin.
struct Rotations {
  static constexpr int PAIRS = 32, GROUP = 128;
  const float* table;      // [rows, cos or sin, stride], of which the first PAIRS count
  uint8_t* codes;          // [rows, heads, LATENT] if the results are to be FP8, else null
  float* scales;           // [their groups, scale_stride]
  int stride, scale_stride;
  float eps;

  // For the scoring warps, whose registers for 16 columns `step` gives. Each head's RMS norm goes into its scale.
  template <class Step> DEVICE float2 queries(int row, Step step, float scale) const {
    constexpr int STEPS = LATENT / 16, FIRST_ROTATED = STEPS - PAIRS / 8;
    const float* cosines = table + int64_t(row) * 2 * stride + threadIdx.x % 4;
    float cos[PAIRS / 4], sin[PAIRS / 4], squares[4] = {};
    UNROLL for (int i = 0; i < PAIRS / 4; i++) cos[i] = cosines[4 * i], sin[i] = cosines[stride + 4 * i];
    UNROLL for (int i = 0; i < 4 * STEPS; i++) {
      uint32_t& word = step(i / 4)[i % 4];
      const float even = __uint_as_float(word << 16), odd = __uint_as_float(word & 0xffff0000u);
      squares[i % 4] = fmaf(even, even, fmaf(odd, odd, squares[i % 4]));
      if (const int j = i / 2 - 2 * FIRST_ROTATED; j >= 0) {
        word = pack_bf16(fmaf(even, cos[j], -(odd * sin[j])), fmaf(odd, cos[j], even * sin[j]));
      }
    }
    const auto normed = [&](float sum) {
      UNROLL for (int bit = 1; bit < 4; bit *= 2) sum += __shfl_xor_sync(WARP, sum, bit);
      return scale * rsqrtf(sum / LATENT + eps);
    };
    return {normed(squares[0] + squares[2]), normed(squares[1] + squares[3])};
  }

  // For the summing warps: turns a line for each pair back, and writes it. Half a warp has a group of columns.
  DEVICE void results(const uint8_t* lines, int pitch, uint16_t* out, int first, int pairs, int heads) const {
    const int lane = threadIdx.x % 32, row = unsigned(first) / heads, head = first - row * heads;
    float4 cosines = {1, 1, 1, 1}, sines = {};
    if (const int pair = 4 * lane + PAIRS - LATENT / 4; pair >= 0) {
      cosines = at<float4>(table + int64_t(row) * 2 * stride + pair);
      sines = at<float4>(table + (int64_t(row) * 2 + 1) * stride + pair);
    }
    const float cos[] = {cosines.x, cosines.y, cosines.z, cosines.w}, sin[] = {sines.x, sines.y, sines.z, sines.w};
    _Pragma("unroll 2") for (int pair = threadIdx.x / 32; pair < pairs; pair += SUMMING_WARPS) {
      UNROLL for (int half = 0; half < 2; half++) {
        const int column = half * LATENT / 2 + lane * 8;
        const int64_t place = int64_t(first + pair) * LATENT + column;
        float x[8], peak = 0;
        widen_bf16(at<uint4>(lines + pair * pitch + 2 * column), x);
        UNROLL for (int i = 0; i < 4 * half; i++) {
          const float even = x[2 * i], odd = x[2 * i + 1];
          x[2 * i] = fmaf(even, cos[i], odd * sin[i]), x[2 * i + 1] = fmaf(odd, cos[i], -(even * sin[i]));
        }
        if (!codes) {
          const auto word = [&](int i) { return pack_bf16(x[2 * i], x[2 * i + 1]); };
          at<uint4>(out + place) = {word(0), word(1), word(2), word(3)};
          continue;
        }
        UNROLL for (int i = 0; i < 8; i++) peak = fmaxf(peak, fabsf(x[i]));
        UNROLL for (int bit = 1; bit < 16; bit *= 2) peak = fmaxf(peak, __shfl_xor_sync(WARP, peak, bit));
        const float scale = fp8_scale(peak), inverse = __fdividef(1, scale);
        const auto two = [&](int i) { return pack_e4m3(x[i] * inverse, x[i + 1] * inverse); };
        at<uint2>(codes + place) = {two(0) | two(2) << 16, two(4) | two(6) << 16};
        if (lane % 16 == 0) scales[((head + pair) * LATENT + column) / GROUP * scale_stride + row] = scale;
      }
    }
  }
};
