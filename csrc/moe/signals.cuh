// Words through which GPUs signal to each other, and a clock. The tests swap this file for an emulation.
#pragma once
#include <hopper.cuh>

// Whoever reads the word also sees every write that this thread made, or that a barrier showed it, before.
DEVICE void publish(uint64_t* word, uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}
DEVICE uint64_t observe(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}
DEVICE uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
DEVICE int count_bits(unsigned bits) { return __popc(bits); }
DEVICE uint32_t float_bits(float value) { return __float_as_uint(value); }
