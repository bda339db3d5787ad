// Reading weights straight into registers. The tests swap this file for an emulation.
#pragma once
#include <hopper.cuh>

// For constant data that is read once. It keeps its place before a wait for the previous kernel.
DEVICE uint4 load_once(const void* from, uint64_t policy) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from), "l"(policy));
  return v;
}
// The low or high two bytes of a word, each extended to 16 bits by its sign.
template <int HALF> DEVICE uint32_t extend_bytes(uint32_t word) { return permute_bytes(word, 0, HALF ? 0xb3a2 : 0x9180); }
