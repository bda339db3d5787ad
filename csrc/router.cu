// The router in one launch. A cluster of eight blocks shares the projection of up to 8 * DEPTH tokens; each block
// then ranks the experts for DEPTH of them.
#include "common.cuh"

enum Rule { SOFTMAX_TOPK, TOPK_SOFTMAX, SIGMOID, GROUPED };

// Has a twin in kernels/hopper.py.
struct Router {
  const uint16_t* weight;
  const float* bias;  // or null
  const int* replicas;
  const int* replica_counts;
  unsigned long long* load;  // or null
  int experts, hidden, ranks, top_k, rule, renormalise, groups, top_groups;
  float scale;
};

struct Route {
  Router router;
  const uint16_t* x;
  const int* rows;
  int* slots;
  float* weights;
  int tokens;
};

constexpr int BLOCKS = 8, THREADS = 512, WARPS = BLOCKS * THREADS / 32, MAX_EXPERTS = 512, AHEAD = 4;

template <int DEPTH> struct RouterShared {
  float partial[DEPTH][WARPS * 16];  // [splits][padded experts]
  float logits[DEPTH][MAX_EXPERTS], keys[DEPTH][MAX_EXPERTS], merits[DEPTH][MAX_EXPERTS / 2], bias[MAX_EXPERTS];
  int chosen[DEPTH][32], first_replica[MAX_EXPERTS], replica_counts[MAX_EXPERTS];
};

// Each warp takes 16 experts and one split of the columns, in chunks of 32.
struct Shares {
  int padded, chunks_each, splits;

  DEVICE explicit Shares(const Router& r) : padded(round_up(r.experts, 16)) {
    chunks_each = ceil_div(r.hidden / 32, min(WARPS * 16 / padded, 32));
    splits = ceil_div(r.hidden / 32, chunks_each);
  }
};

DEVICE float sigmoid(float x) { return 1 / (1 + __expf(-x)); }

DEVICE float warp_sum(float x) {
  UNROLL for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(WARP, x, distance);
  return x;
}

// Leaves partial logits with the block that owns each token, and returns the count of real rows.
// A thread feeds eight neighbouring columns to two mmas: the order of columns is free if both operands share it.
template <int DEPTH> DEVICE int project(const Route& p, const Shares& shares, RouterShared<DEPTH>& shared) {
  const Router& r = p.router;
  const int warp = threadIdx.x / 32 * BLOCKS + blockIdx.x % BLOCKS, line = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
  const int expert = warp % (shares.padded / 16) * 16 + line, split = warp / (shares.padded / 16);
  const int start = split * shares.chunks_each * 32, end = min(start + shares.chunks_each * 32, r.hidden);
  const int token = blockIdx.x / BLOCKS * BLOCKS * DEPTH + line;
  uint4 low[AHEAD], high[AHEAD];
  auto fetch = [&](const uint16_t* matrix, int64_t row, int rows, int col) {
    return row < rows && col < end ? at<uint4>(matrix + row * r.hidden + col + quad * 8) : uint4{};
  };
  auto fetch_weights = [&](int col) {
    UNROLL for (int i = 0; i < AHEAD; i++) {
      low[i] = fetch(r.weight, expert, r.experts, col + 32 * i), high[i] = fetch(r.weight, expert + 8, r.experts, col + 32 * i);
    }
  };
  fetch_weights(start);
  if (const int rest = end - start - 32 * AHEAD; rest > 0 && quad < 2 && expert + 8 * quad < r.experts) {
    prefetch_bulk(r.weight + int64_t(expert + 8 * quad) * r.hidden + start + 32 * AHEAD, rest * 2);
  }
  for (int e = threadIdx.x; e < r.experts; e += THREADS) {
    shared.bias[e] = r.bias ? r.bias[e] : 0;
    shared.first_replica[e] = r.replicas[e * r.ranks], shared.replica_counts[e] = r.replica_counts[e];
  }
  await_previous_kernel();
  allow_next_kernel();
  const int rows = *p.rows;
  float sums[DEPTH][4] = {};
  for (int col = start; col < end; col += 32 * AHEAD) {
    if (col > start) fetch_weights(col);
    uint4 x[DEPTH][AHEAD];
    UNROLL for (int d = 0; d < DEPTH; d++) {
      UNROLL for (int i = 0; i < AHEAD; i++) x[d][i] = fetch(p.x, token + 8 * d, p.tokens, col + 32 * i);
    }
    UNROLL for (int i = 0; i < AHEAD; i++) {
      UNROLL for (int d = 0; d < DEPTH; d++) {
        warp_mma(sums[d], low[i].x, high[i].x, low[i].y, high[i].y, x[d][i].x, x[d][i].y);
        warp_mma(sums[d], low[i].z, high[i].z, low[i].w, high[i].w, x[d][i].z, x[d][i].w);
      }
    }
  }
  cluster_wait();  // every block is running, so its memory can be written
  UNROLL for (int d = 0; d < DEPTH; d++) {
    UNROLL for (int i = 0; i < 4; i++) {
      const int owner = 2 * quad + i % 2;
      if (split < shares.splits && token - line + 8 * d + owner < p.tokens) {
        store_in_block(owner, &shared.partial[d][split * shares.padded + expert + i / 2 * 8], sums[d][i]);
      }
    }
  }
  return rows;
}

// Sinks the experts outside the best groups. A group counts by the sum of its two best keys.
template <int DEPTH> DEVICE void keep_best_groups(const Router& r, int count, RouterShared<DEPTH>& shared) {
  const int size = r.experts / r.groups;
  for (int i = threadIdx.x; i < count * r.groups; i += THREADS) {
    float best = -INFINITY, second = -INFINITY;
    for (int e = 0; e < size; e++) {
      const float key = shared.keys[i / r.groups][i % r.groups * size + e];
      second = fmaxf(second, fminf(best, key)), best = fmaxf(best, key);
    }
    shared.merits[i / r.groups][i % r.groups] = best + second;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < count * r.experts; i += THREADS) {
    const float* merits = shared.merits[i / r.experts];
    const int mine = i % r.experts / size;
    int rank = 0;
    for (int g = 0; g < r.groups; g++) rank += g < mine ? merits[g] >= merits[mine] : merits[g] > merits[mine];
    if (rank >= r.top_groups) shared.keys[i / r.experts][i % r.experts] = -INFINITY;
  }
  __syncthreads();
}

// An expert's place in the routing order is the number of experts that beat it. Four threads count them.
template <int DEPTH> DEVICE void rank_experts(const Router& r, int padded, int count, RouterShared<DEPTH>& shared) {
  for (int i = threadIdx.x / 4; i < count * padded; i += THREADS / 4) {
    const float* keys = shared.keys[i / padded];
    const int mine = i % padded;
    const float key = keys[mine];
    int rank = 0;
    _Pragma("unroll 4") for (int e = threadIdx.x % 4 * 4; e < padded; e += 16) {
      const float4 four = at<float4>(keys + e);
      const float others[] = {four.x, four.y, four.z, four.w};
      UNROLL for (int k = 0; k < 4; k++) rank += e + k < mine ? others[k] >= key : others[k] > key;
    }
    rank += __shfl_xor_sync(WARP, rank, 1);
    rank += __shfl_xor_sync(WARP, rank, 2);
    if (rank < r.top_k) shared.chosen[i / padded][rank] = mine;
  }
  __syncthreads();
}

// One warp, a lane for each choice.
template <int DEPTH> DEVICE void write_routes(const Route& p, int d, int token, bool real, RouterShared<DEPTH>& shared) {
  const Router& r = p.router;
  const int lane = threadIdx.x % 32;
  int slot = -1;
  float weight = 0;
  if (real) {
    const float* logits = shared.logits[d];
    const int expert = shared.chosen[d][min(lane, r.top_k - 1)];
    const float top = logits[shared.chosen[d][0]];
    if (lane < r.top_k) weight = r.rule >= SIGMOID ? sigmoid(logits[expert]) : __expf(logits[expert] - top);
    if (r.renormalise || r.rule == TOPK_SOFTMAX) {
      weight /= warp_sum(weight) + 1e-20f;
    } else if (r.rule == SOFTMAX_TOPK) {
      float total = 0;
      for (int e = lane; e < r.experts; e += 32) total += __expf(logits[e] - top);
      weight /= warp_sum(total);
    }
    if (lane < r.top_k) {
      const unsigned copies = shared.replica_counts[expert];
      slot = shared.first_replica[expert];
      if (copies > 1) {
        const unsigned turn = r.load ? atomicAdd(r.load + expert, 1ull) : token;
        slot = r.replicas[expert * r.ranks + turn % copies];
      } else if (r.load) {
        atomicAdd(r.load + expert, 1ull);  // nothing waits for this one
      }
    }
  }
  if (lane < r.top_k) p.slots[token * r.top_k + lane] = slot, p.weights[token * r.top_k + lane] = real ? weight * r.scale : 0;
}

template <int DEPTH> KERNEL(THREADS, 1) route(ARGUMENT Route p) {
  const Router& r = p.router;
  auto& shared = at<RouterShared<DEPTH>>(shared_memory());
  const Shares shares(r);
  cluster_arrive();
  const int rows = min(project(p, shares, shared), p.tokens);
  cluster_arrive();
  cluster_wait();

  const int first = blockIdx.x / BLOCKS * BLOCKS * DEPTH + blockIdx.x % BLOCKS;
  const int count = min(DEPTH, ceil_div(max(rows - first, 0), BLOCKS));
  for (int i = threadIdx.x; i < count * shares.padded; i += THREADS) {
    const int d = i / shares.padded, e = i % shares.padded;
    float logit = 0, key = -INFINITY;
    _Pragma("unroll 8") for (int split = 0; split < shares.splits; split++) logit += shared.partial[d][split * shares.padded + e];
    if (e < r.experts) {
      key = r.rule == GROUPED ? sigmoid(logit) + shared.bias[e] : logit += shared.bias[e];
      key = fmaxf(key, -1e38f);  // NaN too: a row of them still gets distinct experts
    }
    shared.logits[d][e] = logit, shared.keys[d][e] = key;
  }
  __syncthreads();
  if (r.top_groups < r.groups) keep_best_groups(r, count, shared);
  rank_experts(r, shares.padded, count, shared);
  const int d = threadIdx.x / 32, token = first + d * BLOCKS;
  if (d < DEPTH && token < p.tokens) write_routes(p, d, token, d < count, shared);
}

extern "C" const char* moray_ready() {
  TRY(ready(route<1>, sizeof(RouterShared<1>)));
  return ready(route<4>, sizeof(RouterShared<4>));
}

extern "C" const char* moray_route(const Router* router, const uint16_t* x, const int* rows, int* slots, float* weights,
                                   int tokens, void* stream) {
  const Route p{*router, x, rows, slots, weights, tokens};
  if (tokens <= 128) return launch(route<1>, {round_up(tokens, BLOCKS), THREADS, sizeof(RouterShared<1>), BLOCKS}, stream, p);
  return launch(route<4>, {ceil_div(tokens, 4 * BLOCKS) * BLOCKS, THREADS, sizeof(RouterShared<4>), BLOCKS}, stream, p);
}
