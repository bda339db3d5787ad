// The shared memory of the grouped GEMM for FP8 weights, and the warpgroup that fills it: one warp draws jobs, one
// copies weights and scales, and two gather tokens. A cluster's two blocks fetch half each of weights that both need.
#pragma once
#include <tma.cuh>

#include "moe/schedule.cuh"

constexpr int STAGES = 4, BRIEFS = 3, GATHERERS = 64;
constexpr int SCALE_STEPS = 8;  // scales come for several steps at once, which lie in one sector of a token's row
static_assert(TILE_PAIRS == 128);

struct Job {
  int slot, band, first, count;  // no pairs means that the work is done
  bool multicast;                // the cluster's other block has the same weights, and the neighbouring tile
};

struct alignas(16) Brief {
  float affine[2][2][128];
  int pairs[TILE_PAIRS];    // -1 beyond the job's count
  int sources[TILE_PAIRS];  // their rows of the input, or 0
  Job job;
};

struct GroupedShared {
  struct alignas(1024) Stage {
    uint8_t tokens[TILE_PAIRS * 128], units[4][UNIT_BYTES];
  } stages[STAGES];
  struct alignas(16) Scales {
    float tokens[TILE_PAIRS * SCALE_STEPS];
    float rows[SCALE_STEPS][2][2];  // for each band's even and odd rows

    // Swizzled, so that eight tokens' scales lie in eight banks.
    DEVICE float& of(int token, int step) { return tokens[token * SCALE_STEPS + (step ^ (token & 4))]; }
  } scales[STAGES];
  Brief briefs[BRIEFS];
  Schedule schedule;
  int4 ticket;  // in the second block, from the first
  Barrier full[STAGES], empty[STAGES], brief_full[BRIEFS], brief_empty[BRIEFS], job_wanted, ticket_full, ticket_wanted;

  DEVICE Ring brief_ring() { return {brief_full, brief_empty, BRIEFS}; }
};
static_assert(sizeof(GroupedShared) <= SHARED_LIMIT);

// Where a warp stands in the rings of stages and of scales.
struct Cursor {
  GroupedShared& shared;
  unsigned passed = 0, scale_sets = 0;  // the steps behind it and the sets of scales it has begun, in all its jobs

  DEVICE GroupedShared::Stage& stage() const { return shared.stages[passed % STAGES]; }
  DEVICE GroupedShared::Scales& scales() const { return shared.scales[scale_sets % STAGES]; }
  DEVICE Barrier& full() const { return shared.full[passed % STAGES]; }
  DEVICE Barrier& empty() const { return shared.empty[passed % STAGES]; }
  DEVICE void await_room() const { empty().wait(passed / STAGES % 2 ^ 1); }
  DEVICE void await_data() const { full().wait(passed / STAGES % 2); }
};

// A ticket is a job for each block of the cluster, and jobs that share weights are neighbours. Two blocks go through
// two columns: two tiles at a time of the first, then of the second, and then an odd tile in both columns at once.
DEVICE Job find_job(const Grouped& p, const Schedule& schedule, int ticket) {
  const SlotTicket found = schedule.find(p.routing, ticket, p.over_cluster(ceil_div(p.gemm.w.bands, 2)));
  if (!found.count) return {};
  int tile = found.index % found.tiles, column = found.index / found.tiles * p.cluster;
  const int paired = found.tiles / 2 * 2;
  const bool multicast = p.cluster == 2 && tile < paired;
  if (multicast) {
    tile = 2 * tile + p.rank();
    if (tile >= paired) tile -= paired, column++;
  } else {
    column += p.rank();
  }
  const int before = tile * TILE_PAIRS;
  return {found.slot, 2 * column, found.first + before, min(found.count - before, TILE_PAIRS), multicast};
}

DEVICE void write_brief(const Grouped& p, const Job& job, Brief& brief) {
  const Gemm& g = p.gemm;
  const int lane = threadIdx.x % 32;
  int pairs[TILE_PAIRS / 32];
  UNROLL for (int i = 0; i < TILE_PAIRS / 32; i++) {
    pairs[i] = 32 * i + lane < job.count ? p.pair_at(job.first + 32 * i + lane) : -1;
  }
  if (job.count && g.w.affine) {
    const float* from = g.w.affine + (int64_t(job.slot) * g.w.bands + job.band) * 256;
    _Pragma("unroll 1") for (int i = 4 * lane; i < min(g.w.bands - job.band, 2) * 256; i += 128) {
      at<float4>(&brief.affine[0][0][0] + i) = at<float4>(from + i);
    }
  }
  UNROLL for (int i = 0; i < TILE_PAIRS / 32; i++) {
    brief.pairs[32 * i + lane] = pairs[i];
    brief.sources[32 * i + lane] = max(pairs[i], 0) / g.fan_out;
  }
  if (lane == 0) brief.job = job;
}

// By one thread of each block. The cluster's first block draws for both. The second asks for a ticket only once it has
// used the last: an arrival in another block does not wait for a load, which the next ticket could thus overtake.
DEVICE int next_ticket(const Grouped& p, GroupedShared& shared, int parity) {
  if (p.rank()) {
    shared.ticket_full.arrive_and_expect(sizeof(shared.ticket));
    arrive_in_block(0, &shared.ticket_wanted);
    shared.ticket_full.wait(parity);
    return shared.ticket.x;
  }
  shared.job_wanted.wait(parity);
  const int ticket = p.over_cluster(gridDim.x) + draw_ticket(p.tickets);
  if (p.cluster == 2) {
    shared.ticket_wanted.wait(parity);
    send_chunk(1, &shared.ticket, {ticket}, &shared.ticket_full);
  }
  return ticket;
}

DEVICE void draw_jobs(const Grouped& p, GroupedShared& shared) {
  const bool leads = threadIdx.x % 32 == 0;
  int ticket = p.over_cluster(blockIdx.x), parity = 0;
  for (Ring briefs = shared.brief_ring();; briefs.advance(), parity ^= 1) {
    const Job job = find_job(p, shared.schedule, ticket);
    briefs.await_room();
    write_brief(p, job, shared.briefs[briefs.stage]);
    __syncwarp();
    if (leads) briefs.full[briefs.stage].arrive();
    if (!job.count) return;
    if (leads) ticket = next_ticket(p, shared, parity);
    ticket = __shfl_sync(WARP, ticket, 0);
  }
}

// A lane copies WORDS scales of a token at a time.
template <int WORDS>
DEVICE void copy_token_scales(const Gemm& g, const Brief& brief, GroupedShared::Scales& to, int first_step,
                              int stride) {
  constexpr int LANES = SCALE_STEPS / WORDS, LINES = 32 / LANES, BATCH = 8, APART = TILE_PAIRS / BATCH;
  const int ahead = threadIdx.x % LANES * WORDS, count = brief.job.count;
  if (first_step + ahead >= g.w.steps) return;
  const float* first_row = g.x_scales + (g.grouped_scales ? first_step + ahead : 0);
  _Pragma("unroll 1") for (int token = threadIdx.x % 32 / LANES; token < min(APART, count); token += LINES) {
    const float* from[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) from[i] = first_row + int64_t(brief.sources[token + i * APART]) * stride;
    UNROLL for (int i = 0; i < BATCH; i++) {
      float* place = &to.of(token, ahead) + i * APART * SCALE_STEPS;
      if constexpr (WORDS == 1) copy_word(place, from[i]);
      else copy_chunk(place, from[i], 0, 0, token + i * APART >= count);
    }
  }
}

// Single words go through L1, which takes time from the tensor cores' reads of shared memory.
DEVICE void copy_scales(const Gemm& g, const Brief& brief, GroupedShared::Scales& to, int first_step) {
  const int stride = !g.grouped_scales ? 1 : g.gated ? g.w.steps : scale_stride(g.w.cols);
  if (stride % 4) copy_token_scales<1>(g, brief, to, first_step, stride);
  else copy_token_scales<4>(g, brief, to, first_step, stride);
  const int lane = threadIdx.x % 32, ahead = lane / 4, band = lane / 2 % 2;
  if (first_step + ahead < g.w.steps && brief.job.band + band < g.w.bands) {
    const int64_t index = (int64_t(brief.job.slot) * g.w.bands + brief.job.band + band) * g.w.steps + first_step;
    copy_word(&to.rows[ahead][band][lane % 2], g.w.scales + 2 * (index + ahead) + lane % 2);
  }
}

// One warp copies weights and scales. The second GEMM's first weights are on their way before the first GEMM has ended.
DEVICE void copy_weights(const Grouped& p, GroupedShared& shared) {
  const Matrix& w = p.gemm.w;
  const int64_t tile_bytes = int64_t(w.steps) * UNIT_BYTES;
  const uint64_t policy = cache_policy(true);  // the jobs that share weights run at the same time
  Cursor cursor{shared};
  for (Ring briefs = shared.brief_ring();; briefs.advance()) {
    briefs.await_data();
    const Brief& brief = shared.briefs[briefs.stage];
    if (!uniform(brief.job.count)) return;
    const int band = uniform(brief.job.band);
    const bool multicast = uniform(brief.job.multicast), both_bands = band + 1 < w.bands;
    const int first = multicast ? 2 * p.rank() : 0;
    const uint8_t* tiles = w.unit(uniform(brief.job.slot), 2 * band + first, 0);
    auto fetch = [&](const Cursor& to, int step) {
      if (!first_lane()) return;
      to.full().arrive_and_expect((both_bands ? 4 : 2) * UNIT_BYTES);
      UNROLL for (int i = 0; i < 4; i++) {
        const uint8_t* from = tiles + i * tile_bytes + step * UNIT_BYTES;
        if (multicast && i < 2) multicast_bulk(to.stage().units[first + i], from, UNIT_BYTES, &to.full(), policy, 3);
        if (!multicast && (i < 2 || both_bands)) copy_bulk(to.stage().units[i], from, UNIT_BYTES, &to.full(), policy);
      }
    };
    const int early = cursor.passed ? 0 : min(STAGES, w.steps);
    if (early) {
      _Pragma("unroll 1") for (int step = 0; step < early; step++) fetch({shared, unsigned(step)}, step);
      const int further = min(p.prefetch_steps, w.steps - early), tile = threadIdx.x % 32;
      if (further && tile < (both_bands && !multicast ? 4 : 2)) {
        prefetch_bulk(tiles + tile * tile_bytes + early * UNIT_BYTES, further * UNIT_BYTES);
      }
      await_previous_kernel();
    }
    // The next job is drawn as late as hides the wait for it, so that the last ones go to the blocks that are free.
    const int draw_at = max(w.steps - 3, 0);
    _Pragma("unroll 1") for (int step = 0; step < w.steps; step++, cursor.passed++) {
      cursor.await_room();
      if (step >= early) fetch(cursor, step);
      if (step == draw_at && first_lane()) shared.job_wanted.arrive();
      if (step % SCALE_STEPS == 0) cursor.scale_sets++, copy_scales(p.gemm, brief, cursor.scales(), step);
      cursor.full().arrive_after_copies();
    }
  }
}

// Eight threads take a token's 128 bytes. Rows past the job's count are zeros, which cost the tensor cores less power.
// Each row keeps an address of its own, and a RUN of steps adds constants to it: a copy holds its registers for about
// a hundred cycles, so copies that share them cannot keep up.
DEVICE void gather_tokens(const Grouped& p, GroupedShared& shared) {
  constexpr int LINES = GATHERERS / 8, EACH = TILE_PAIRS / LINES, RUN = 4;
  const Gemm& g = p.gemm;
  const int line = threadIdx.x % GATHERERS / 8, chunk = threadIdx.x % 8;
  Cursor cursor{shared};
  await_previous_kernel();
  p.clear_spent(threadIdx.x % GATHERERS == 0);
  for (Ring briefs = shared.brief_ring();; briefs.advance()) {
    briefs.await_data();
    const Brief& brief = shared.briefs[briefs.stage];
    const int count = __shfl_sync(WARP, brief.job.count, 0);
    if (!count) return;
    const uint8_t* rows[EACH];
    UNROLL for (int i = 0; i < EACH; i++) {
      rows[i] = g.x + int64_t(brief.sources[i * LINES + line]) * g.w.cols + chunk * 16;
    }
    _Pragma("unroll 1") for (int start = 0; start < g.w.steps; start += RUN) {
      UNROLL for (int k = 0; k < RUN; k++, cursor.passed++) {
        if (start + k == g.w.steps) break;
        const int real = (start + k) * 128 + chunk * 16 < g.w.cols ? count - line : 0;
        uint8_t* to = cursor.stage().tokens + line * 128 + (chunk ^ line) * 16;
        cursor.await_room();
        UNROLL for (int i = 0; i < EACH; i++) {
          if (i == EACH / 2 && count <= TILE_PAIRS / 2) break;
          copy_chunk(to + i * LINES * 128, rows[i] + k * 128, 0, 0, i * LINES >= real);
        }
        cursor.full().arrive_after_copies();
      }
      UNROLL for (int i = 0; i < EACH; i++) rows[i] += RUN * 128;
    }
  }
}

// The second GEMM starts after the first has seen the groups, so only its tokens wait for the first's results.
DEVICE void feed_jobs(const Grouped& p, GroupedShared& shared) {
  if (p.gemm.gated) await_previous_kernel();
  allow_next_kernel();
  shared.schedule.fill(p.routing);
  const int warp = __shfl_sync(WARP, threadIdx.x % 128 / 32, 0);
  if (warp == 0) draw_jobs(p, shared);
  else if (warp >= 2) gather_tokens(p, shared);
  else copy_weights(p, shared);
}
