// Decode attention (one row a sequence), with QK norm, RoPE and the KV cache write, in one launch.
//
// A cluster takes a piece (a KV split) of a sequence and up to 8 query heads of one KV head. Each warp fetches its own
// pages, the first while the kernel before still runs. The warps merge in shared memory, the blocks through the
// cluster, and the pieces of a long sequence in global memory, where the last to arrive does it.
#pragma once
#include "attention/cache.cuh"

namespace decode {
constexpr int WARPS = 8, STAGES = (DIM > 128 ? 16384 : 8192) / PAGE_BYTES;
constexpr int OCCUPANCY = DIM == 64 ? 3 : DIM == 128 ? 2 : 1;
constexpr int RECORD = DIM + 4;  // a head's partial result: the weighted values, the top score, the weights' sum

struct Shared {
  uint8_t pages[WARPS][STAGES][PAGE_BYTES];  // at the end, each warp's records
  float inbox[WARPS][RECORD];
  Barrier landed[WARPS][STAGES];
  float v_scale;  // read from the Call at the end, it would miss the constant cache while the next kernel waits
};

// One head across a warp.
struct Partial {
  struct alignas(RUNS == 2 ? 8 : 16) Values { float of[RUNS]; } values = {};
  float top = NO_SCORE, sum = 0;

  DEVICE void add(const float* records, int count, int stride) {
    float2 scores[8];
    Values parts[8];
    float best = top;
    UNROLL for (int i = 0; i < 8; i++) {
      const float* record = records + min(i, count - 1) * stride;
      scores[i] = at<float2>(record + DIM), parts[i] = at<Values>(record + threadIdx.x % 32 * RUNS);
      best = fmaxf(best, scores[i].x);
    }
    const float kept = fast_exp2(top - best);
    top = best, sum *= kept;
    UNROLL for (int j = 0; j < RUNS; j++) values.of[j] *= kept;
    UNROLL for (int i = 0; i < 8; i++) {
      const float weight = i < count ? fast_exp2(scores[i].x - best) : 0;
      sum += weight * scores[i].y;
      UNROLL for (int j = 0; j < RUNS; j++) values.of[j] += weight * parts[i].of[j];
    }
  }
  template <class Put> DEVICE void write(Put put) const {
    const int lane = threadIdx.x % 32;
    UNROLL for (int j = 0; j < RUNS; j++) put(lane * RUNS + j, values.of[j]);
    if (lane < 2) put(DIM + lane, lane ? sum : top);
  }
};

// Eight heads across a warp: four neighbouring threads have a head's scores, and every fourth thread its values.
struct Running {
  float values[CHUNKS / 2][4] = {}, top = NO_SCORE, sum = 0;

  // Of the page's tokens, those from `first` to `last` count.
  DEVICE void add(const uint8_t* page, const Head& query, int first, int last, float scale) {
    const int lane = threadIdx.x % 32;
    float sums[2][2][4] = {}, scores[4];
    uint32_t b[4];
    UNROLL for (int j = 0; j < RUNS; j++) {
      UNROLL for (int half = 0; half < 2; half++) {
        load_matrices(b, page + chunk_offset(8 * half + lane % 8, 4 * j + lane / 8));
        if (FP8_CACHE) UNROLL for (int k = 0; k < 4; k++) b[k] = widen<false>(b[k]);
        warp_mma(sums[half][0], query.words[4 * j], 0, query.words[4 * j + 1], 0, b[0], b[1]);
        warp_mma(sums[half][1], query.words[4 * j + 2], 0, query.words[4 * j + 3], 0, b[2], b[3]);
      }
    }
    UNROLL for (int i = 0; i < 4; i++) {
      const int token = i / 2 * 8 + lane % 4 * 2 + i % 2;
      scores[i] = token >= first && token <= last ? (sums[i / 2][0][i % 2] + sums[i / 2][1][i % 2]) * scale : -INFINITY;
    }
    const float best = fmaxf(top, quad_max(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]))));
    const float kept = fast_exp2(top - best);
    top = best, sum *= kept;
    UNROLL for (int i = 0; i < 4; i++) sum += scores[i] = fast_exp2(scores[i] - best);
    const uint32_t low = pack_bf16(scores[0], scores[1]), high = pack_bf16(scores[2], scores[3]);
    const float factors[] = {__shfl_sync(WARP, kept, lane % 4 * 8), __shfl_sync(WARP, kept, lane % 4 * 8 + 4)};
    UNROLL for (int i = 0; i < CHUNKS / 2; i++) {
      const int offset = PAGE_BYTES - HALF_BYTES + chunk_offset(lane / 16 * 8 + lane % 8, 2 * i + lane / 8 % 2);
      load_matrices_transposed(b, page + offset);
      if (FP8_CACHE) UNROLL for (int k = 0; k < 4; k++) b[k] = widen<true>(b[k]);
      UNROLL for (int k = 0; k < 4; k++) values[i][k] *= factors[k % 2];
      warp_mma(values[i], b[0], b[1], b[2], b[3], low, high);
    }
  }
  // The columns stay in the cache's order.
  DEVICE void write(float* records) {
    const int lane = threadIdx.x % 32;
    float* mine = records + lane % 4 * 2 * RECORD + lane / 4;
    UNROLL for (int i = 0; i < 2 * CHUNKS; i++) mine[i % 2 * RECORD + i / 2 * 8] = values[i / 4][i % 4];
    at<float2>(records + lane / 4 * RECORD + DIM) = {top, quad_sum(sum)};
  }
};

// Puts a row in a page that has been fetched, and in the cache's own copy if that is given. Lanes 4 to 7 have `value`.
DEVICE void insert(const Call& c, uint8_t* page, uint8_t* original, int token, Head& key, Head& value) {
  const int lane = threadIdx.x % 32;
  if (FP8_CACHE) {
    UNROLL for (int i = 0; i < CHUNKS; i++) value.words[i] = __shfl_xor_sync(WARP, value.words[i], 4);
    key.narrow(c, value);
  } else {
    if (lane / 4 == 1) key = value;
    clear_values<32>(page, token + 1);
  }
  constexpr int HALVES = PAGE_BYTES / HALF_BYTES;
  if (lane < 4 * HALVES) key.store(page + lane / 4 * HALF_BYTES, token);
  __syncwarp();
  UNROLL for (int first = 0; first < HALVES * CHUNKS; first += 32) {
    const int i = first + lane, offset = i / CHUNKS * HALF_BYTES + chunk_offset(token, i % CHUNKS);
    if (original && i < HALVES * CHUNKS) at<uint4>(original + offset) = at<uint4>(page + offset);
  }
}

// The same for all rows of the step that lie in a page up to the token `last`, eight at a time. Lane i has the slot of
// row i. Only the warp's own row goes to `original`. False if there is no such row.
DEVICE bool gather(const Call& c, int kv_head, int own_row, int slot, int index, int last, uint8_t* page,
                   Barrier& landed, uint8_t* original) {
  const int lane = threadIdx.x % 32;
  uint32_t left = __ballot_sync(WARP, slot >= 0 && slot / PAGE == index && slot % PAGE <= last);
  if (!left) return false;
  while (left) {
    uint32_t mine = left;
    UNROLL for (int i = 0; i < 8; i++) {
      if (i == lane / 4) mine = left;
      left &= left - 1;
    }
    const int row = mine ? __ffs(mine) - 1 : own_row, token = __shfl_sync(WARP, slot, row) % PAGE;
    Head key, value, norm;
    Rotation rotation;
    key.load(c.head(row, c.heads + kv_head)), value.load(c.head(row, c.heads + c.kv_heads + kv_head));
    rotation.load(c, row);
    if (c.norms) norm.load(c.norms + DIM);
    treat(c, key, norm, rotation, 1);
    if (FP8_CACHE) key.narrow(c, value);
    const auto put = [&](uint8_t* to) {
      key.store(to, token);
      if (!FP8_CACHE) value.store(to + HALF_BYTES, token);
    };
    landed.wait(0);
    if (mine) put(page);
    if (mine && row == own_row && original) put(original);
  }
  if (!FP8_CACHE) clear_values<32>(page, last + 1);
  __syncwarp();
  return true;
}

// Whether this warp is the last of the sequence's pieces to bring its head; if so, `mine` becomes the whole.
DEVICE bool join_pieces(const Call& c, const Piece& piece, int head, Partial& mine) {
  const int stride = c.heads * RECORD;
  float* records = c.partials + piece.slot * stride + head * RECORD;
  int *arrivals = c.arrivals + piece.slot * c.heads + head, before = 0;
  mine.write([&](int i, float x) { records[piece.index * stride + i] = x; });
  __threadfence();
  __syncwarp();
  if (threadIdx.x % 32 == 0) before = atomicAdd(arrivals, 1);
  if (__shfl_sync(WARP, before, 0) < piece.count - 1) return false;
  __threadfence();
  *arrivals = 0, mine = {};
  for (int i = 0; i < piece.count; i += 8) mine.add(records + i * stride, piece.count - i, stride);
  return true;
}

// With GATHERS, the step has at most 32 rows, which may see each other. They all lie in the pages of a first turn.
template <bool GATHERS> KERNEL(32 * WARPS, OCCUPANCY) kernel(ARGUMENT Call c) {
  allow_next_kernel();
  Shared& shared = at<Shared>(shared_memory());
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, rank = blockIdx.x % c.cluster;
  const int group = c.heads / c.kv_heads, parts = ceil_div(group, 8), unit = blockIdx.x / c.cluster;
  const int part = unit % parts, kv_head = unit / parts % c.kv_heads;
  const int first_head = kv_head * group + part * 8, heads = min(group - part * 8, 8);
  const Piece piece = c.pieces[unit / parts / c.kv_heads];
  if (piece.row < 0) {
    if (!blockIdx.x) await_previous_kernel();  // the next kernel counts on this one to end after the one before
    return;
  }
  if (c.cluster > 1) cluster_arrive();

  // From the newest page backwards, so that the row's own key and value go in before the loop.
  const int first = c.first_seen(piece.position), oldest = first / PAGE + piece.pages_before;
  const int newest = piece.position / PAGE - piece.pages_after - (warp * c.cluster + rank), step = WARPS * c.cluster;
  bool writes = newest == piece.position / PAGE;
  const auto look_up = [&](int turn) {
    return newest - turn * step >= oldest ? c.pages[piece.base + newest - turn * step] : -1;
  };
  const auto fetch = [&](int stage, int page) {
    if (page < 0 || lane) return;
    Barrier& landed = shared.landed[warp][stage];
    landed.arrive_and_expect(PAGE_BYTES);
    copy_bulk(shared.pages[warp][stage], c.page(page, kv_head), PAGE_BYTES, &landed, cache_policy(parts == 1));
  };
  int pages[STAGES];
  UNROLL for (int i = 0; i < STAGES; i++) pages[i] = look_up(i);
  if (!lane) UNROLL for (int i = 0; i < STAGES; i++) shared.landed[warp][i].init(1);
  fence_for_async();
  __syncwarp();
  if (!c.settled) await_previous_kernel();
  UNROLL for (int i = 0; i < STAGES; i++) fetch(i, pages[i]);
  Head query, norm;
  if (c.norms) norm.load(c.norms), prefetch_line(c.norms + DIM + lane % 4 * DIM / 4);
  const float sink = c.sinks && warp < heads ? c.sinks[first_head + warp] * LOG2_E : NO_SCORE;
  if (FP8_CACHE && !threadIdx.x) shared.v_scale = c.v_scale;
  const int slot = GATHERS && lane < c.rows ? c.slot_mapping[lane] : -1;
  if (c.cluster > 1) cluster_wait();  // all its blocks have started, and may be written to
  await_previous_kernel();

  if (GATHERS && pages[0] >= 0) {
    Rotation rotation;
    query.load(c.head(piece.row, first_head + min(lane / 4, heads - 1)));
    const int last = writes ? piece.position % PAGE : PAGE - 1;
    uint8_t* original = writes && !part ? c.page(pages[0], kv_head) : nullptr;
    Barrier& landed = shared.landed[warp][0];
    writes = gather(c, kv_head, piece.row, slot, pages[0], last, shared.pages[warp][0], landed, original);
    rotation.load(c, piece.row);
    treat(c, query, norm, rotation, c.query_scales ? c.query_scales[piece.row] : 1);
  } else if (pages[0] >= 0) {
    Head fresh;  // the row's key in the first four lanes, and its value in the next four
    Rotation rotation;
    query.load(c.head(piece.row, first_head + min(lane / 4, heads - 1)));
    rotation.load(c, piece.row);
    const float scale = c.query_scales ? c.query_scales[piece.row] : 1;
    if (writes) fresh.load(c.head(piece.row, c.heads + kv_head + lane / 4 % 2 * c.kv_heads));
    treat(c, query, norm, rotation, scale);
    if (writes) {
      Head key = fresh;
      if (c.norms) norm.load(c.norms + DIM);
      treat(c, key, norm, rotation, 1);
      shared.landed[warp][0].wait(0);
      uint8_t* original = part ? nullptr : c.page(pages[0], kv_head);
      insert(c, shared.pages[warp][0], original, piece.position % PAGE, key, fresh);
    }
  }

  Running running;
  for (int turn = 0, index = newest; index >= oldest; turn++, index -= step) {
    const int stage = turn % STAGES, later = look_up(turn + STAGES);
    shared.landed[warp][stage].wait(turn / STAGES % 2);
    running.add(shared.pages[warp][stage], query, first - index * PAGE, piece.position - index * PAGE, c.scale);
    if (writes && !turn && later >= 0) fence_for_async();
    __syncwarp();
    fetch(stage, later);
  }
  running.write(&at<float>(shared.pages[warp]));
  __syncthreads();

  Partial mine;  // from here on, a warp has one head
  mine.add(&at<float>(shared.pages) + warp * RECORD, WARPS, STAGES * PAGE_BYTES / 4);
  if (c.cluster > 1) {
    const int owner = warp % c.cluster;
    mine.write([&](int i, float x) { store_in_block(owner, &shared.inbox[warp - owner + rank][i], x); });
    cluster_arrive(), cluster_wait();
    if (owner != rank) return;
    mine = {}, mine.add(shared.inbox[warp - owner], c.cluster, RECORD);
  }
  if (warp >= heads || (piece.count > 1 && !join_pieces(c, piece, first_head + warp, mine))) return;
  const float share = __fdividef(FP8_CACHE ? shared.v_scale : 1, mine.sum + fast_exp2(sink - mine.top));
  uint16_t* to = c.out + (int64_t(piece.row) * c.heads + first_head + warp) * DIM;
  UNROLL for (int j = 0; j < RUNS; j += 2) {
    const int word = (lane * RUNS + j) / 2, column = word / 16 * 32 + word % 4 * 8 + word / 4 % 4 * 2;
    at<uint32_t>(to + column) = pack_bf16(mine.values.of[j] * share, mine.values.of[j + 1] * share);
  }
}
}  // namespace decode
