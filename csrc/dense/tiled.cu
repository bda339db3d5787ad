// Dense projections on the tensor cores, in FP8 or bfloat16, for any number of tokens. One warp fetches weights, and
// starts while the kernel before still runs. Two more fetch tokens. Two warpgroups multiply.
#include "dense/multiply.cuh"

namespace tiled {
template <class T> DEVICE void fetch_weights(const Arguments& p) {
  constexpr int HALF = T::ROWS / 2 * STEP, SCALES = T::SCALED ? T::ROWS / 16 : 0, PARTS = T::GATED ? 2 : 1;
  const uint64_t policy = cache_policy(p.tokens <= T::TOKENS * p.pair), kept = cache_policy(false);
  Ring ring{p};
  for (Jobs<T> jobs(p); jobs.next();) {
    const auto row = [&](int half) { return jobs.row(half) < p.rows ? jobs.row(half) : 0; };  // quicker than zeros
    ROLLED for (int step = jobs.first_step; step < jobs.end_step; step++, ring.advance()) {
      Ledger& ledger = *ring.ledger;
      uint8_t* to = ring.stage + p.token_bytes;
      ledger.empty.wait(ring.parity ^ 1);
      ledger.full.arrive_and_expect(2 * HALF + SCALES * sizeof(float));
      if (p.pair == 2) {
        multicast_tile(to + jobs.rank * HALF, p.weight_map, &ledger.full, policy, 3, step * STEP, row(jobs.rank));
      } else UNROLL for (int half = 0; half < 2; half++) {
        load_tile(to + half * HALF, p.weight_map, &ledger.full, policy, step * STEP, row(half));
      }
      if (T::SCALED) UNROLL for (int part = 0; part < PARTS; part++) {
        const float* scales = p.scales + step * p.scale_stride + jobs.row(part) / 16;
        copy_bulk(ledger.row_scales + part * SCALES / 2, scales, SCALES / PARTS * sizeof(float), &ledger.full, kept);
      }
    }
  }
  // The other block of a pair arrives on this one's barriers, which must outlive that.
  ROLLED for (int i = 0; p.pair == 2 && i < p.stages; i++, ring.advance()) ring.ledger->empty.wait(ring.parity ^ 1);
}

// For the even or the odd stages: one thread would fall behind a narrow tile whose weights are already there.
template <class T> DEVICE void fetch_tokens(const Arguments& p, int odd) {
  const uint64_t policy = cache_policy(false);
  const int last = (p.tokens - 1) & -T::TOKENS;
  Ring ring{p};
  prefetch_map(p.x_map), prefetch_map(p.last_x_map), prefetch_map(p.out_map);
  for (Jobs<T> jobs(p); jobs.next();) {
    // Not max(min()) and a comparison of its result: ptxas 13.0 fused those into a VIMNMX.RELU, and the kernel hung.
    const int tokens = jobs.token < last ? T::TOKENS : jobs.token == last ? p.tokens - last : 0;
    const TensorMap& map = jobs.token < last ? p.x_map : p.last_x_map;
    const int scale_bytes = T::SCALED ? round_up(tokens, 4) * sizeof(float) : 0;
    const int skipped = p.parts > 1 ? quotient(jobs.row(0), p.rows / p.parts) * (p.row_bytes / STEP) : 0;
    await_previous_kernel();
    ROLLED for (int step = jobs.first_step; step < jobs.end_step; step++, ring.advance()) {
      if ((ring.index & 1) != odd) continue;
      Ledger& ledger = *ring.ledger;
      const float* scales = p.x_scales + int64_t(min(skipped + step, p.groups - 1)) * p.x_scale_stride + jobs.token;
      ledger.empty.wait(ring.parity ^ 1);
      ledger.full.arrive_and_expect(tokens * STEP + scale_bytes);
      if (!tokens) continue;
      load_tile(ring.stage, map, &ledger.full, policy, (skipped + step) * STEP, jobs.token);
      if (T::SCALED) copy_bulk(ledger.token_scales, scales, scale_bytes, &ledger.full, policy);
    }
  }
}

template <class T> KERNEL(THREADS, T::OCCUPANCY) kernel(ARGUMENT Arguments p) {
  const int warp = __shfl_sync(WARP, int(threadIdx.x / 32), 0);
  allow_next_kernel();
  if (first_lane()) {  // of every warp, since the lanes of one would take turns
    if (warp == WARPS) prefetch_map(p.weight_map);
    if (warp < WARPS) inbox_barriers(p)[warp].init(1);
    ROLLED for (int i = THREADS / 32 - 1 - warp; i < p.stages; i += THREADS / 32) {
      ledgers(p)[i].full.init(2), ledgers(p)[i].empty.init(WARPS * p.pair);
    }
    publish_barriers();
  }
  __syncwarp();
  if (p.split * p.pair > 1) cluster_arrive_relaxed(), cluster_wait();
  else __syncthreads();
  if (warp < WARPS) {
    claim_registers<T::OCCUPANCY == 1 ? 232 : 104>();
    if constexpr (T::NARROW) multiply_narrow<T>(p, warp);
    else multiply<T>(p, warp);
  } else {
    release_registers<T::OCCUPANCY == 1 ? 40 : 32>();
    if (warp == WARPS && first_lane()) fetch_weights<T>(p);
    if (warp >= WARPS + 2 && first_lane()) fetch_tokens<T>(p, warp & 1);
  }
}

template <class T> const char* run(const Problem& problem, void* stream) {
  Arguments p{problem};
  const int tokens = min(round_up(p.tokens, 8), T::TOKENS), out_bytes = T::GATED ? p.rows / 2 : p.rows * 2;
  const int x_bytes = p.row_bytes * p.parts;
  const Axis along{p.row_bytes, 1, STEP}, along_x{x_bytes, 1, STEP};
  TRY(map_tensor(p.weight_map, p.codes, 1, 128, along, {p.rows, p.row_bytes, T::ROWS / 2}));
  TRY(map_tensor(p.x_map, p.x, 1, 128, along_x, {p.tokens, x_bytes, T::TOKENS}));
  TRY(map_tensor(p.last_x_map, p.x, 1, 128, along_x, {p.tokens, x_bytes, (p.tokens - 1) % T::TOKENS + 1}));
  TRY(map_tensor(p.out_map, p.out, 1, 128, {out_bytes, 1, 128}, {p.tokens, out_bytes, 16}));
  const int cluster = p.split * p.pair, busy_warps = T::NARROW ? WARPS : ceil_div(tokens, 16) * 128 / T::TOKENS;
  p.clusters = p.blocks / cluster, p.token_bytes = tokens * STEP, p.stage_bytes = (tokens + T::ROWS) * STEP;
  p.outbox_bytes = p.split > 1 ? ceil_div(busy_warps, p.split) * (p.split - 1) * T::FRAGMENT : WARPS * T::ROOM;
  const int fixed = p.outbox_bytes + WARPS * sizeof(Barrier), stage = p.stage_bytes + sizeof(Ledger);
  p.stages = ((SHARED_LIMIT + 1024) / p.occupancy - 1024 - fixed) / stage;  // the driver keeps 1 KiB of each block's
  return launch(kernel<T>, {p.blocks, THREADS, fixed + p.stages * stage, cluster}, stream, p);
}

template <Kind KIND, class Visit> void each_size(Visit visit) {
  visit(Tile<8, 128, KIND>()), visit(Tile<64, 128, KIND>());
  visit(Tile<128, 128, KIND>()), visit(Tile<128, 192, KIND>()), visit(Tile<128, 256, KIND>());
}
template <class Visit> void each_tile(Visit visit) {
  each_size<BF16>(visit), each_size<FP8>(visit), visit(Tile<128, 256, FP8_GATED>());
}
}  // namespace tiled

extern "C" const char* moray_ready() {
  const char* error = nullptr;
  tiled::each_tile([&]<class T>(T) { error = error ? error : ready(tiled::kernel<T>, SHARED_LIMIT); });
  return error;
}

extern "C" const char* moray_tiled(const tiled::Problem* p, void* stream) {
  const char* error = "no such tile";
  tiled::each_tile([&]<class T>(T) {
    const bool kind = T::SCALED == bool(p->scales) && T::GATED == bool(p->out_scales);
    if (kind && T::TOKENS == p->tile_tokens && T::ROWS == p->tile_rows) error = tiled::run<T>(*p, stream);
  });
  return error;
}
