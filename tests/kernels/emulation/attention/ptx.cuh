// csrc/attention/ptx.cuh for a CPU.
#pragma once
#include <hopper.cuh>

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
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

template <int N> void mma_by_rows(float* d, const uint32_t* a, uint64_t b) {
  e::self->mmas.push_back([=] {
    const int start = (b & 0x3fff) * 16, leading = (b >> 16 & 0x3fff) * 16, stride = (b >> 32 & 0x3fff) * 16;
    const e::Warp warp = e::share({a[0], a[1], a[2], a[3]});
    float rows[2][16];
    for (int half : {0, 1}) e::read_registers(warp, half, false, rows[half]);
    for (int j = 0; j < N / 4; j++) {
      for (int k = 0, n = j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2; k < 16; k++) {
        int address = start + n / 64 * leading + k / 8 * stride + k % 8 * 128 + n % 64 * 2;
        address ^= (address >> 7 & 7) << 4;
        const float value = e::from_bf16(*reinterpret_cast<uint16_t*>(shared_memory() + address));
        for (int half : {0, 1}) d[j / 2 * 4 + half * 2 + j % 2] += rows[half][k] * value;
      }
    }
  });
}
