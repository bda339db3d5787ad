// Paged GQA for heads of size DIM, with or without FP8_CACHE. GROUPS and SPAN shape the prefill's tiles.
#include "attention/decode.cuh"
#include "attention/prefill.cuh"

extern "C" const char* moray_ready() {
  TRY(ready(store_kernel, 0));
  TRY(ready(decode::kernel<false>, sizeof(decode::Shared)));
  TRY(ready(decode::kernel<true>, sizeof(decode::Shared)));
  return ready(prefill::kernel, sizeof(prefill::Shared));
}

extern "C" const char* moray_attend(const Call* call, void* stream) {
  const Call& c = *call;
  if (c.tile_count || !c.settled) {
    TRY(launch(store_kernel, {ceil_div(4 * c.rows, STORE_THREADS) * c.kv_heads, STORE_THREADS}, stream, c));
  }
  if (c.piece_count) {
    const int blocks = c.piece_count * c.kv_heads * ceil_div(c.heads / c.kv_heads, 8) * c.cluster;
    const auto kernel = c.gathers ? decode::kernel<true> : decode::kernel<false>;
    TRY(launch(kernel, {blocks, 32 * decode::WARPS, sizeof(decode::Shared), c.cluster}, stream, c));
  }
  const int blocks = min(c.tile_count * c.kv_heads, c.processors);
  return blocks ? launch(prefill::kernel, {blocks, prefill::THREADS, sizeof(prefill::Shared)}, stream, c) : nullptr;
}
