// Arithmetic on two bfloat16 in a word, in which subnormals count. The tests swap this file for an emulation.
#pragma once
#include <hopper.cuh>

DEVICE uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  uint32_t r;
  asm("sub.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
  return r;
}
DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  uint32_t r;
  asm("mul.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
  return r;
}
// Both of `pair` times one of the two in `scales`, plus the same one of `offsets`.
template <int HALF> DEVICE uint32_t scale_and_shift_pair(uint32_t pair, uint32_t scales, uint32_t offsets) {
  uint32_t r;
  asm("{ .reg .b16 s<2>, o<2>; .reg .b32 scale, offset; mov.b32 {s0, s1}, %2; mov.b32 {o0, o1}, %3;\n"
      "mov.b32 scale, {s%4, s%4}; mov.b32 offset, {o%4, o%4}; fma.rn.bf16x2 %0, %1, scale, offset; }"
      : "=r"(r) : "r"(pair), "r"(scales), "r"(offsets), "n"(HALF));
  return r;
}
