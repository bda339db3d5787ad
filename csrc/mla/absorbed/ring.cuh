// How the ring is filled from a paged cache. kernels/mla/layout.py has the order of a page.
#pragma once
#include "mla/absorbed/call.cuh"

constexpr int PAGE_BYTES = FP8_CACHE ? GROUP_BYTES : SLOT_BYTES, SPAN_PAGES = SPAN / PAGE;

// Where the fetching warp is. It has too few registers to keep this.
struct Cursor {
  Note note;      // its kind is that of the stage filled last
  int next_tile;  // or 0
  int spans, page_index;
};

struct Shared : Ring {
  Barrier twin_vacant[STAGES];
  Cursor cursor;

  DEVICE void init(int stage) { Ring::init(stage, 1), twin_vacant[stage].init(1); }
};
static_assert(sizeof(Shared) <= SHARED_LIMIT);

// Which of a tile's pairs this block has.
struct Share {
  int first_pair, pairs;
  DEVICE Share(const Tile& tile, int rank)
      : first_pair(tile.first_pair + rank * ROWS), pairs(min(max(tile.pairs - rank * ROWS, 0), ROWS)) {}
};

// One warp's walk through a worker's pieces, a stage at a time. Each of the first lanes copies one page of a span.
struct Fetcher : Cursor {
  const Arguments& a;
  Shared& shared;
  bool twinned;
  int& page;  // looked up a stage ahead, or -1

  DEVICE int rank() const { return twinned ? blockIdx.x % 2 : 0; }
  DEVICE void look_up() {
    const int lane = threadIdx.x % 32;
    page = -1;
    if (lane * PAGE < min(note.keys, SPAN) && (!twinned || lane % 2 == rank())) page = a.call.pages[page_index + lane];
  }
  DEVICE void announce(int stage, const Note& note, int bytes) {
    if (threadIdx.x % 32 == 0) shared.notes[stage] = note, shared.landed[stage].arrive_and_expect(bytes);
    __syncwarp();
  }
  DEVICE void fetch_queries(int stage, Share share) {
    const int lane = threadIdx.x % 32;
    announce(stage, {Note::QUERIES, 0, 0, share.pairs}, ceil_div(share.pairs, 16) * SLOT_BYTES);
    await_previous_kernel();
    if (16 * lane >= share.pairs) return;
    uint8_t* to = shared.stages[stage] + lane * SLOT_BYTES;
    load_tile(to, a.queries, &shared.landed[stage], cache_policy(true), 0, share.first_pair + 16 * lane);
  }
  DEVICE void save() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) shared.cursor = *this;
    __syncwarp();
  }
  DEVICE void begin(const Tile& tile, int first_span, int end_span) {
    const Call& c = a.call;
    const int keys = unsigned(tile.offset + tile.pairs - 1) / c.heads + 1;
    const Share share(tile, rank());
    spans = (next_tile ? ceil_div(keys, SPAN) : end_span) - first_span;
    note.kind = Note::QUERIES;
    note.keys = keys - first_span * SPAN;
    note.offset = tile.offset + rank() * ROWS - first_span * SPAN * c.heads;
    note.pairs = share.pairs;
    note.row = spans * SPAN >= keys ? share.first_pair : ~c.partial_row(blockIdx.x, !first_span);
    page_index = tile.base + first_span * SPAN_PAGES;
    look_up();
  }
  DEVICE void announce_keys(int stage) {
    note.kind = spans > 1 ? Note::KEYS : next_tile ? Note::LAST_OF_PIECE : Note::LAST_OF_ALL;
    announce(stage, note, ceil_div(min(note.keys, SPAN), PAGE) * PAGE_BYTES);
  }
  DEVICE void copy_page(int stage) {
    if (page < 0) return;
    uint8_t* to = shared.stages[stage] + (threadIdx.x % 32 + 1) * SLOT_BYTES - PAGE_BYTES;
    const uint8_t* from = a.call.cache + int64_t(page) * PAGE_BYTES;
    if (twinned) multicast_bulk(to, from, PAGE_BYTES, &shared.landed[stage], cache_policy(true), 3);
    else copy_bulk(to, from, PAGE_BYTES, &shared.landed[stage], cache_policy(true));
  }
  DEVICE void advance() {
    note.keys -= SPAN, note.offset -= SPAN * a.call.heads, page_index += SPAN_PAGES;
    if (--spans) look_up();
  }

  // Fetches the first span, whose old pages do not wait for the kernel before. Another warp fetches its queries.
  DEVICE void start(const Worker& worker) {
    next_tile = worker.next < worker.end ? worker.next : 0;
    begin(worker.tile, worker.first_span, worker.end_span);
    announce_keys(1);
    if (twinned) cluster_wait();
    const bool old = a.call.settled && (int(threadIdx.x) % 32 + 1) * PAGE < note.keys;
    if (old) copy_page(1);
    __syncwarp();
    await_previous_kernel();
    if (!old) copy_page(1);
    advance(), save();
  }
  // A stage that has been `used` must first be vacant, in both twins.
  DEVICE void fill(Turn turn, bool used) {
    if (note.kind == Note::LAST_OF_ALL) return;
    const bool begins = note.kind == Note::LAST_OF_PIECE;
    Tile tile;
    if (begins) {
      const Worker& worker = a.call.worker_list()[blockIdx.x];
      tile = a.call.tile_list()[next_tile];
      next_tile = next_tile + 1 < worker.end ? next_tile + 1 : 0;
      begin(tile, 0, worker.end_span);
    }
    shared.vacant[turn.stage].wait(turn.parity ^ 1);
    if (twinned && used && threadIdx.x % 32 == 0) arrive_in_block(rank() ^ 1, &shared.twin_vacant[turn.stage]);
    if (begins) fetch_queries(turn.stage, {tile, rank()});
    else announce_keys(turn.stage);
    if (twinned) shared.twin_vacant[turn.stage].wait(turn.parity ^ 1);
    if (!begins) copy_page(turn.stage), advance();
    save();
  }
};

// For the summing warps. A page lands in the second half of its slot, where each 512 codes become the lines of four
// tokens in either half. Whatever the stage held, it is then finite.
DEVICE void widen_pages(uint8_t* stage) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, token = warp % 2 * 4 + lane / 4 % 4;
  const uint8_t* from = stage + warp / 2 * SLOT_BYTES + GROUP_BYTES + warp % 2 * 512 + lane * 16;
  const int to = warp / 2 * SLOT_BYTES + lane / 16 * GROUP_BYTES + token * 128 + (lane % 4 * 2 ^ token) * 16;
  constexpr int RUNS = WIDTH / 64, AHEAD = 2;
  uint4 runs[RUNS];
  UNROLL for (int i = 0; i < AHEAD; i++) runs[i] = at<uint4>(from + i * 1024);
  UNROLL for (int i = 0; i < RUNS; i++) {
    const uint4 codes = runs[i];
    __syncwarp();
    const uint2 x = widen(codes.x), y = widen(codes.y), z = widen(codes.z), w = widen(codes.w);
    at<uint4>(stage + to + i * 1024) = {x.x, x.y, y.x, y.y};
    at<uint4>(stage + (to ^ 16) + i * 1024) = {z.x, z.y, w.x, w.y};
    if (i + AHEAD < RUNS) runs[i + AHEAD] = at<uint4>(from + (i + AHEAD) * 1024);
  }
}
