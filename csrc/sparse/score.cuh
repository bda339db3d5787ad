// The indexer's scores. A tile's queries lie in shared memory, and each warpgroup takes spans of keys straight from the
// cache into the registers that wgmma reads. The blocks share out the spans of all tiles evenly.
//
// A score's sum has one order whatever its tile holds besides, so its bits do not depend on the batch.
#pragma once
#include "mla/absorbed/widen.cuh"
#include "sparse/round.cuh"

namespace score {
constexpr int GROUPS = 3, THREADS = 128 * GROUPS;
constexpr int HEADS = INDEX_HEADS, DIM = 128, SPAN = 64, KEY_BYTES = FP8_CACHE ? DIM : 2 * DIM;
constexpr int PRODUCT_ROWS = 128 / HEADS;  // in one wgmma
constexpr int TILE_COST = 3;               // of staging its queries, in spans
constexpr int AHEAD = FP8_CACHE ? 0 : 2;   // turns by which a tile of few rows prefetches its keys to L2

struct Shared {
  uint8_t queries[2][TILE_ROWS * HEADS][128];  // each half of the columns, swizzled
  float4 weights[TILE_ROWS][HEADS / 16][4];    // of the four heads that a thread has of each 16
  int costs[ROUND_ROWS + 1];                   // of the tiles before each row
  int partial[THREADS / 32];
};

DEVICE void list_costs(const IndexerCall& r, Shared& shared) {
  _Pragma("unroll 4") for (int row = threadIdx.x; row < r.rows; row += THREADS) {
    const int count = r.entries[row].tile_rows, keys = r.keys_seen(r.entries[row].position + count - 1);
    shared.costs[row] = count && keys > r.top_k ? ceil_div(keys, SPAN) + TILE_COST : 0;
  }
  __syncthreads();
  const int each = ceil_div(r.rows, THREADS), first = threadIdx.x * each, end = min(first + each, r.rows);
  int mine = 0, total;
  for (int row = first; row < end; row++) mine += shared.costs[row];
  for (int row = first, before = sum_before<THREADS>(mine, shared.partial, total); row < end; row++) {
    const int cost = shared.costs[row];
    shared.costs[row] = before, before += cost;
  }
  if (!threadIdx.x) shared.costs[r.rows] = total;
  __syncthreads();
}

// The row that begins the tile in which this cost falls.
DEVICE int find_tile(const IndexerCall& r, const Shared& shared, int cost) {
  int low = 0;
  for (int high = r.rows; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (shared.costs[middle] <= cost) low = middle;
    else high = middle;
  }
  return low;
}

// A thread loads 16 neighbouring bytes of a key where wgmma expects every fourth pair of columns. So the queries'
// columns are put in that order too.
DEVICE void stage_tile(const IndexerCall& r, Shared& shared, int row, int count) {
  for (int task = threadIdx.x; task < count * HEADS * 4; task += THREADS) {
    const int line = task / 4, quarter = task % 4;
    const uint16_t* from = r.queries + int64_t(row + line / HEADS) * r.query_stride + line % HEADS * DIM;
    uint4 x[4];
    UNROLL for (int j = 0; j < 4; j++) {
      x[j] = at<uint4>(from + (FP8_CACHE ? quarter / 2 * 64 + j * 16 + quarter % 2 * 8 : quarter * 32 + j * 8));
    }
    const auto chunk = [&](int i) { return shared.queries[quarter / 2][line] + (quarter % 2 * 4 + i ^ line % 8) * 16; };
    at<uint4>(chunk(0)) = {x[0].x, x[1].x, x[2].x, x[3].x}, at<uint4>(chunk(1)) = {x[0].y, x[1].y, x[2].y, x[3].y};
    at<uint4>(chunk(2)) = {x[0].z, x[1].z, x[2].z, x[3].z}, at<uint4>(chunk(3)) = {x[0].w, x[1].w, x[2].w, x[3].w};
  }
  for (int line = threadIdx.x; line < count * HEADS; line += THREADS) {
    const int head = line % HEADS;
    float* four = &shared.weights[line / HEADS][head / 16][head % 8 / 2].x;
    four[head / 8 % 2 * 2 + head % 2] = __uint_as_float(r.weights[(row + line / HEADS) * r.weight_stride + head] << 16);
  }
  fence_for_async();
}

// A thread's share of two keys of each span. Past the end it has the last key again, since a page may hold anything.
struct Keys {
  const IndexerCall& r;
  const int* table;
  int count;
  int pages[2];
  uint4 chunks[2][KEY_BYTES / 64];

  DEVICE int key(int span, int half) const {
    return min(span * SPAN + int(threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4) + 8 * half, count - 1);
  }
  DEVICE int page(int span, int half) const { return table[key(span, half) >> r.page_shift]; }
  DEVICE const uint8_t* address(int span, int half, int page) const {
    return r.keys + int64_t(page) * r.page_bytes + r.place_in_page(key(span, half)) * KEY_BYTES;
  }
  DEVICE void look_up(int span) { UNROLL for (int half = 0; half < 2; half++) pages[half] = page(span, half); }
  DEVICE void load(int span) {
    UNROLL for (int half = 0; half < 2; half++) {
      const uint8_t* from = address(span, half, pages[half]) + threadIdx.x % 4 * 16;
      UNROLL for (int i = 0; i < KEY_BYTES / 64; i++) chunks[half][i] = at<uint4>(from + 64 * i);
    }
  }
  DEVICE void take(uint32_t (&a)[DIM / 16][4]) const {
    UNROLL for (int i = 0; i < KEY_BYTES / 32; i++) {
      const int half = i % 2, run = i / 2;
      const uint32_t words[] = {chunks[half][run].x, chunks[half][run].y, chunks[half][run].z, chunks[half][run].w};
      UNROLL for (int w = 0; w < 4; w++) {
        if constexpr (FP8_CACHE) {
          const uint2 wide = widen(words[w]);
          a[4 * run + w][half] = wide.x, a[4 * run + w][2 + half] = wide.y;
        } else {
          a[2 * run + w / 2][w % 2 * 2 + half] = words[w];
        }
      }
    }
    pin(a);
  }
};

// Both zeros have the same, and even NaN has its place.
DEVICE uint32_t rank_of(float score) {
  const int bits = __float_as_int(score + 0.f);
  return bits ^ (bits >> 31 | 0x80000000u);
}

// Of `ROWS` of the tile's `count`, from `first` on. `out` is the place of the thread's key in the tile's first line.
template <int ROWS>
DEVICE void score_span(const IndexerCall& r, const Shared& shared, uint32_t (&keys)[DIM / 16][4], int first, int count,
                       uint32_t* out) {
  float products[ROWS * HEADS / 2];
  const uint32_t queries = shared_address(shared.queries[0][first * HEADS]) / 16;
  mma_begin();
  UNROLL for (int k = 0; k < DIM / 16; k++) {
    const uint32_t address = queries + k / 4 * (sizeof(shared.queries[0]) / 16) + k % 4 * 2;
    Mma<ROWS * HEADS, false>::run(products, keys[k], uint64_t(1) << 62 | uint64_t(1024 / 16) << 32 | address, k);
  }
  mma_commit();
  mma_wait<0>();
  pin(products);

  const bool odd = threadIdx.x & 1, upper = threadIdx.x & 2;
  float halves[ROWS];  // of a score's sum, for the first key in even threads and the second in odd ones
  UNROLL for (int row = 0; row < ROWS; row++) {
    float sums[2] = {};
    UNROLL for (int i = 0; i < HEADS / 16; i++) {
      const float4 four = shared.weights[first + row][i][threadIdx.x % 4];
      const float weights[] = {four.x, four.y, four.z, four.w}, *terms = products + row * HEADS / 2 + 8 * i;
      UNROLL for (int j = 0; j < 8; j++) {
        sums[j / 2 % 2] = fmaf(fmaxf(terms[j], 0), weights[j / 4 * 2 + j % 2], sums[j / 2 % 2]);
      }
    }
    halves[row] = (odd ? sums[1] : sums[0]) + __shfl_xor_sync(WARP, odd ? sums[0] : sums[1], 1);
  }
  UNROLL for (int row = 0; row < ROWS; row += 2) {
    const float here = halves[row], next = halves[(row + 1) % ROWS];
    const float score = (upper ? next : here) + __shfl_xor_sync(WARP, upper ? here : next, 2);
    if (const int line = first + row + upper; line < count) out[line * r.line] = rank_of(score);
  }
}

DEVICE void score_tile(const IndexerCall& r, Shared& shared, int row, int first_span, int end_span) {
  const Entry entry = r.entries[row];
  const int count = uniform(entry.tile_rows), lane = threadIdx.x % 32;
  Keys keys = {r, r.pages + entry.base, r.keys_seen(entry.position + count - 1)};
  int span = uniform(first_span + threadIdx.x / 128);
  keys.look_up(span);
  await_previous_kernel();
  if (span < end_span) keys.load(span);
  keys.look_up(span + GROUPS);
  int far_page = AHEAD ? keys.page(span + AHEAD * GROUPS, lane % 2) : 0;
  __syncthreads();
  stage_tile(r, shared, row, count);
  __syncthreads();
  for (; span < end_span; span += GROUPS) {
    uint32_t held[DIM / 16][4];
    keys.take(held);
    if (span + GROUPS < end_span) keys.load(span + GROUPS);
    keys.look_up(span + 2 * GROUPS);
    const int key = span * SPAN + threadIdx.x % 128 / 32 * 16 + lane / 4 + lane % 2 * 8;
    uint32_t* out = r.ranks + int64_t(row) * r.line + key;
    if (const int far = span + AHEAD * GROUPS; AHEAD && count <= PRODUCT_ROWS && far < end_span) {
      if (lane % 4 / 2 * 128 < KEY_BYTES) prefetch_to_l2(keys.address(far, lane % 2, far_page) + lane % 4 / 2 * 128);
      far_page = keys.page(far + GROUPS, lane % 2);
    }
    if (count == 1) {
      score_span<1>(r, shared, held, 0, count, out);
      continue;
    }
    _Pragma("unroll 1") for (int first = 0; first < count; first += PRODUCT_ROWS) {
      score_span<PRODUCT_ROWS>(r, shared, held, first, count, out);
    }
  }
}

KERNEL(THREADS, 1) kernel(ARGUMENT IndexerCall r) {
  allow_next_kernel();
  Shared& shared = at<Shared>(shared_memory());
  list_costs(r, shared);
  const int total = shared.costs[r.rows], share = max(ceil_div(total, r.workers), GROUPS);
  const int end = uniform(min(int(blockIdx.x + 1) * share, total));
  for (int cost = blockIdx.x * share; cost < end;) {
    const int row = uniform(find_tile(r, shared, cost));
    const int spans_at = uniform(shared.costs[row]) + TILE_COST, next = uniform(shared.costs[row + 1]);
    if (end > spans_at) score_tile(r, shared, row, max(cost - spans_at, 0), min(end, next) - spans_at);
    cost = next;
  }
  if (!blockIdx.x) await_previous_kernel();  // the next kernel counts on this one to end after the one before
}
}  // namespace score
