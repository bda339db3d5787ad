// Absorbed attention over all of a sequence's keys.
#pragma once
#include "mla/absorbed/products.cuh"
#include "mla/absorbed/ring.cuh"

// One of the summing warps fetches.
DEVICE void fetch_and_sum(const Arguments& a, Shared& shared, const Worker& worker, bool twinned, int warp) {
  constexpr int FETCHER = SUMMING_WARPS - 1;
  int page;
  Fetcher opener = {{}, a, shared, twinned, page};
  if (warp == 0) opener.fetch_queries(0, {worker.tile, opener.rank()});
  if (warp == FETCHER) opener.start(worker);
  else if (twinned) cluster_wait();
  const auto fill = [&](Turn turn, bool used) {
    if (warp == FETCHER) Fetcher{shared.cursor, a, shared, twinned, page}.fill(turn, used);
  };
  sum_values(a.call, shared, warp, fill, [](uint8_t* stage) { widen_pages(stage); });
}

KERNEL(THREADS, 1) attend_kernel(ARGUMENT Arguments a) {
  allow_next_kernel();
  const Call& c = a.call;
  Shared& shared = at<Shared>(shared_memory());
  const Worker worker = c.worker_list()[blockIdx.x];
  const int flag = c.header->twinned, warp = uniform(threadIdx.x / 32);
  if (warp < STAGES && first_lane()) shared.init(warp), publish_barriers();
  if (warp == STAGES && first_lane()) prefetch_map(a.queries);
  __syncthreads();
  const bool twinned = uniform(flag);
  if (!uniform(worker.tile.pairs)) {
    if (!blockIdx.x) await_previous_kernel();  // the next kernel counts on this one to end after the one before
    return;
  }
  if (twinned) cluster_arrive_relaxed();

  if (warp < SUMMING_WARPS) {
    release_registers<SUMMING_REGISTERS>();
    fetch_and_sum(a, shared, worker, twinned, warp);
  } else {
    claim_registers<SCORING_REGISTERS>();
    if (twinned) cluster_wait();
    score(c, shared);
  }
}
