// The argument of the indexer's two kernels, which is one round of a step's rows.
#pragma once
#include <sparse/ptx.cuh>

#include "common.cuh"

constexpr int PAGE_SHIFT = 4, TILE_ROWS = 8, ROUND_ROWS = 8192;

// As in kernels/sparse/operands.py.
struct Entry { int base, position, tile_rows, unused; };

// kernels/sparse/hopper.py has the twin. What has a line for each row begins at the round's first.
struct IndexerCall {
  const uint16_t *queries, *weights;  // [rows, INDEX_HEADS, 128] and [rows, INDEX_HEADS]
  const uint8_t* keys;                // [pages, 2^page_shift, 128]
  const Entry* entries;
  const int* pages;
  uint32_t* ranks;       // [rows, line]: the scores, as integers in the same order
  int *slots, *counts;   // [rows, top_k] and [rows]
  int rows, line, top_k, page_shift, workers;
  int query_stride, weight_stride, page_bytes;

  DEVICE int keys_seen(int position) const { return position + 1 >> PAGE_SHIFT - page_shift; }
  DEVICE int place_in_page(int key) const { return key & (1 << page_shift) - 1; }
};

// The sum of `x` over the block's earlier threads, and over all. `partial` has a word for each warp, and may be used
// again after the next barrier.
template <int THREADS> DEVICE int sum_before(int x, int* partial, int& total) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int through = x;
  UNROLL for (int by = 1; by < 32; by *= 2) {
    const int earlier = __shfl_up_sync(WARP, through, by);
    if (lane >= by) through += earlier;
  }
  if (lane == 31) partial[warp] = through;
  __syncthreads();
  const int of_warp = lane < THREADS / 32 ? partial[lane] : 0;
  total = __reduce_add_sync(WARP, of_warp);
  return __reduce_add_sync(WARP, lane < warp ? of_warp : 0) + through - x;
}
