// The PTX that only sparse attention needs. Like hopper.cuh, the tests swap it for an emulation.
#pragma once
#include <attention/ptx.cuh>

// Sixteen bytes, which count towards the thread's next `arrive_after_copies`. Unlike copy_chunk it fetches nothing
// around them, since a scattered row's neighbours are not wanted.
DEVICE void copy_scattered(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
DEVICE void prefetch_to_l2(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }
