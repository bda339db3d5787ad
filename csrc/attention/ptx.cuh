// The PTX that only attention needs. Like hopper.cuh, the tests swap it for an emulation.
#pragma once
#include <hopper.cuh>

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE void prefetch_line(const void* p) { asm volatile("prefetch.global.L1 [%0];" ::"l"(p)); }

DEVICE void load_matrices_transposed(uint32_t (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
}

// Four warps: d[64 x N] += a[64 x 16] times b[16 x N], whose rows lie along the memory.
template <int N> DEVICE void mma_by_rows(float* d, const uint32_t* a, uint64_t b) {
  if constexpr (N == 64) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" NAMES64 "},"
                 "{%33,%34,%35,%36}, %32, 1, 1, 1, 1;"
                 : SUMS64 : "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  } else {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" NAMES128 "},"
                 "{%65,%66,%67,%68}, %64, 1, 1, 1, 1;"
                 : SUMS128 : "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  }
}
