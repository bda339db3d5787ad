// The grouped GEMM's jobs, its shared memory, and the warpgroup that draws jobs and copies their operands in.
#pragma once
#include "moe/schedule.cuh"

template <int TOKENS_, int STEPS_> struct JobTile {
  static constexpr int TILES = 2, TOKENS = TOKENS_, STEPS = STEPS_, STEP_BYTES = TOKENS * 128;
  struct alignas(1024) Stage {
    uint8_t tokens[STEPS][STEP_BYTES], units[4][STEPS * UNIT_BYTES];
  };
  static DEVICE int steps_at(int step, int steps) { return step + STEPS <= steps ? STEPS : 1; }
};

// A job with few pairs uses the room that they leave in a stage for more steps.
using Wide = JobTile<TILE_PAIRS, 1>;
using Narrow = JobTile<32, MORAY_STEPS>;
__host__ __device__ constexpr bool is_narrow(int pairs) { return Narrow::STEPS > 1 && pairs <= Narrow::TOKENS; }

union Stage {
  Wide::Stage wide;
  Narrow::Stage narrow;
};

struct Job {
  int slot, band, first, count;  // `first` indexes the order; no pairs means that the work is done
  bool alone;                    // no other job reads these weights
};

// What the multipliers need to know of a job.
struct alignas(16) Brief {
  struct Token {
    int pair;  // or -1
    float factor;
  } tokens[Wide::TOKENS];
  float affine[2][2][128];
  int band, count;
};

struct Bookkeeping {
  Brief briefs[2];
  int sources[Wide::TOKENS], ticket;
  Schedule schedule;
  uint2 magnitudes[WEIGHTS == NVFP4 && FP8_INPUT ? 128 : 1];
  Barrier brief_full[2], brief_empty[2];
};

constexpr int BLOCK_BYTES = (SHARED_LIMIT + 1024) / OCCUPANCY - 1024;  // the driver keeps 1 KiB of each block's
constexpr int STAGES = (BLOCK_BYTES - sizeof(Bookkeeping)) / (sizeof(Stage) + 16);

struct GroupedShared {
  Stage stages[STAGES];
  Barrier full[STAGES], empty[STAGES];
  Bookkeeping books;
};
static_assert(sizeof(GroupedShared) <= BLOCK_BYTES && STAGES >= 3);

struct Copier {
  static constexpr int TOKENS = Wide::TOKENS, GRAIN = 16;
  const Grouped& p;
  GroupedShared& shared;
  const Gemm& g = p.gemm;
  Bookkeeping& books = shared.books;
  const int thread = threadIdx.x % 128, warp = __shfl_sync(WARP, thread / 32, 0);

  // Jobs that share weights are neighbours. A slot's pairs are split evenly, in multiples of GRAIN.
  DEVICE Job find(int ticket) const {
    const auto [slot, base, count, tiles, index] = books.schedule.find(p.routing, ticket, ceil_div(g.w.bands, 2));
    if (!count) return {};
    const int part = index % tiles;
    const int each = ceil_div(count, GRAIN) / tiles, longer = ceil_div(count, GRAIN) % tiles;
    const int first = (part * each + min(part, longer)) * GRAIN;
    return {slot, index / tiles * 2, base + first, min((each + (part < longer)) * GRAIN, count - first), tiles == 1};
  }

  DEVICE int tiles_of(const Job& job) const { return job.band + 1 < g.w.bands ? 4 : 2; }

  // Each warp takes a tile; null when the job has none for it.
  DEVICE const uint8_t* weights_of(const Job& job) const {
    return warp < tiles_of(job) ? g.w.unit(job.slot, job.band * 2 + warp, 0) : nullptr;
  }

  template <class Tile> DEVICE void copy_weights(const uint8_t* tile, uint64_t policy, int step, int stage) const {
    if (!first_lane()) return;
    const int bytes = tile ? Tile::steps_at(step, g.w.steps) * UNIT_BYTES : 0;
    shared.full[stage].arrive_and_expect(bytes);
    if (tile) {
      copy_bulk(at<typename Tile::Stage>(shared.stages + stage).units[warp], tile + step * UNIT_BYTES, bytes,
                shared.full + stage, policy);
    }
  }

  // Starts the first job's weights on their way, and says how many steps that covered.
  template <class Tile> DEVICE int head_start(const Job& job) const {
    const uint8_t* tile = weights_of(job);
    int step = 0;
    for (int stage = 0; stage < STAGES && step < g.w.steps; stage++, step += Tile::steps_at(step, g.w.steps)) {
      copy_weights<Tile>(tile, cache_policy(job.alone), step, stage);
    }
    const int further = min(p.prefetch_steps, g.w.steps - step);
    if (tile && further && first_lane()) prefetch_bulk(tile + step * UNIT_BYTES, further * UNIT_BYTES);
    return step;
  }

  DEVICE void write_brief(const Job& job, Brief& brief) const {
    if (thread == 0) brief.band = job.band, brief.count = job.count;
    for (int i = thread; i < round_up(job.count, GRAIN); i += 128) {
      const int pair = i >= job.count ? -1 : p.pair_at(job.first + i);
      float factor = 1;
      if (pair >= 0) {
        books.sources[i] = pair / g.fan_out;
        if (g.factors) factor = g.factors[pair];
        if (FP8_INPUT) factor *= g.x_scales[pair / g.fan_out];
      }
      brief.tokens[i] = {pair, factor};
    }
    if (job.count && g.w.affine && thread < tiles_of(job) * 32) {  // lands with the job's first stage
      const float* from = g.w.affine + (int64_t(job.slot) * g.w.bands + job.band) * 256;
      copy_chunk(&brief.affine[0][0][0] + thread * 4, from, thread, 16, false);
    }
  }

  // Copies all of a job, but for the weights of its first `started` steps, and returns the next ticket.
  // Eight threads take a token's 128 bytes. Rows past the job's count keep what they held, which stays in its column.
  template <class Tile> DEVICE int feed(const Job& job, int started, Ring& ring) const {
    const int steps = g.w.steps, row_bytes = g.w.cols * (FP8_INPUT ? 1 : 2);
    const int place = thread / 8 * 128 + ((thread ^ thread / 8) & 7) * 16;
    const uint8_t* tile = weights_of(job);
    const uint64_t policy = cache_policy(job.alone);
    int sources[Tile::TOKENS / 16], ticket = 0;
    UNROLL for (int i = 0; i < Tile::TOKENS / 16; i++) {
      sources[i] = i * 16 + thread / 8 < job.count ? books.sources[i * 16 + thread / 8] : -1;
    }
    int draw_at = thread == 0 ? steps - 2 * Tile::STEPS : steps;  // early enough to hide the wait for it
    _Pragma("unroll 1") for (int step = 0; step < steps; step += Tile::steps_at(step, g.w.steps), ring.advance()) {
      if (step >= draw_at) ticket = draw_ticket(p.tickets), draw_at = steps;
      ring.await_room();
      if (step >= started) copy_weights<Tile>(tile, policy, step, ring.stage);
      UNROLL for (int k = 0; k < Tile::STEPS; k++) {
        if (k >= Tile::steps_at(step, g.w.steps)) break;
        const int offset = (step + k) * 128 + thread % 8 * 16;
        const bool beyond = offset >= row_bytes;
        uint8_t* to = at<typename Tile::Stage>(shared.stages + ring.stage).tokens[k] + place;
        UNROLL for (int i = 0; i < Tile::TOKENS / 16; i++) {
          if ((i == 1 || i == 4) && job.count <= i * 16) break;
          copy_chunk(to + i * 2048, g.x + (beyond ? 0 : offset), sources[i], row_bytes, beyond);
        }
      }
      ring.full[ring.stage].arrive_after_copies();
    }
    return gridDim.x + ticket;
  }

  DEVICE void run() {
    // The second GEMM starts after the first has seen the groups, so its weights need not wait for the first's results.
    if (g.gated) await_previous_kernel();
    allow_next_kernel();
    books.schedule.fill(p.routing);
    Job job = find(blockIdx.x);
    int started = !job.count ? 0 : is_narrow(job.count) ? head_start<Narrow>(job) : head_start<Wide>(job);
    await_previous_kernel();
    p.clear_spent(thread == 0);
    Ring ring{shared.full, shared.empty, STAGES}, briefs{books.brief_full, books.brief_empty, 2};
    for (;; briefs.advance(), started = 0) {
      briefs.await_room();
      write_brief(job, books.briefs[briefs.stage]);
      sync_threads(1, 128);
      if (thread == 0) briefs.full[briefs.stage].arrive();
      if (!job.count) return;
      const int ticket = is_narrow(job.count) ? feed<Narrow>(job, started, ring) : feed<Wide>(job, started, ring);
      if (thread == 0) books.ticket = ticket;
      sync_threads(1, 128);
      job = find(__shfl_sync(WARP, books.ticket, 0));
    }
  }
};
