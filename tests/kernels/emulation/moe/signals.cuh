// csrc/moe/signals.cuh for a CPU. Ranks are processes that share memory, so their signals are real ones.
#pragma once
#include <hopper.cuh>
#include <time.h>
#include <unistd.h>

inline void publish(uint64_t* word, uint64_t value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
inline uint64_t observe(const uint64_t* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
// Only a thread that waits reads the clock, so this is where the other ranks get the core.
inline uint64_t nanoseconds() {
  timespec now;
  usleep(200), clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}
inline int count_bits(unsigned bits) { return std::popcount(bits); }
inline uint32_t float_bits(float value) { return std::bit_cast<uint32_t>(value); }
