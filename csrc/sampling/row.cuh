// One row of logits in the shared memory of a cluster, and reductions over it. Every thread gets each result.
// Which thread holds which token depends on the vocabulary alone, so sums are the same in any batch.
#pragma once
#include <float.h>

#include "common.cuh"
#include "sampling/ptx.cuh"

constexpr int BLOCKS = 8, THREADS = 512, WARPS = BLOCKS * THREADS / 32, DIGITS = 256;

// An integer that orders as the floats do, with one value for both zeros.
DEVICE uint32_t ordinal(float x) {
  const uint32_t bits = __float_as_uint(x + 0.f);
  return bits ^ (uint32_t(int(bits) >> 31) | 0x80000000u);
}
DEVICE float from_ordinal(uint32_t n) { return __uint_as_float(n ^ (uint32_t(int(~n) >> 31) | 0x80000000u)); }

// A value with its token. Among equal values, the lower token has the greater entry.
DEVICE uint64_t entry(float value, int token) { return uint64_t(ordinal(value)) << 32 | uint32_t(~token); }
DEVICE float value_of(uint64_t entry) { return from_ordinal(entry >> 32); }
DEVICE int token_of(uint64_t entry) { return ~uint32_t(entry); }

DEVICE uint64_t warp_max(uint64_t x) {
  const uint32_t high = __reduce_max_sync(WARP, uint32_t(x >> 32));
  return uint64_t(high) << 32 | __reduce_max_sync(WARP, x >> 32 == high ? uint32_t(x) : 0u);
}
DEVICE double warp_sum(double x) {
  UNROLL for (int bit = 16; bit; bit /= 2) x += __shfl_xor_sync(WARP, x, bit);
  return x;
}

struct Scratch {
  uint64_t mail[2][WARPS];  // a word from each warp of the cluster; reductions use the two in turn
  int counts[4][DIGITS];    // this block's histogram of each byte of the ordinals
  int totals[DIGITS];       // the cluster's, of one byte
};

__host__ __device__ constexpr int share_of(int vocab) { return round_up(ceil_div(vocab, BLOCKS), 4); }

struct Row {
  Scratch& scratch;
  float* values;  // of `share` tokens from `first` on; -inf beyond the vocabulary
  int rank, share, first, turn = 0;
  uint64_t of_warps[WARPS / 32];  // the last reduction's words, dealt out over the lanes

  DEVICE Row(const uint16_t* logits, int vocab)
      : scratch(at<Scratch>(shared_memory())), values(reinterpret_cast<float*>(&scratch + 1)),
        rank(blockIdx.x % BLOCKS), share(share_of(vocab)), first(rank * share) {
    cluster_arrive();
    for (int i = threadIdx.x; i < 4 * DIGITS; i += THREADS) scratch.counts[i / DIGITS][i % DIGITS] = 0;
    if (uintptr_t(logits) % 8 == 0 && vocab % 4 == 0) load<true>(logits, vocab);
    else load<false>(logits, vocab);
    cluster_wait();  // every block has started, so its memory may be written
  }

  template <bool ALIGNED> DEVICE void load(const uint16_t* logits, int vocab) {
    constexpr int DEPTH = ALIGNED ? 7 : 2;  // loads in flight
    constexpr uint32_t NONE = 0xff80;       // -inf
    for (int start = 4 * threadIdx.x; start < share; start += 4 * THREADS * DEPTH) {
      uint2 pairs[DEPTH];
      UNROLL for (int j = 0; j < DEPTH; j++) {
        const int token = first + start + 4 * THREADS * j, end = min(first + share, vocab);
        const auto one = [&](int i) -> uint32_t { return token + i < end ? logits[token + i] : NONE; };
        if (!ALIGNED) pairs[j] = {one(0) | one(1) << 16, one(2) | one(3) << 16};
        else pairs[j] = token < end ? at<uint2>(logits + token) : uint2{NONE * 0x10001, NONE * 0x10001};
      }
      UNROLL for (int j = 0; j < DEPTH; j++) {
        const auto [x, y] = pairs[j];
        if (const int i = start + 4 * THREADS * j; i < share) {
          at<uint4>(values + i) = {x << 16, x & 0xffff0000u, y << 16, y & 0xffff0000u};
        }
      }
    }
  }

  // Calls `visit(value, token)` for this thread's tokens, in rising order.
  template <class Visit> DEVICE void each(Visit visit) const {
    _Pragma("unroll 2") for (int i = 4 * threadIdx.x; i < share; i += 4 * THREADS) {
      const float4 four = at<float4>(values + i);
      const int token = first + i;
      visit(four.x, token), visit(four.y, token + 1), visit(four.z, token + 2), visit(four.w, token + 3);
    }
  }
  DEVICE bool holds(int token) const { return token >= first && token < first + share; }
  // Of any block. A reduction must follow, or that block may have ended.
  DEVICE float fetch(int token) const { return *in_block(token / share, values + token % share); }

  DEVICE float own_peak() const {
    float peak = -INFINITY;
    each([&](float x, int) { peak = fmaxf(peak, x); });
    return peak;
  }

  DEVICE void exchange(uint64_t of_warp) {
    uint64_t* mail = scratch.mail[turn++ % 2];
    const int lane = threadIdx.x % 32;
    if (lane < BLOCKS) *in_block(lane, mail + rank * (THREADS / 32) + threadIdx.x / 32) = of_warp;
    cluster_arrive(), cluster_wait();
    UNROLL for (int i = 0; i < WARPS / 32; i++) of_warps[i] = mail[32 * i + lane];
  }
  DEVICE uint64_t greatest(uint64_t mine) {
    exchange(warp_max(mine));
    UNROLL for (uint64_t other : of_warps) mine = max(mine, other);
    return warp_max(mine);
  }
  DEVICE double sum(double mine) {
    exchange(__double_as_longlong(warp_sum(mine)));
    double total = 0;
    UNROLL for (uint64_t other : of_warps) total += __longlong_as_double((long long)other);
    return warp_sum(total);
  }

  // Right after `greatest` over the threads' peaks: an ordinal that at least k values reach. Few threads hold any.
  DEVICE uint32_t bound_for(int k) const {
    uint32_t bound = 0;
    for (uint32_t bit = 1u << 31; k <= WARPS && bit >> 16; bit /= 2) {
      int reaching = 0;
      UNROLL for (uint64_t peak : of_warps) reaching += uint32_t(peak >> 32) >= (bound | bit);
      if (__reduce_add_sync(WARP, reaching) >= k) bound |= bit;
    }
    return bound;
  }

  // The k-th largest value, by radix selection over the leading `bytes` of the ordinals. Once a row, and like `fetch`.
  DEVICE float kth_largest(int k, float own_peak, int bytes) {
    const uint32_t bound = bound_for(k);
    const int lane = threadIdx.x % 32;
    uint32_t found = 0;
    for (int byte = 0; byte < bytes; byte++) {
      const int shift = 24 - 8 * byte;
      const uint32_t low = max(found, bound), high = found | 0xffffffffu >> 8 * byte;
      int* counts = scratch.counts[byte];
      if (ordinal(own_peak) >= low) {
        each([&](float x, int) {
          if (const uint32_t n = ordinal(x); n >= low && n <= high) atomicAdd(counts + (~n >> shift) % DIGITS, 1);
        });
      }
      cluster_arrive(), cluster_wait();
      if (threadIdx.x < DIGITS) {
        int total = 0;
        UNROLL for (int block = 0; block < BLOCKS; block++) total += *in_block(block, counts + threadIdx.x);
        scratch.totals[threadIdx.x] = total;
      }
      __syncthreads();
      // The bins run from the largest digit down, eight to a lane. Skip those that hold fewer than k together.
      int bins[8], mine = 0;
      UNROLL for (int i = 0; i < 8; i++) mine += bins[i] = scratch.totals[8 * lane + i];
      int running = mine;
      UNROLL for (int step = 1; step < 32; step *= 2) {
        const int before = __shfl_up_sync(WARP, running, step);
        if (lane >= step) running += before;
      }
      running -= mine;
      int skipped = 0, larger = 0;
      UNROLL for (int count : bins) {
        if ((running += count) < k) skipped++, larger += count;
      }
      found |= uint32_t(DIGITS - 1 - __reduce_add_sync(WARP, skipped)) << shift;
      k -= __reduce_add_sync(WARP, larger);
    }
    return from_ordinal(found);
  }
};
