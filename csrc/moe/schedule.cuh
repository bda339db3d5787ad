// How the grouped GEMMs number their jobs. A job is a *column* of a slot's weights, which is two bands, times a *tile*
// of the slot's pairs. Blocks draw tickets, and turn them into jobs with the counts that are on the device.
#pragma once
#include "moe/multiply.cuh"
#include "moe/rows.cuh"

struct Grouped {
  Gemm gemm;
  Routing routing;
  const int* order;  // unused when expert-major
  int* tickets;      // counts those drawn after each cluster's first
  int* spent;        // the same of the layer's other GEMM
  int prefetch_steps;
  int cluster;       // 1 or 2 blocks

  DEVICE int rank() const { return blockIdx.x & (cluster - 1); }
  DEVICE int over_cluster(int count) const { return count >> (cluster - 1); }
  // Each GEMM clears the other's counter, once the kernel before has ended. That spares a launch to do it.
  DEVICE void clear_spent(bool leads) const {
    if (leads && blockIdx.x == 0) *spent = 0;
  }
  DEVICE int pair_at(int place) const { return routing.capacity ? place : order[place]; }
};

constexpr int GROUPED_THREADS = 384, MAX_SLOTS = 512, TILE_PAIRS = MORAY_TOKENS;
constexpr int OCCUPANCY = MORAY_OCCUPANCY;  // blocks on an SM

// A slot's pairs, and which of the slot's tickets was drawn. No pairs means that the work is done.
struct SlotTicket {
  int slot, first, count, tiles, index;  // `first` is a place in the order
};

struct Schedule {
  int pairs_before[MAX_SLOTS + 1], tiles_before[MAX_SLOTS + 1];

  // By a warpgroup.
  DEVICE void fill(const Routing& r) {
    const int thread = threadIdx.x % 128;
    for (int slot = thread; slot < r.slot_count; slot += 128) pairs_before[slot + 1] = r.count_of(slot);
    sync_threads(1, 128);
    if (thread < 32) {
      const int each = ceil_div(r.slot_count, 32), first = thread * each, last = min(first + each, r.slot_count);
      int pairs = 0, tiles = 0;
      for (int slot = first; slot < last; slot++) {
        pairs += pairs_before[slot + 1], tiles += ceil_div(pairs_before[slot + 1], TILE_PAIRS);
      }
      pairs = running_sum(pairs), tiles = running_sum(tiles);
      for (int slot = last - 1; slot >= first; slot--) {
        const int count = pairs_before[slot + 1];
        pairs_before[slot + 1] = pairs, tiles_before[slot + 1] = tiles;
        pairs -= count, tiles -= ceil_div(count, TILE_PAIRS);
      }
      if (thread == 0) pairs_before[0] = tiles_before[0] = 0;
    }
    sync_threads(1, 128);
  }

  // By a warp. Each tile has `per_tile` tickets.
  DEVICE SlotTicket find(const Routing& r, int ticket, int per_tile) const {
    const int tile = ticket / per_tile;
    int slot = 0;
    _Pragma("unroll 1") for (int i = threadIdx.x % 32; i < r.slot_count; i += 32) slot += tiles_before[i + 1] <= tile;
    slot = __reduce_add_sync(WARP, slot);
    if (slot == r.slot_count) return {};
    const int count = pairs_before[slot + 1] - pairs_before[slot];
    return {slot, r.capacity ? slot * r.capacity : pairs_before[slot], count, ceil_div(count, TILE_PAIRS),
            ticket - tiles_before[slot] * per_tile};
  }
};
