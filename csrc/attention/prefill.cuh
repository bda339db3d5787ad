// Prefill attention (many rows a sequence), over a KV cache that already holds them.
//
// A tile is up to 64 * GROUPS pairs of a row and a query head, all of one KV head. Persistent blocks take the tiles
// longest first, to and fro. One warp fetches pages; each other warpgroup has 64 pairs, applies QK norm and RoPE as it
// loads its queries, and takes the softmax of a span of keys while another has the tensor cores.
// FP8 pages land in the place of the values, and three more warps widen them from there.
#pragma once
#include "attention/cache.cuh"

namespace prefill {
constexpr int SPAN_PAGES = SPAN / PAGE, SPAN_BYTES = SPAN_PAGES * HALF_BYTES, STAGES = 200 * 1024 / (2 * SPAN_BYTES);
constexpr int THREADS = 128 * (GROUPS + 1), WIDENERS = 3;
#define SHARED_QUERIES (DIM > 128)  // the registers cannot hold them beside the results

struct Shared {
  uint8_t spans[STAGES][2][SPAN_BYTES];  // keys, values
#if SHARED_QUERIES
  uint8_t queries[GROUPS][64 * DIM * 2];  // in the order of keys
#endif
  Barrier full[STAGES][2], empty[STAGES][2], landed[STAGES];
};

struct Job {
  Tile tile;
  int kv_head, group, first, last, start, spans;  // it sees the tokens `first` to `last`, in spans from `start` on

  DEVICE bool take(const Call& c, int round) {
    const int index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (index >= c.tile_count * c.kv_heads) return false;
    tile = c.tiles[index / c.kv_heads], kv_head = index % c.kv_heads, group = c.heads / c.kv_heads;
    if (!tile.end_pair) return false;  // a graph's list ends in empty tiles
    first = c.first_seen(tile.position + tile.first_pair / group), last = tile.position + (tile.end_pair - 1) / group;
    start = c.aligned ? first / SPAN * SPAN : first / PAGE * PAGE, spans = (last - start) / SPAN + 1;
    return true;
  }
};

DEVICE void fetch(const Call& c, Shared& shared) {
  const int lane = threadIdx.x % 32;
  const uint64_t policy = cache_policy(false);
  Job job;
  for (int round = 0, turn = 0; job.take(c, round); round++) {
    for (int i = job.tile.first_pair / job.group + lane; i * job.group < job.tile.end_pair; i += 32) {
      prefetch_bulk(c.head(job.tile.row + i, job.kv_head * job.group), job.group * DIM * 2);
    }
    for (int span = 0; span < job.spans; span++, turn++) {
      // Pages beyond either end may not be the sequence's: an end stands in, and is masked.
      const int index = min(max(job.start / PAGE + span * SPAN_PAGES + lane, job.first / PAGE), job.last / PAGE);
      const uint8_t* page = c.page(c.pages[job.tile.base + index], job.kv_head);
      UNROLL for (int half = 0; half < 2; half++) {
        shared.empty[turn % STAGES][half].wait(turn / STAGES % 2 ^ 1);
        if (FP8_CACHE && !half) continue;
        Barrier& done = FP8_CACHE ? shared.landed[turn % STAGES] : shared.full[turn % STAGES][half];
        if (!lane) done.arrive_and_expect(SPAN_BYTES);
        __syncwarp();
        uint8_t* to = shared.spans[turn % STAGES][half] + lane * HALF_BYTES;
        if (lane < SPAN_PAGES) copy_bulk(to, page + half * (PAGE_BYTES - HALF_BYTES), HALF_BYTES, &done, policy);
        __syncwarp();
      }
    }
  }
}

DEVICE void widen_spans(const Call& c, Shared& shared) {
  Job job;
  for (int round = 0, turn = 0; job.take(c, round); round++) {
    for (const int end = turn + job.spans; turn < end; turn++) {
      shared.landed[turn % STAGES].wait(turn / STAGES % 2);
      uint8_t *keys = shared.spans[turn % STAGES][0], *values = keys + SPAN_BYTES;
      for (int i = (threadIdx.x - 32) / 32 * 1024 + threadIdx.x % 32 * 16; i < SPAN_BYTES; i += WIDENERS * 1024) {
        const uint4 both[] = {at<uint4>(values + i), at<uint4>(values + i + 512)};
        UNROLL for (int k = 0; k < 2; k++) {
          const auto [x, y, z, w] = both[k];
          at<uint4>(keys + i + 512 * k) = {widen<false>(x), widen<false>(y), widen<false>(z), widen<false>(w)};
          at<uint4>(values + i + 512 * k) = {widen<true>(x), widen<true>(y), widen<true>(z), widen<true>(w)};
        }
      }
      fence_for_async();
      __syncwarp();
      if (threadIdx.x % 32 < 2) shared.full[turn % STAGES][threadIdx.x % 32].arrive();
    }
  }
}

// A thread's part of two pairs.
struct Rows : OnlineSoftmax<SPAN, DIM> {
  uint32_t queries[SHARED_QUERIES ? 1 : 2 * CHUNKS];  // or else the part of their descriptor that varies
  int first[2], last[2];

  static DEVICE uint32_t locate(const uint8_t* rows) { return shared_address(rows) / 16 | 1024 / 16 << 16; }
  // Waits for a span's keys or values, and gives the part of their descriptor that varies.
  static DEVICE uint32_t await(Shared& shared, int turn, int half) {
    shared.full[turn % STAGES][half].wait(turn / STAGES % 2);
    return locate(shared.spans[turn % STAGES][half]);
  }
  static DEVICE uint64_t describe(uint32_t part) { return part | uint64_t(DIM) << 32 | 1ull << 62; }
  static DEVICE void release(Shared& shared, int turn, int half) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) shared.empty[turn % STAGES][half].arrive();
  }
  static DEVICE int pair(const Job& job, int r) {
    return job.tile.first_pair + (threadIdx.x / 32 - 4) * 16 + threadIdx.x % 32 / 4 + 8 * r;
  }

  DEVICE void begin(const Call& c, const Job& job, Shared& shared, int group) {
    Head heads[2], norm;
    Rotation rotations[2];
    float scales[2];
    int rows[2];
    UNROLL for (int r = 0; r < 2; r++) {
      const int index = min(pair(job, r), job.tile.end_pair - 1), offset = index / job.group;
      const int row = job.tile.row + offset, head = job.kv_head * job.group + index - offset * job.group;
      heads[r].load(c.head(row, head)), rows[r] = row;
      if (!SHARED_QUERIES) rotations[r].load(c, row);
      scales[r] = c.query_scales ? c.query_scales[row] : 1;
      last[r] = job.tile.position + offset, first[r] = c.first_seen(last[r]);
      top[r] = c.sinks ? __fmul_rn(c.sinks[head], LOG2_E) : NO_SCORE, sum[r] = c.sinks && threadIdx.x % 4 == 0;
    }
    if (c.norms) norm.load(c.norms);
#if SHARED_QUERIES
    sync_threads(1 + GROUPS + group, 128);  // no warp reads the last tile's any more
    UNROLL for (int r = 0; r < 2; r++) {
      rotations[r].load(c, rows[r]);
      treat(c, heads[r], norm, rotations[r], scales[r]);
      heads[r].store(shared.queries[group], (pair(job, r) - job.tile.first_pair) % 64);
      fence_for_async();
    }
    sync_threads(1 + GROUPS + group, 128);
    queries[0] = locate(shared.queries[group]);
#else
    UNROLL for (int r = 0; r < 2; r++) {
      treat(c, heads[r], norm, rotations[r], scales[r]);
      UNROLL for (int i = 0; i < CHUNKS; i++) queries[2 * i + r] = heads[r].words[i];
    }
#endif
    UNROLL for (int i = 0; i < DIM / 2; i++) values[i] = 0;
    UNROLL for (int i = 0; i < SPAN / 2; i++) scores[i] = 0;
  }
  DEVICE void start_scores(uint32_t keys) {
    UNROLL for (int k = 0; k < DIM / 16; k++) {
      const int columns = k / 4 * 64 + k % 4 * 2;
#if SHARED_QUERIES
      Mma<SPAN, false>::run(scores, describe(queries[0] + columns), describe(keys + columns), k);
#else
      Mma<SPAN, false>::run(scores, queries + 4 * k, describe(keys + columns), k);
#endif
    }
    mma_commit();
  }
  DEVICE void start_values(uint32_t span) {
    UNROLL for (int k = 0; k < SPAN_PAGES; k++) {
      Mma<DIM, false, true>::run(values, weights + 4 * k, describe(span + k * 2 * DIM), 1);
    }
    mma_commit();
  }
  // The span's first token is `start`.
  DEVICE void mask(int start) {
    pin(scores);
    if (start < first[1] || start + SPAN - 1 > last[0]) {
      UNROLL for (int r = 0; r < 2; r++) {
        const unsigned from = start + threadIdx.x % 4 * 2 - first[r], seen = last[r] - first[r];
        UNROLL for (int i = 0; i < SPAN / 4; i++) {
          if (from + i / 2 * 8 + i % 2 > seen) scores[i / 2 * 4 + 2 * r + i % 2] = -INFINITY;
        }
      }
    }
  }
  DEVICE void finish(const Call& c, const Job& job) {
    pin(values);
    UNROLL for (int r = 0; r < 2; r++) {
      const float share = __fdividef(c.v_scale, quad_sum(sum[r]));
      const int offset = last[r] - job.tile.position, head = (job.kv_head - offset) * job.group + pair(job, r);
      uint16_t* to = c.out + (int64_t(job.tile.row + offset) * c.heads + head) * DIM + threadIdx.x % 4 * 8;
      const auto word = [&](int i) {
        return pack_bf16(values[4 * i + 2 * r] * share, values[4 * i + 2 * r + 1] * share);
      };
      if (pair(job, r) >= job.tile.end_pair) continue;
      UNROLL for (int i = 0; i < CHUNKS; i += 4) {
        at<uint4>(to + 8 * i) = {word(i), word(i + 1), word(i + 2), word(i + 3)};
      }
    }
  }
};

DEVICE void attend(const Call& c, Shared& shared, int group) {
  Job job;
  if (group == GROUPS - 1) arrive_threads(1, 256);
  for (int round = 0, turn = 0; job.take(c, round); round++, turn++) {
    if (job.tile.first_pair + group * 64 >= job.tile.end_pair) {  // this group has no pair
      for (int i = 2 * turn; i < 2 * (turn + job.spans); i++) {
        Rows::await(shared, i / 2, i % 2), Rows::release(shared, i / 2, i % 2);
      }
      turn += job.spans - 1;
      continue;
    }
    Rows rows;
    rows.begin(c, job, shared, group);
    uint32_t keys = Rows::await(shared, turn, 0), values;
    pin(rows.queries), pin(rows.scores);
    mma_begin();
    rows.start_scores(keys);
    mma_wait<0>();
    Rows::release(shared, turn, 0);
    rows.mask(job.start), rows.raise_top(c.scale);
    const bool in_turns = job.tile.first_pair + (GROUPS - 1) * 64 < job.tile.end_pair;
    for (int span = 1;; span++, turn++) {
      rows.softmax(c.scale);
      values = Rows::await(shared, turn, 1);
      if (span == job.spans) break;
      keys = Rows::await(shared, turn + 1, 0);
      pin(rows.weights), pin(rows.values), pin(rows.scores);
      if (in_turns) sync_threads(1 + group, 256);
      mma_begin();
      rows.start_values(values), rows.start_scores(keys);
      if (in_turns) arrive_threads(1 + (group + 1) % GROUPS, 256);
      mma_wait<1>();
      Rows::release(shared, turn, 1);
      mma_wait<0>();
      pin(rows.values);
      Rows::release(shared, turn + 1, 0);
      rows.mask(job.start + span * SPAN);
    }
    pin(rows.weights), pin(rows.values);
    mma_begin();
    rows.start_values(values);
    mma_wait<0>();
    Rows::release(shared, turn, 1);
    rows.finish(c, job);
  }
}

KERNEL(THREADS, 1) kernel(ARGUMENT Call c) {
  allow_next_kernel();
  Shared& shared = at<Shared>(shared_memory());
  if (threadIdx.x < 2 * STAGES) {
    const int stage = threadIdx.x / 2, half = threadIdx.x % 2;
    shared.full[stage][half].init(FP8_CACHE ? WIDENERS : 1), shared.empty[stage][half].init(4 * GROUPS);
    if (half) shared.landed[stage].init(1);
  }
  fence_for_async();
  __syncthreads();
  await_previous_kernel();
  const int group = __shfl_sync(WARP, threadIdx.x / 128, 0);  // so that the compiler knows it to be the warp's
  if (!group) {
    release_registers<GROUPS == 2 ? 40 : 32>();
    if (threadIdx.x < 32) fetch(c, shared);
    else if (FP8_CACHE) widen_spans(c, shared);
  } else {
    claim_registers<GROUPS == 2 ? 232 : 160>();
    attend(c, shared, group - 1);
  }
}
}  // namespace prefill
