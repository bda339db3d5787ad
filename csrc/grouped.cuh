// The GEMM for pairs grouped by slot. One block stays on each multiprocessor and draws jobs: two bands of a slot's
// weights times up to TOKENS of its pairs. One warpgroup copies, and two multiply, a band each.
#pragma once
#include "multiply.cuh"
#include "rows.cuh"

struct Grouped {
  Gemm gemm;
  Routing routing;
  const int* order;  // unused when expert-major
  int* tickets;      // counts the jobs drawn after each block's first
  int prefetch_steps;
};

struct GroupedTile {
  static constexpr int TILES = 2, TOKENS = MORAY_TOKENS, STEPS = MORAY_STEPS;
  static constexpr int STEP_BYTES = TOKENS * 128, STEP_SCALES = TOKENS, THREADS = 384, MAX_SLOTS = 512;
};

struct alignas(1024) Stage {
  uint8_t tokens[GroupedTile::STEPS][GroupedTile::STEP_BYTES];
  uint8_t units[4][GroupedTile::STEPS * UNIT_BYTES];
};

struct alignas(16) StageScales {
  float tokens[BLOCK_SCALED ? GroupedTile::TOKENS : 4], rows[4];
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
  } tokens[GroupedTile::TOKENS];
  float affine[2][2][128];
  int band, count;
};

struct Bookkeeping {
  Brief briefs[2];
  int sources[GroupedTile::TOKENS], ticket;
  int pairs_before[GroupedTile::MAX_SLOTS + 1], tiles_before[GroupedTile::MAX_SLOTS + 1];
  uint2 magnitudes[WEIGHTS == NVFP4 && FP8_INPUT ? 128 : 1];
  Barrier brief_full[2], brief_empty[2];
};

constexpr int STAGES = (SHARED_LIMIT - sizeof(Bookkeeping)) / (sizeof(Stage) + sizeof(StageScales) + 16);

struct GroupedShared {
  Stage stages[STAGES];
  StageScales scales[STAGES];
  Barrier full[STAGES], empty[STAGES];
  Bookkeeping books;
};
static_assert(sizeof(GroupedShared) <= SHARED_LIMIT && STAGES >= 3);

struct Copier {
  static constexpr int TOKENS = GroupedTile::TOKENS, STEPS = GroupedTile::STEPS;
  const Grouped& p;
  GroupedShared& shared;
  const Gemm& g = p.gemm;
  Bookkeeping& books = shared.books;
  const int thread = threadIdx.x % 128, warp = __shfl_sync(WARP, thread / 32, 0);

  DEVICE void count_jobs() {
    const Routing& r = p.routing;
    for (int slot = thread; slot < r.slot_count; slot += 128) {
      books.pairs_before[slot + 1] = r.capacity ? max(0, min(r.counts[slot], r.capacity)) : r.counts[slot];
    }
    sync_threads(1, 128);
    if (thread < 32) {
      const int each = ceil_div(r.slot_count, 32), first = thread * each, last = min(first + each, r.slot_count);
      int pairs = 0, tiles = 0;
      for (int slot = first; slot < last; slot++) {
        pairs += books.pairs_before[slot + 1], tiles += ceil_div(books.pairs_before[slot + 1], TOKENS);
      }
      UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const int more_pairs = __shfl_up_sync(WARP, pairs, distance), more_tiles = __shfl_up_sync(WARP, tiles, distance);
        if (thread >= distance) pairs += more_pairs, tiles += more_tiles;
      }
      for (int slot = last - 1; slot >= first; slot--) {
        const int count = books.pairs_before[slot + 1];
        books.pairs_before[slot + 1] = pairs, books.tiles_before[slot + 1] = tiles;
        pairs -= count, tiles -= ceil_div(count, TOKENS);
      }
      if (thread == 0) books.pairs_before[0] = books.tiles_before[0] = 0;
    }
    sync_threads(1, 128);
  }

  // Jobs that share weights are neighbours. A slot's pairs are split evenly, in sixteens.
  DEVICE Job find(int ticket) const {
    const int columns = ceil_div(g.w.bands, 2), tile = ticket / columns;
    int slot = 0;
    for (int i = thread % 32; i < p.routing.slot_count; i += 32) slot += books.tiles_before[i + 1] <= tile;
    slot = __reduce_add_sync(WARP, slot);
    if (slot == p.routing.slot_count) return {};
    const int count = books.pairs_before[slot + 1] - books.pairs_before[slot], tiles = ceil_div(count, TOKENS);
    const int index = ticket - books.tiles_before[slot] * columns, part = index % tiles;
    const int each = ceil_div(count, 16) / tiles, longer = ceil_div(count, 16) % tiles;
    const int first = (part * each + min(part, longer)) * 16;
    const int base = p.routing.capacity ? slot * p.routing.capacity : books.pairs_before[slot];
    return {slot, index / tiles * 2, base + first, min((each + (part < longer)) * 16, count - first), tiles == 1};
  }

  DEVICE int steps_at(int step) const { return step + STEPS <= g.w.steps ? STEPS : 1; }
  DEVICE int tiles_of(const Job& job) const { return job.band + 1 < g.w.bands ? 4 : 2; }

  // Each warp takes a tile; null when the job has none for it.
  DEVICE const uint8_t* weights_of(const Job& job) const {
    return warp < tiles_of(job) ? g.w.unit(job.slot, job.band * 2 + warp, 0) : nullptr;
  }

  DEVICE void copy_weights(const uint8_t* tile, uint64_t policy, int step, int stage) const {
    if (!first_lane()) return;
    const int bytes = tile ? steps_at(step) * UNIT_BYTES : 0;
    shared.full[stage].arrive_and_expect(bytes);
    if (tile) copy_bulk(shared.stages[stage].units[warp], tile + step * UNIT_BYTES, bytes, shared.full + stage, policy);
  }

  // Starts the first job's weights on their way, and says how many steps that covered.
  DEVICE int head_start(const Job& job) const {
    const uint8_t* tile = weights_of(job);
    int step = 0;
    for (int stage = 0; stage < STAGES && step < g.w.steps; stage++, step += steps_at(step)) {
      copy_weights(tile, cache_policy(job.alone), step, stage);
    }
    const int further = min(p.prefetch_steps, g.w.steps - step);
    if (tile && further && first_lane()) prefetch_bulk(tile + step * UNIT_BYTES, further * UNIT_BYTES);
    return step;
  }

  DEVICE void write_brief(const Job& job, Brief& brief) const {
    if (thread == 0) brief.band = job.band, brief.count = job.count;
    for (int i = thread; i < round_up(job.count, 16); i += 128) {
      const int pair = i >= job.count ? -1 : p.routing.capacity ? job.first + i : p.order[job.first + i];
      float factor = 1;
      if (pair >= 0) {
        books.sources[i] = pair / g.fan_out;
        if (g.factors) factor = g.factors[pair];
        if (FP8_INPUT && !BLOCK_SCALED) factor *= g.x_scales[pair / g.fan_out];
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
  DEVICE int feed(const Job& job, int started, Ring& ring) const {
    const int steps = g.w.steps, row_bytes = g.w.cols * (FP8_INPUT ? 1 : 2);
    const int place = thread / 8 * 128 + ((thread ^ thread / 8) & 7) * 16;
    const uint8_t* tile = weights_of(job);
    const uint64_t policy = cache_policy(job.alone);
    int sources[TOKENS / 16], ticket = 0;
    UNROLL for (int i = 0; i < TOKENS / 16; i++) {
      sources[i] = i * 16 + thread / 8 < job.count ? books.sources[i * 16 + thread / 8] : -1;
    }
    static_assert(!BLOCK_SCALED || (TOKENS <= 128 && STEPS == 1));
    const float *token_scale = nullptr, *row_scale = nullptr;
    if (BLOCK_SCALED && thread < job.count) token_scale = g.x_scales + int64_t(books.sources[thread]) * (g.grouped_scales ? steps : 1);
    if (BLOCK_SCALED && thread < tiles_of(job)) {
      row_scale = g.w.scales + (int64_t(job.slot) * g.w.bands + job.band + thread / 2) * steps * 2 + thread % 2;
    }
    int draw_at = thread == 0 ? steps - 2 * STEPS : steps;  // early enough to hide the wait for it
    _Pragma("unroll 1") for (int step = 0; step < steps; step += steps_at(step), ring.advance()) {
      if (step >= draw_at) ticket = draw_ticket(p.tickets), draw_at = steps;
      ring.await_room();
      if (step >= started) copy_weights(tile, policy, step, ring.stage);
      UNROLL for (int k = 0; k < STEPS; k++) {
        if (k >= steps_at(step)) break;
        const int offset = (step + k) * 128 + thread % 8 * 16;
        const bool beyond = offset >= row_bytes;
        uint8_t* to = shared.stages[ring.stage].tokens[k] + place;
        UNROLL for (int i = 0; i < TOKENS / 16; i++) {
          if ((i == 1 || i == 4) && job.count <= i * 16) break;
          copy_chunk(to + i * 2048, g.x + (beyond ? 0 : offset), sources[i], row_bytes, beyond);
        }
      }
      StageScales& scales = shared.scales[ring.stage];
      if (token_scale) copy_word(scales.tokens + scale_place(thread), token_scale + (g.grouped_scales ? step : 0));
      if (row_scale) copy_word(scales.rows + thread, row_scale + 2 * step);
      ring.full[ring.stage].arrive_after_copies();
    }
    return gridDim.x + ticket;
  }

  DEVICE void run() {
    // The second GEMM starts after the first has seen the groups, so its weights need not wait for the first's results.
    if (g.gated) await_previous_kernel();
    allow_next_kernel();
    count_jobs();
    Job job = find(blockIdx.x);
    int started = job.count ? head_start(job) : 0;
    await_previous_kernel();
    Ring ring{shared.full, shared.empty, STAGES}, briefs{books.brief_full, books.brief_empty, 2};
    for (;; briefs.advance(), started = 0) {
      briefs.await_room();
      write_brief(job, books.briefs[briefs.stage]);
      sync_threads(1, 128);
      if (thread == 0) briefs.full[briefs.stage].arrive();
      if (!job.count) return;
      const int ticket = feed(job, started, ring);
      if (thread == 0) books.ticket = ticket;
      sync_threads(1, 128);
      job = find(__shfl_sync(WARP, books.ticket, 0));
    }
  }
};

// The packing gave each thread four neighbouring rows, so results go straight to memory in whole sectors.
template <int N, bool GATED> DEVICE void store_band(const Gemm& g, const Brief& brief, const float (&sums)[2][N / 2]) {
  const int side = threadIdx.x / 128, place = threadIdx.x % 128 / 4 * 4, row = (brief.band + side) * 128 + place;
  if (row >= g.w.rows) return;
  const float4 scale = g.w.affine ? at<float4>(brief.affine[side][0] + place) : float4{1, 1, 1, 1};
  const float4 bias = g.w.affine ? at<float4>(brief.affine[side][1] + place) : float4{};
  const int width = GATED ? g.w.rows / 2 : g.w.rows;
  uint16_t* out = g.out + (GATED ? row / 2 : row);
  UNROLL for (int j = 0; j < N / 8; j++) {
    const int4 two = at<int4>(brief.tokens + j * 8 + threadIdx.x % 4 * 2);
    UNROLL for (int i = 0; i < 2; i++) {
      const int pair = i ? two.z : two.x, k = 4 * j + i;
      const float factor = __int_as_float(i ? two.w : two.y);
      const float a = fmaf(sums[0][k] * factor, scale.x, bias.x), b = fmaf(sums[0][k + 2] * factor, scale.y, bias.y);
      const float c = fmaf(sums[1][k] * factor, scale.z, bias.z), d = fmaf(sums[1][k + 2] * factor, scale.w, bias.w);
      uint16_t* to = out + uint64_t(unsigned(pair)) * unsigned(width);
      if constexpr (GATED) {
        const uint32_t result = pack_bf16(g.activation(a, b), g.activation(c, d));
        if (j < N / 8 - 2 || pair >= 0) at<uint32_t>(to) = result;
      } else {
        const uint2 result = {pack_bf16(a, b), pack_bf16(c, d)};
        if (j < N / 8 - 2 || pair >= 0) at<uint2>(to) = result;
      }
    }
  }
}

// With the narrowest wgmma that holds the job's pairs, so that all but the last 16 are real.
template <int N> DEVICE void multiply_band(const Gemm& g, GroupedShared& shared, const Brief& brief, int count, Ring& ring) {
  if constexpr (N < GroupedTile::TOKENS) {
    if (count > N) return multiply_band<N + 16>(g, shared, brief, count, ring);
  }
  const int side = __shfl_sync(WARP, threadIdx.x / 128, 0);
  float sums[2][N / 2] = {};
  Multiplier<N, GroupedTile>{sums, ring, g.shifts, shared.books.magnitudes}.run(g.w.steps, [&](int) {
    const Stage& stage = shared.stages[ring.stage];
    const StageScales& scales = shared.scales[ring.stage];
    return Operands{stage.units[2 * side], swizzled_tile(stage.tokens), scales.tokens, scales.rows + 2 * side};
  });
  if (g.gated) store_band<N, true>(g, brief, sums);
  else store_band<N, false>(g, brief, sums);
}

DEVICE void multiply_jobs(const Grouped& p, GroupedShared& shared) {
  const Gemm& g = p.gemm;
  Ring ring{shared.full, shared.empty, STAGES}, briefs{shared.books.brief_full, shared.books.brief_empty, 2};
  for (;; briefs.advance()) {
    briefs.await_data();
    const Brief& brief = shared.books.briefs[briefs.stage];
    const int count = __shfl_sync(WARP, brief.count, 0);
    if (!count) return;
    if (__shfl_sync(WARP, brief.band + int(threadIdx.x / 128), 0) < g.w.bands) {
      multiply_band<16>(g, shared, brief, count, ring);
    } else {  // an odd number of bands leaves this side nothing to do but hand the stages back
      const int stages = g.w.steps / GroupedTile::STEPS + g.w.steps % GroupedTile::STEPS;
      for (int i = 0; i < stages; i++, ring.advance()) ring.await_data(), release(ring, ring.stage);
    }
    release(briefs, briefs.stage);
  }
}

KERNEL(GroupedTile::THREADS, 1) grouped_gemm(ARGUMENT Grouped p) {
  auto& shared = at<GroupedShared>(shared_memory());
  const int thread = threadIdx.x;
  if (thread < STAGES) shared.full[thread].init(128 + 4), shared.empty[thread].init(8);
  if (thread < 2) shared.books.brief_full[thread].init(1), shared.books.brief_empty[thread].init(8);
  if (thread < 128) fill_magnitudes(shared.books.magnitudes, thread);
  fence_for_async();
  __syncthreads();
  if (__shfl_sync(WARP, thread / 128, 0) == 2) {
    release_registers<56>();
    Copier{p, shared}.run();
  } else {
    claim_registers<224>();
    multiply_jobs(p, shared);
  }
}
