// csrc/sampling/ptx.cuh for a CPU.
#pragma once
#include <attention/ptx.cuh>

inline float fast_log2(float x) { return log2f(x); }
template <class T> T* in_block(int rank, T* p) { return reinterpret_cast<T*>(e::blocks[rank].memory + shared_address(p)); }

template <class To, class From> To same_bits(From x) { return std::bit_cast<To>(x); }
#define __float_as_uint same_bits<uint32_t>
#define __double_as_longlong same_bits<long long>
#define __longlong_as_double same_bits<double>
inline float __double2float_ru(double x) { return float(x) < x ? nextafterf(x, INFINITY) : float(x); }
inline double __shfl_xor_sync(unsigned, double x, int bits) {
  const uint64_t mine = std::bit_cast<uint64_t>(x);
  const e::Warp warp = e::share({uint32_t(mine), uint32_t(mine >> 32)});
  const uint32_t* words = warp.words[threadIdx.x % 32 ^ bits];
  return std::bit_cast<double>(uint64_t(words[1]) << 32 | words[0]);
}
inline uint32_t __reduce_max_sync(unsigned, uint32_t x) {
  const e::Warp warp = e::share({x});
  for (auto& words : warp.words) x = max(x, words[0]);
  return x;
}
