// csrc/moe/bf16.cuh for the CPU.
#pragma once
#include <hopper.cuh>

inline double half_of(uint32_t pair, int half) { return e::from_bf16(pair >> 16 * half); }

inline uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  return pack_bf16(half_of(a, 0) - half_of(b, 0), half_of(a, 1) - half_of(b, 1));
}
inline uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return pack_bf16(half_of(a, 0) * half_of(b, 0), half_of(a, 1) * half_of(b, 1));
}
template <int HALF> uint32_t scale_and_shift_pair(uint32_t pair, uint32_t scales, uint32_t offsets) {
  const double scale = half_of(scales, HALF), offset = half_of(offsets, HALF);
  return pack_bf16(half_of(pair, 0) * scale + offset, half_of(pair, 1) * scale + offset);
}
