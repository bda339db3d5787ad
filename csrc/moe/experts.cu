// One layer's experts as a chain of launches. Built once for each pairing of weight and activation formats.
#include <algorithm>

#include "moe/single.cuh"
#if MORAY_BLOCK_SCALED
#include "moe/scaled.cuh"
#else
#include "moe/grouped.cuh"
#endif

// The two structures have twins in kernels/moe/hopper.py.
struct Layer {
  Matrix gate_up, down;
  int* tickets;  // the two grouped GEMMs' work counters, which start at zero
  Activation activation;
  int slot_count, grouped_scales, weight_on_input, processors;
};

struct Call {
  const uint8_t* x;
  const float* x_scales;  // null for bfloat16
  const int* slots;       // token-major
  const float* weights;
  const int* counts;      // expert-major
  uint16_t* out;
  const int* live;        // token-major: the batch's rows of interest, or null
  uint8_t* scratch;
  void* stream;
  int rows, top_k;        // expert-major has slot_count * capacity rows, and a top_k of 1
  int rows_before;        // this slice of a token-major batch
  int most_pairs;         // that may be real
  int single_stages[2];   // for each GEMM; zero selects the grouped kernel
  int most_mates;         // of the single-pair kernel
  int clusters[2];        // blocks in a cluster of the grouped kernel
  int prefetch_steps;

  LiveRows tokens() const { return {live, rows_before, rows, top_k}; }
};

struct Scratch {
  int *counts, *order;
  float *x_scales, *inner_scales;
  uint8_t *x, *inner_codes;
  uint16_t *inner, *y;
  uintptr_t end;

  Scratch(const Layer& layer, const Call& call) : end(uintptr_t(call.scratch)) {
    const int64_t pairs = int64_t(call.rows) * call.top_k, hidden = layer.gate_up.cols, width = layer.down.cols;
    const bool rounds = FP8_INPUT && !call.single_stages[0], rounds_x = rounds && !call.x_scales;
    take(counts, layer.slot_count);
    take(order, call.counts ? 0 : pairs);
    take(x, rounds_x * call.rows * hidden);
    take(x_scales, int64_t(rounds_x) * call.rows * layer.gate_up.steps);
    take(inner, (call.single_stages[0] ? call.most_pairs : rounds && layer.grouped_scales ? 0 : pairs) * width);
    take(inner_codes, rounds * pairs * width);
    take(inner_scales, rounds * pairs * scale_stride(layer.down.cols));
    take(y, call.counts ? 0 : pairs * hidden);
  }

  template <class T> void take(T*& part, int64_t count) {
    part = reinterpret_cast<T*>(end);
    end += (count * sizeof(T) + 255) / 256 * 256;
  }
};

static const char* run_single(const Gemm& gemm, const Routing& routing, const Call& call, int stages) {
  const int pairs = call.most_pairs, mates = call.most_mates;
  const Grid grid{pairs * gemm.w.bands * 2, SingleTile::THREADS, single_shared_bytes(stages, gemm.w.steps, mates)};
  return launch(single_gemm, grid, call.stream, Single{gemm, routing, pairs, stages, mates});
}

static const char* run_prepare(const Prepare& p, const Layer& layer, const Call& call) {
  int blocks = p.sorters + ceil_div(p.quantise.rows, p.quantise.warp_a_row ? PREPARE_WARPS : 1);
  if (call.counts && blocks) blocks = std::min(call.most_pairs, PREPARE_RESIDENT * layer.processors);
  return blocks ? launch(prepare, {blocks, PREPARE_THREADS, prepare_shared_bytes(p)}, call.stream, p) : nullptr;
}

static const char* run_grouped(const Layer& layer, const Routing& routing, const Call& call, const Scratch& s,
                               Gemm first, Gemm second) {
  auto run_gemm = [&](const Gemm& gemm, int index) {
    const int cluster = call.clusters[index];
    const Grid grid{OCCUPANCY * layer.processors / cluster * cluster, GROUPED_THREADS, sizeof(GroupedShared), cluster};
    const Grouped p{gemm, routing, s.order, layer.tickets + index, layer.tickets + !index,
                    index ? call.prefetch_steps : 0, cluster};
    return launch(grouped_gemm, grid, call.stream, p);
  };
  Quantise x{};
  if (FP8_INPUT && !call.x_scales) {
    x = {reinterpret_cast<const uint16_t*>(call.x), s.x, s.x_scales, call.rows, first.w.cols, call.top_k,
         first.grouped_scales, call.rows > PREPARE_RESIDENT * layer.processors};
    first.x = s.x, first.x_scales = s.x_scales;
  }
  const int sorters = call.counts ? 0 : layer.slot_count;
  TRY(run_prepare({routing, x, s.order, s.counts, sorters, call.tokens()}, layer, call));
  if (layer.grouped_scales) first.out = reinterpret_cast<uint16_t*>(s.inner_codes), first.out_scales = s.inner_scales;
  TRY(run_gemm(first, 0));
  if (FP8_INPUT && !layer.grouped_scales) {  // a whole row's scale has to wait for all its jobs
    const bool warp_a_row = OCCUPANCY == 1 || routing.pairs > 2 * layer.processors;
    const Quantise inner{s.inner, s.inner_codes, s.inner_scales, routing.pairs, second.w.cols, 1, false, warp_a_row};
    TRY(run_prepare({routing, inner}, layer, call));
  }
  if (FP8_INPUT) second.x = s.inner_codes, second.x_scales = s.inner_scales;
  return run_gemm(second, 1);
}

extern "C" const char* moray_ready() {
  TRY(ready(prepare, 48 << 10));
  TRY(ready(combine, 0));
  TRY(ready(combine_live, 0));
  TRY(ready(single_gemm, SHARED_LIMIT));
  return ready(grouped_gemm, sizeof(GroupedShared));
}

extern "C" int64_t moray_scratch_bytes(const Layer* layer, const Call* call) {
  return Scratch(*layer, *call).end - uintptr_t(call->scratch);
}

// Returns null, or CUDA's account of why a launch failed.
extern "C" const char* moray_experts(const Layer* layer, const Call* call) {
  const Scratch s(*layer, *call);
  const bool grouped_scales = layer->grouped_scales;
  const Gemm first{layer->gate_up, call->x, call->x_scales, layer->weight_on_input ? call->weights : nullptr,
                   s.inner, call->top_k, grouped_scales, true, layer->activation};
  const Gemm second{layer->down, reinterpret_cast<uint8_t*>(s.inner), nullptr, nullptr,
                    call->counts ? call->out : s.y, 1, grouped_scales, false};
  const Routing routing{call->slots, call->counts ? call->counts : s.counts, call->rows * call->top_k,
                        layer->slot_count, call->counts ? call->rows / layer->slot_count : 0};
  if (call->single_stages[0]) {
    TRY(run_single(first, routing, *call, call->single_stages[0]));
    TRY(run_single(second, routing, *call, call->single_stages[1]));
  } else {
    TRY(run_grouped(*layer, routing, *call, s, first, second));
  }
  if (call->counts) return nullptr;
  const Combine sum{s.y, call->slots, layer->weight_on_input ? nullptr : call->weights, call->out,
                    call->tokens(), layer->down.rows};
  const int blocks = (int64_t(call->rows) * (sum.cols / 8) + COMBINE_THREADS - 1) / COMBINE_THREADS;
  if (!call->live) return launch(combine, {blocks, COMBINE_THREADS}, call->stream, sum);
  const Grid grid{std::min(blocks, COMBINE_RESIDENT * layer->processors), COMBINE_THREADS};
  return launch(combine_live, grid, call->stream, sum);
}
