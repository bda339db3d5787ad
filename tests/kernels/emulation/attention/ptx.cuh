// csrc/attention/ptx.cuh for a CPU.
#pragma once
#include <hopper.cuh>

inline float fast_exp2(float x) { return exp2f(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
#define __threadfence()
inline void prefetch_line(const void*) {}

inline void load_matrices_transposed(uint32_t (&r)[4], const void* row) {
  e::check_shared(row, 16, 16);
  const e::Warp warp = e::share({shared_address(row)});
  for (int i = 0; i < 8; i++) {
    const int from = warp.words[i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2][0] + threadIdx.x % 32 / 4 * 2;
    memcpy(reinterpret_cast<uint16_t*>(r) + i, shared_memory() + from, 2);
  }
}
