// csrc/sparse/ptx.cuh for a CPU.
#pragma once
#include <attention/ptx.cuh>

inline void copy_scattered(void* to, const void* from) { copy_chunk(to, from, 0, 0, false); }
inline void prefetch_to_l2(const void*) {}
inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
