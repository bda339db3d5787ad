// The top-k of a row's scores, oldest first. Of equals, the older wins.
//
// A block has one row. Histograms narrow down the range in which its last chosen score lies, until the keys that are
// still in the running fit shared memory. That usually takes one, so the row is read twice. The rest is done there.
#pragma once
#include "sparse/round.cuh"

namespace choose {
constexpr int DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS, MOST_CHOSEN = 4096, MOST_RUNNING = 7168, AT_ONCE = 8192;

// The ranks from `low` on that differ in their last `bits`. The last chosen key is among them.
struct Range {
  uint32_t low;
  int bits, above, inside;
  DEVICE uint32_t extent() const { return (uint64_t(1) << bits) - 1; }
};

struct Shared {
  uint32_t ranks[MOST_RUNNING];
  int running[MOST_RUNNING];
  union { int bins[BINS], chosen[MOST_CHOSEN]; };
  int partial[2][32];
  Range found;
};

// Until at most `most` are in the range or above it, or all in it are equal. Then the youngest of those are dropped.
template <int THREADS>
DEVICE void narrow(Shared& shared, const uint32_t* ranks, int count, int top_k, int most, Range& range) {
  constexpr int EACH = BINS / THREADS, RUN = AT_ONCE / THREADS;
  while (range.above + range.inside > most && range.bits) {
    const int bits = max(range.bits - DIGIT_BITS, 0);
    const uint32_t extent = range.extent();
    UNROLL for (int i = 0; i < EACH; i++) shared.bins[i * THREADS + threadIdx.x] = 0;
    __syncthreads();
    for (int start = threadIdx.x * 4; start < count; start += AT_ONCE) {
      uint4 chunks[RUN / 4];
      UNROLL for (int i = 0; i < RUN / 4; i++) {
        if (start + i * THREADS * 4 < count) chunks[i] = at<uint4>(ranks + start + i * THREADS * 4);
      }
      UNROLL for (int i = 0; i < RUN / 4; i++) {
        const int left = count - start - i * THREADS * 4;
        if (left <= 0) break;
        const uint32_t four[] = {chunks[i].x, chunks[i].y, chunks[i].z, chunks[i].w};
        UNROLL for (int j = 0; j < 4; j++) {
          const uint32_t offset = four[j] - range.low;
          if (j < left && offset <= extent) atomicAdd(shared.bins + (offset >> bits), 1);
        }
      }
    }
    __syncthreads();
    const int highest = BINS - 1 - threadIdx.x * EACH;
    int sizes[EACH], mine = 0, total;
    UNROLL for (int i = 0; i < EACH; i++) mine += sizes[i] = shared.bins[highest - i];
    int above = range.above + sum_before<THREADS>(mine, shared.partial[0], total);
    UNROLL for (int i = 0; i < EACH; above += sizes[i++]) {
      if (above >= top_k || above + sizes[i] < top_k) continue;
      shared.found = {range.low + (uint32_t(highest - i) << bits), bits, above, sizes[i]};
    }
    __syncthreads();
    range = shared.found;
  }
  if (range.above + range.inside > most) range.inside = top_k - range.above;
}

// Lists the places of the ranks that are above the range, or among its first `inside`.
template <int THREADS>
DEVICE void gather(Shared& shared, const uint32_t* ranks, int count, const Range& range, int* places) {
  constexpr int RUN = AT_ONCE / THREADS;  // a thread's neighbours
  const uint32_t high = range.low + range.extent();
  int all_above = 0, all_inside = 0;
  for (int round = 0; round * AT_ONCE < count; round++) {
    const int start = (round * THREADS + threadIdx.x) * RUN;
    uint32_t above = 0, inside = 0;
    if (start < count) {
      UNROLL for (int i = 0; i < RUN; i += 4) {
        const uint4 chunk = at<uint4>(ranks + start + i);
        const uint32_t four[] = {chunk.x, chunk.y, chunk.z, chunk.w};
        UNROLL for (int j = 0; j < 4; j++) {
          if (four[j] > high) above |= 1u << i + j;
          if (four[j] >= range.low) inside |= 1u << i + j;
        }
      }
      const uint32_t real = ~0u >> 32 - min(count - start, RUN);
      above &= real, inside &= real & ~above;
    }
    int total;
    const uint32_t before = sum_before<THREADS>(__popc(above) << 16 | __popc(inside), shared.partial[round % 2], total);
    int room = range.inside - all_inside - int(before & 0xffff);
    int* to = places + all_above + (before >> 16) + range.inside - max(room, 0);
    for (uint32_t left = room > 0 ? above | inside : above; left; left &= left - 1) {
      const int i = __ffs(left) - 1;
      if (above >> i & 1 || room-- > 0) *to++ = start + i;
    }
    all_above += uint32_t(total) >> 16, all_inside += total & 0xffff;
  }
  __syncthreads();
}

template <int THREADS> KERNEL(THREADS, 1024 / THREADS) kernel(ARGUMENT IndexerCall r) {
  allow_next_kernel();
  Shared& shared = at<Shared>(shared_memory());
  const int row = blockIdx.x, keys = r.keys_seen(r.entries[row].position), count = min(keys, r.top_k);
  const int* table = r.pages + r.entries[row].base;
  await_previous_kernel();
  if (keys > r.top_k) {
    const uint32_t* ranks = r.ranks + int64_t(row) * r.line;
    Range range = {0, 32, 0, keys};
    narrow<THREADS>(shared, ranks, keys, r.top_k, MOST_RUNNING, range);
    gather<THREADS>(shared, ranks, keys, range, shared.running);
    const int running = range.above + range.inside;
    _Pragma("unroll 4") for (int i = threadIdx.x; i < running; i += THREADS) shared.ranks[i] = ranks[shared.running[i]];
    __syncthreads();
    narrow<THREADS>(shared, shared.ranks, running, r.top_k, r.top_k, range);
    gather<THREADS>(shared, shared.ranks, running, range, shared.chosen);
  }
  if (!threadIdx.x) r.counts[row] = count;
  for (int first = threadIdx.x; first < count; first += 4 * THREADS) {
    int slots[4];
    UNROLL for (int i = 0; i < 4; i++) {
      const int index = min(first + i * THREADS, count - 1);
      const int key = keys > r.top_k ? shared.running[shared.chosen[index]] : index;
      slots[i] = (table[key >> r.page_shift] << r.page_shift) + r.place_in_page(key);
    }
    UNROLL for (int i = 0; i < 4; i++) {
      if (first + i * THREADS < count) r.slots[int64_t(row) * r.top_k + first + i * THREADS] = slots[i];
    }
  }
}
}  // namespace choose
