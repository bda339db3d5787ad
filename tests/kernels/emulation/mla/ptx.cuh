// csrc/mla/ptx.cuh for a CPU.
#pragma once
#include <attention/ptx.cuh>

inline void store_chunk(void* to, uint4 x) { e::require(uintptr_t(to) % 16 == 0, "unaligned store"), memcpy(to, &x, 16); }
