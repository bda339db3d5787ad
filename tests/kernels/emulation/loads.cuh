// csrc/loads.cuh for a CPU.
#pragma once
#include <hopper.cuh>

inline uint4 load_once(const void* from, uint64_t) {
  e::require(uintptr_t(from) % 16 == 0, "unaligned load");
  return *static_cast<const uint4*>(from);
}
template <int HALF> uint32_t extend_bytes(uint32_t word) {
  return uint16_t(int8_t(word >> 16 * HALF)) | uint32_t(uint16_t(int8_t(word >> (16 * HALF + 8)))) << 16;
}
