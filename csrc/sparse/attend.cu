// Attention of a row's heads over its chosen rows of a cache, which have CACHE_WIDTH columns. FP8_CACHE and ROTATING
// are 0 or 1.
//
// The products are those of dense latent attention. A piece is up to 64 heads of one row with one part of its keys,
// and the blocks take the pieces in turn. Each summing warp fetches 8 of a stage's rows with cp.async, since no
// bulk copy can cut a row into the lines that wgmma wants.
#include <sparse/ptx.cuh>

#include "mla/absorbed/products.cuh"
#include "sparse/rotations.cuh"

// kernels/sparse/hopper.py has the twin.
struct ChosenCall {
  const uint16_t* q;  // [rows, heads, CACHE_WIDTH]
  const uint8_t* cache;
  const int *slots, *counts;  // [rows, most] and [rows]
  const float* sinks;         // or null
  uint16_t* out;              // [parts, rows, heads, LATENT]
  uint16_t* partials;         // the same
  float* weights;             // [parts, rows, heads] if there are several parts: log2 of their softmax denominators
  int rows, heads, most, q_stride, parts, workers;
  float scale, out_scale;  // the scale yields powers of two
  Rotations rotations;     // with ROTATING

  static constexpr int KEY_WIDTH = CACHE_WIDTH;
  static constexpr bool SINKS = true, ROTATES = ROTATING;
  static constexpr bool WIDENS_FIRST = true;  // or the fence after it would wait for the next stage's copies
  DEVICE int pairs_per_position() const { return ROWS; }
  __host__ __device__ int pieces() const { return rows * ceil_div(heads, ROWS) * parts; }
  // In a note of queries, `keys` is their row, and `offset` their first head, or negative in parts after the first.
  DEVICE float sink(const Note& note, int pair) const {
    return sinks && note.offset >= 0 && pair < note.pairs ? sinks[note.offset + pair] * float(M_LOG2E) : NO_SCORE;
  }
  template <class Step> DEVICE float2 rotate_queries(const Note& note, Step step) const {
    return rotations.queries(note.keys, step, scale);
  }
  DEVICE void rotate_results(const uint8_t* lines, int pitch, int first, int pairs) const {
    rotations.results(lines, pitch, out, first, pairs, heads);
  }
};

constexpr int LINES = CACHE_WIDTH / 64, ROW_BYTES = CACHE_WIDTH * (FP8_CACHE ? 1 : 2);

// Where the fetching is once a stage has been filled. The warps have too few registers to keep this.
struct alignas(16) Cursor {
  int kind, piece;
  int next, end;  // in `slots`
};

struct Shared : Ring { Cursor cursors[STAGES]; };
static_assert(sizeof(Shared) <= SHARED_LIMIT);

// Of the 16 codes that a thread copies of each line of its key. They land side by side, or cp.async would be slower.
DEVICE int codes_offset() { return threadIdx.x / 32 * GROUP_BYTES + threadIdx.x % 32 / 4 * 128 + threadIdx.x % 8 * 16; }

DEVICE void widen_rows(uint8_t* stage) {
  constexpr int AHEAD = 2;
  const int from = codes_offset(), key = threadIdx.x % 32 / 4;
  const int to = threadIdx.x / 32 * GROUP_BYTES + key * 128 + (threadIdx.x % 4 * 2 ^ key) * 16;
  uint4 codes[LINES];
  UNROLL for (int i = 0; i < AHEAD; i++) codes[i] = at<uint4>(stage + from + i * 1024);
  UNROLL for (int i = 0; i < LINES; i++) {
    const uint2 x = widen(codes[i].x), y = widen(codes[i].y), z = widen(codes[i].z), w = widen(codes[i].w);
    __syncwarp();
    at<uint4>(stage + to + i * 1024) = {x.x, x.y, y.x, y.y};
    at<uint4>(stage + (to ^ 16) + i * 1024) = {z.x, z.y, w.x, w.y};
    if (i + AHEAD < LINES) codes[i + AHEAD] = at<uint4>(stage + from + (i + AHEAD) * 1024);
  }
}

// All the summing warps' walk through a block's pieces, a stage at a time.
struct Gatherer {
  const ChosenCall& c;
  Shared& shared;
  int slot = -1;  // of the key that four threads share, looked up a stage ahead

  DEVICE void fetch_queries(int stage, Cursor& cursor) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    cursor.kind = Note::QUERIES, cursor.piece += c.workers;
    const unsigned tiles = ceil_div(c.heads, ROWS), row_part = cursor.piece / tiles, row = row_part / c.parts;
    const int count = c.counts[row], part = row_part - row * c.parts;
    const int head = (cursor.piece - row_part * tiles) * ROWS, pairs = min(c.heads - head, ROWS);
    UNROLL for (int half = 0; half < 2; half++) {
      const int pair = 8 * warp + 4 * half + lane / 8;
      if (pair >= pairs) continue;
      uint8_t* to = shared.stages[stage] + pair / 16 * SLOT_BYTES + pair % 16 * 128 + (lane % 8 ^ pair % 8) * 16;
      const uint16_t* from = c.q + int64_t(row) * c.q_stride + (head + pair) * CACHE_WIDTH + lane % 8 * 8;
      UNROLL for (int i = 0; i < LINES; i++) copy_scattered(to + i * 2048, from + i * 64);
    }
    const int first = (part * c.rows + row) * c.heads + head;
    const Note note = {Note::QUERIES, int(row), part ? -1 : head, pairs, c.parts > 1 ? ~first : first};
    if (!threadIdx.x) shared.notes[stage] = note;
    const int share = unsigned(count + c.parts * SPAN - 1) / (c.parts * SPAN) * SPAN;
    cursor.next = row * c.most + min(part * share, count), cursor.end = row * c.most + min((part + 1) * share, count);
  }
  // A part without keys has one span all the same.
  DEVICE void fetch_keys(int stage, Cursor& cursor) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, keys = cursor.end - cursor.next;
    if (FP8_CACHE && slot >= 0) {
      uint8_t* to = shared.stages[stage] + codes_offset();
      const uint8_t* from = c.cache + int64_t(slot) * ROW_BYTES + lane % 4 * 16;
      UNROLL for (int i = 0; i < LINES; i++) copy_scattered(to + i * 1024, from + i * 64);
    }
    UNROLL for (int half = 0; half < 2 * !FP8_CACHE; half++) {
      const int key = 4 * half + lane / 8, source = __shfl_sync(WARP, slot, 4 * key);
      if (source < 0) continue;
      uint8_t* to = shared.stages[stage] + warp * GROUP_BYTES + key * 128 + (lane % 8 ^ key) * 16;
      const uint8_t* from = c.cache + int64_t(source) * ROW_BYTES + lane % 8 * 16;
      UNROLL for (int i = 0; i < LINES; i++) copy_scattered(to + i * 1024, from + i * 128);
    }
    const bool last = cursor.piece + c.workers >= c.pieces();
    cursor.kind = keys > SPAN ? Note::KEYS : last ? Note::LAST_OF_ALL : Note::LAST_OF_PIECE;
    cursor.next += SPAN;
    if (!threadIdx.x) {
      const Note& before = shared.notes[stage ? stage - 1 : STAGES - 1];
      shared.notes[stage] = {cursor.kind, keys, (keys - 1) * ROWS, before.pairs, before.row};
    }
  }
  DEVICE void fill(int stage, Cursor& cursor) {
    if (cursor.kind != Note::LAST_OF_ALL) {
      if (cursor.kind == Note::LAST_OF_PIECE) fetch_queries(stage, cursor);
      else fetch_keys(stage, cursor);
      shared.landed[stage].arrive_after_copies();
      if (!threadIdx.x) shared.landed[stage].arrive();  // for the note
      const int index = cursor.next + threadIdx.x / 4;
      slot = -1;
      if (index < cursor.end) slot = c.slots[index];
    }
    if (!threadIdx.x) shared.cursors[stage] = cursor;
  }
  DEVICE void start() {
    Cursor cursor = {Note::LAST_OF_PIECE, int(blockIdx.x) - c.workers};
    fill(0, cursor), fill(1, cursor);
    sync_threads(4, 32 * SUMMING_WARPS);
  }
  // The wait also makes the last cursor visible.
  DEVICE void refill(Turn turn) {
    shared.vacant[turn.stage].wait(turn.parity ^ 1);
    Cursor cursor = shared.cursors[(turn + 2).stage];
    cursor.kind = uniform(cursor.kind);
    fill(turn.stage, cursor);
  }
};

KERNEL(THREADS, 1) attend_chosen_kernel(ARGUMENT ChosenCall c) {
  allow_next_kernel();
  Shared& shared = at<Shared>(shared_memory());
  const int warp = uniform(threadIdx.x / 32);
  if (warp < STAGES && first_lane()) shared.init(warp, 32 * SUMMING_WARPS + 1);
  __syncthreads();
  if (warp < SUMMING_WARPS) {
    release_registers<SUMMING_REGISTERS>();
    await_previous_kernel();
    Gatherer gatherer = {c, shared};
    gatherer.start();
    const auto fill = [&](Turn turn, bool) { gatherer.refill(turn); };
    sum_values(c, shared, warp, fill, [](uint8_t* stage) { widen_rows(stage); });
  } else {
    claim_registers<SCORING_REGISTERS>();
    score(c, shared);
  }
}

extern "C" const char* moray_ready() { return ready(attend_chosen_kernel, sizeof(Shared)); }

extern "C" const char* moray_attend(const ChosenCall* call, void* stream) {
  return launch(attend_chosen_kernel, {min(call->workers, call->pieces()), THREADS, sizeof(Shared)}, stream, *call);
}
