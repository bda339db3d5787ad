// The PTX that only sampling needs. Like hopper.cuh, the tests swap it for an emulation.
#pragma once
#include <attention/ptx.cuh>

DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
// The same place in the shared memory of another block of the cluster.
template <class T> DEVICE T* in_block(int rank, T* p) { return static_cast<T*>(__cluster_map_shared_rank(p, rank)); }
