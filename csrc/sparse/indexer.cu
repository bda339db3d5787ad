// An indexer of INDEX_HEADS heads chooses each row's keys, from a cache with or without FP8_CACHE.
#include "sparse/choose.cuh"
#include "sparse/score.cuh"

extern "C" const char* moray_ready() {
  TRY(ready(score::kernel, sizeof(score::Shared)));
  TRY(ready(choose::kernel<1024>, sizeof(choose::Shared)));
  return ready(choose::kernel<512>, sizeof(choose::Shared));
}

extern "C" const char* moray_choose(const IndexerCall* round, void* stream) {
  if (round->line > round->top_k) {
    TRY(launch(score::kernel, {round->workers, score::THREADS, sizeof(score::Shared)}, stream, *round));
  }
  const bool few = round->rows <= round->workers;  // then each has a whole SM
  const Grid grid = {round->rows, few ? 1024 : 512, sizeof(choose::Shared)};
  return launch(few ? choose::kernel<1024> : choose::kernel<512>, grid, stream, *round);
}
