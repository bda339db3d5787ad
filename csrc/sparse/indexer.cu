// An indexer of INDEX_HEADS heads chooses each row's keys, from a cache with or without FP8_CACHE.
#include "sparse/choose.cuh"
#include "sparse/score.cuh"

extern "C" const char* moray_ready() {
  TRY(ready(score::kernel, sizeof(score::Shared)));
  return ready(choose::kernel, sizeof(choose::Shared));
}

extern "C" const char* moray_choose(const IndexerCall* round, void* stream) {
  if (round->line > round->top_k) {
    TRY(launch(score::kernel, {round->workers, score::THREADS, sizeof(score::Shared)}, stream, *round));
  }
  return launch(choose::kernel, {round->rows, choose::THREADS, sizeof(choose::Shared)}, stream, *round);
}
