// The router in one launch. A cluster of eight blocks shares the projection of up to eight tokens; each block then
// ranks the experts for one of them. For many tokens, two launches give the same bits with fewer reads of the weights.
#include <cstddef>
#include <tma.cuh>

#include "common.cuh"

enum Rule { SOFTMAX_TOPK, TOPK_SOFTMAX, SIGMOID, GROUPED, SQRT_SOFTPLUS };

// Has a twin in kernels/moe/hopper.py.
struct Router {
  const uint16_t* weight;
  const float* bias;  // or null
  const int* replicas;
  const int* replica_counts;
  unsigned long long* load;  // or null
  const int* table;          // or null: [vocabulary][top_k], the experts of each token id
  int experts, hidden, ranks, top_k, rule, renormalise, groups, top_groups;
  float scale;
};

struct Route {
  Router router;
  const uint16_t* x;
  const int* rows;
  const int* ids;  // for a router with a table
  int* slots;
  float* weights;
  float* logits;  // [tokens][experts] between the two launches, or null for one
  int tokens;
};

constexpr int BLOCKS = 8, THREADS = 512, WARPS = BLOCKS * THREADS / 32, MAX_EXPERTS = THREADS, AHEAD = 4;

struct RouterShared {
  float logits[MAX_EXPERTS], keys[MAX_EXPERTS], merits[MAX_EXPERTS / 2], finalist_keys[MAX_EXPERTS / 2];
  int finalists[MAX_EXPERTS / 2], chosen[32], first_replica[MAX_EXPERTS], replica_counts[MAX_EXPERTS];
  alignas(16) float partial[WARPS * 16];  // [splits][padded experts]; only the single launch has it
  Barrier arrived;
};

// Each warp takes 16 experts and one split of the columns, in chunks of 32.
struct Shares {
  int padded, chunks_each, splits;

  DEVICE explicit Shares(const Router& r) : padded(round_up(r.experts, 16)) {
    chunks_each = ceil_div(r.hidden / 32, min(WARPS * 16 / padded, 64));
    splits = ceil_div(r.hidden / 32, chunks_each);
  }
};

DEVICE float sigmoid(float x) { return 1 / (1 + __expf(-x)); }

DEVICE float sqrt_softplus(float x) { return sqrtf(x > 20 ? x : log1pf(__expf(x))); }

DEVICE float warp_sum(float x) {
  UNROLL for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(WARP, x, distance);
  return x;
}

// Among a split's partial logits, each 16 experts lie in the order 0, 8, 1, 9 and so on.
DEVICE int place_of(int expert) { return expert / 16 * 16 + expert % 8 * 2 + expert / 8 % 2; }

// Leaves partial logits with the block that owns each token, and returns the count of real rows.
// A thread feeds eight neighbouring columns to two mmas: the order of columns is free if both operands share it.
DEVICE int project(const Route& p, const Shares& shares, RouterShared& shared) {
  const Router& r = p.router;
  const int warp = threadIdx.x / 32 * BLOCKS + blockIdx.x % BLOCKS, line = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
  const int expert = warp % (shares.padded / 16) * 16 + line, split = warp / (shares.padded / 16);
  const int start = split * shares.chunks_each * 32, end = min(start + shares.chunks_each * 32, r.hidden);
  const int first_token = blockIdx.x / BLOCKS * BLOCKS;
  uint4 low[AHEAD], high[AHEAD], x[AHEAD];
  auto fetch = [&](uint4 (&to)[AHEAD], const uint16_t* matrix, int row, int rows, int col) {
    const uint16_t* from = matrix + int64_t(row) * r.hidden + col + quad * 8;
    UNROLL for (int i = 0; i < AHEAD; i++) {
      to[i] = row < rows && col + 32 * i < end ? at<uint4>(from + 32 * i) : uint4{};
    }
  };
  auto fetch_weights = [&](int col) {
    fetch(low, r.weight, expert, r.experts, col);
    fetch(high, r.weight, expert + 8, r.experts, col);
  };
  fetch_weights(start);
  if (const int rest = end - start - 32 * AHEAD; rest > 0 && quad < 2 && expert + 8 * quad < r.experts) {
    prefetch_bulk(r.weight + int64_t(expert + 8 * quad) * r.hidden + start + 32 * AHEAD, rest * 2);
  }
  cluster_wait();  // every block is running, so its memory can be written
  await_previous_kernel();
  allow_next_kernel();
  const int rows = *p.rows;
  float sums[4] = {};
  for (int col = start; col < end; col += 32 * AHEAD) {
    if (col > start) fetch_weights(col);
    fetch(x, p.x, first_token + line, p.tokens, col);
    UNROLL for (int i = 0; i < AHEAD; i++) {
      warp_mma(sums, low[i].x, high[i].x, low[i].y, high[i].y, x[i].x, x[i].y);
      warp_mma(sums, low[i].z, high[i].z, low[i].w, high[i].w, x[i].z, x[i].w);
    }
  }
  // Two lines trade a token each, so that a thread has four experts of one token to send.
  const bool odd = line % 2;
  const float near = __shfl_xor_sync(WARP, odd ? sums[0] : sums[1], 4);
  const float far = __shfl_xor_sync(WARP, odd ? sums[2] : sums[3], 4);
  const float4 four = odd ? float4{near, far, sums[1], sums[3]} : float4{sums[0], sums[2], near, far};
  if (const int owner = 2 * quad + odd; split < shares.splits && first_token + owner < p.tokens) {
    float* to = &shared.partial[split * shares.padded + place_of(expert - odd)];
    send_chunk(owner, to, at<int4>(&four), &shared.arrived);
  }
  return rows;
}

// Masks the experts outside the best groups. A group counts by the sum of its two best keys.
DEVICE void keep_best_groups(const Router& r, RouterShared& shared) {
  const int size = r.experts / r.groups, thread = threadIdx.x;
  if (thread < r.groups) {
    float best = -INFINITY, second = -INFINITY;
    for (int e = thread * size; e < (thread + 1) * size; e++) {
      second = fmaxf(second, fminf(best, shared.keys[e])), best = fmaxf(best, shared.keys[e]);
    }
    shared.merits[thread] = best + second;
  }
  __syncthreads();
  if (thread < r.experts) {
    const int mine = thread / size;
    const float merit = shared.merits[mine];
    int rank = 0;
    for (int g = 0; g < r.groups; g++) rank += g < mine ? shared.merits[g] >= merit : shared.merits[g] > merit;
    if (rank >= r.top_groups) shared.keys[thread] = -INFINITY;
  }
  __syncthreads();
}

// How many of the four keys from `first` on beat the one at `mine`. Of equal keys, the earlier wins.
DEVICE int count_better(const float* keys, int first, int mine, float key) {
  const float4 four = at<float4>(keys + first);
  const float others[] = {four.x, four.y, four.z, four.w};
  int count = 0;
  UNROLL for (int k = 0; k < 4; k++) count += first + k < mine ? others[k] >= key : others[k] > key;
  return count;
}

// Each warp passes on its best `top_k` experts, in order, so that equal keys keep theirs. Returns their padded number.
DEVICE int pick_finalists(const Router& r, RouterShared& shared) {
  const int thread = threadIdx.x, warps = ceil_div(r.experts, 32), count = warps * r.top_k;
  if (thread < 32 * warps) {
    const float key = shared.keys[thread];
    int rank = 0;
    UNROLL for (int e = 0; e < 32; e += 4) rank += count_better(shared.keys + thread / 32 * 32, e, thread % 32, key);
    const int place = thread / 32 * r.top_k + rank;
    if (rank < r.top_k) shared.finalist_keys[place] = key, shared.finalists[place] = thread;
  }
  if (thread >= count && thread < round_up(count, 16)) shared.finalist_keys[thread] = -INFINITY;
  __syncthreads();
  return round_up(count, 16);
}

// An expert's place in the routing order is the number of experts that beat it. Four threads count them. That work
// grows with the square of the experts, so from 129 on only each warp's best take part.
DEVICE void rank_experts(const Router& r, int threads, RouterShared& shared) {
  const bool heats = r.experts > 128 && r.top_k <= 16;
  const int padded = heats ? pick_finalists(r, shared) : round_up(r.experts, 16);
  const float* keys = heats ? shared.finalist_keys : shared.keys;
  for (int mine = threadIdx.x / 4; mine < padded; mine += threads / 4) {
    const float key = keys[mine];
    int rank = 0;
    _Pragma("unroll 4") for (int e = threadIdx.x % 4 * 4; e < padded; e += 16) rank += count_better(keys, e, mine, key);
    rank += __shfl_xor_sync(WARP, rank, 1);
    rank += __shfl_xor_sync(WARP, rank, 2);
    if (rank < r.top_k) shared.chosen[rank] = heats ? shared.finalists[mine] : mine;
  }
  __syncthreads();
}

// One warp, a lane for each choice.
DEVICE void write_routes(const Route& p, const RouterShared& shared) {
  const Router& r = p.router;
  const int lane = threadIdx.x, token = blockIdx.x, expert = shared.chosen[min(lane, r.top_k - 1)];
  const float top = shared.logits[shared.chosen[0]], logit = shared.logits[expert];
  float weight = lane >= r.top_k ? 0 : r.rule >= SIGMOID ? sigmoid(logit) : __expf(logit - top);
  if (r.rule == SQRT_SOFTPLUS && lane < r.top_k) weight = sqrt_softplus(logit);
  if (r.renormalise || r.rule == TOPK_SOFTMAX) {
    weight = __fdividef(weight, warp_sum(weight) + 1e-20f);
  } else if (r.rule == SOFTMAX_TOPK) {
    float total = 0;
    for (int e = lane; e < r.experts; e += 32) total += __expf(shared.logits[e] - top);
    weight = __fdividef(weight, warp_sum(total));
  }
  if (lane >= r.top_k) return;
  int slot = shared.first_replica[expert];
  if (const unsigned copies = shared.replica_counts[expert]; copies > 1) {
    const unsigned turn = r.load ? atomicAdd(r.load + expert, 1ull) : token;
    slot = r.replicas[expert * r.ranks + turn % copies];
  } else if (r.load) {
    atomicAdd(r.load + expert, 1ull);  // nothing waits for this one
  }
  p.slots[token * r.top_k + lane] = slot, p.weights[token * r.top_k + lane] = weight * r.scale;
}

// Returns the bias of this thread's expert.
DEVICE float fetch_tables(const Router& r, RouterShared& shared) {
  const int expert = threadIdx.x;
  if (expert >= r.experts) return 0;
  shared.first_replica[expert] = r.replicas[expert * r.ranks];
  shared.replica_counts[expert] = r.replica_counts[expert];
  return r.bias ? r.bias[expert] : 0;
}

// A block routes its token. `find_logit` is called by a thread for each expert.
template <class Find> DEVICE void decide(const Route& p, int rows, int threads, float bias, Find find_logit) {
  const Router& r = p.router;
  auto& shared = at<RouterShared>(shared_memory());
  const int thread = threadIdx.x, token = blockIdx.x;
  if (token >= min(rows, p.tokens)) {
    if (token < p.tokens && thread < r.top_k) {
      p.slots[token * r.top_k + thread] = -1, p.weights[token * r.top_k + thread] = 0;
    }
    return;
  }
  float logit = 0, key = -INFINITY;
  if (thread < r.experts) {
    logit = find_logit();
    if (r.rule == SQRT_SOFTPLUS) key = sqrt_softplus(logit) + bias;
    else key = r.rule == GROUPED ? sigmoid(logit) + bias : logit += bias;
    key = fmaxf(key, -1e38f);  // NaN too: a row of them still gets distinct experts
  }
  shared.logits[thread] = logit, shared.keys[thread] = key;
  if (r.table && thread < r.top_k) shared.chosen[thread] = r.table[p.ids[token] * r.top_k + thread];
  __syncthreads();
  if (r.top_groups < r.groups) keep_best_groups(r, shared);
  if (!r.table) rank_experts(r, threads, shared);
  if (thread < 32) write_routes(p, shared);
}

KERNEL(THREADS, 2) route(ARGUMENT Route p) {
  auto& shared = at<RouterShared>(shared_memory());
  const Shares shares(p.router);
  if (threadIdx.x == 0) {
    shared.arrived.init(1);
    shared.arrived.arrive_and_expect(int(blockIdx.x) < p.tokens ? shares.splits * shares.padded * sizeof(float) : 0);
    publish_barriers();
  }
  __syncthreads();
  cluster_arrive_relaxed();
  const float bias = fetch_tables(p.router, shared);
  const int rows = project(p, shares, shared);
  shared.arrived.wait(0);
  decide(p, rows, THREADS, bias, [&] {
    float logit = 0;
    _Pragma("unroll 8") for (int split = 0; split < shares.splits; split++) {
      logit += shared.partial[split * shares.padded + place_of(threadIdx.x)];
    }
    return logit;
  });
}

constexpr int SQUARE = 32, SQUARE_THREADS = 64;

// A warp takes a square of experts and tokens through the same splits and mmas as `project`, one split after another.
KERNEL(SQUARE_THREADS, 6) project_many(ARGUMENT Route p) {
  const Router& r = p.router;
  const int square = (blockIdx.x * SQUARE_THREADS + threadIdx.x) / 32, across = ceil_div(r.experts, SQUARE);
  const int first_expert = square % across * SQUARE, first_token = square / across * SQUARE;
  const int line = threadIdx.x % 32 / 4, quad = threadIdx.x % 4, split_cols = Shares(r).chunks_each * 32;
  await_previous_kernel();
  allow_next_kernel();
  auto fetch = [&](uint4 (&to)[4], const uint16_t* matrix, int first, int rows, int col) {
    UNROLL for (int i = 0; i < 4; i++) {
      to[i] = at<uint4>(matrix + int64_t(min(first + 8 * i + line, rows - 1)) * r.hidden + col + quad * 8);
    }
  };
  uint4 next_w[4], next_x[4];
  fetch(next_w, r.weight, first_expert, r.experts, 0), fetch(next_x, p.x, first_token, p.tokens, 0);
  float logits[8][4] = {};
  for (int start = 0; start < r.hidden; start += split_cols) {
    float sums[8][4] = {};
    for (int col = start; col < min(start + split_cols, r.hidden); col += 32) {
      uint4 w[4], x[4];
      UNROLL for (int i = 0; i < 4; i++) w[i] = next_w[i], x[i] = next_x[i];
      const int next = min(col + 32, r.hidden - 32);
      fetch(next_w, r.weight, first_expert, r.experts, next), fetch(next_x, p.x, first_token, p.tokens, next);
      UNROLL for (int i = 0; i < 8; i++) {
        const uint4 low = w[i / 4 * 2], high = w[i / 4 * 2 + 1];
        warp_mma(sums[i], low.x, high.x, low.y, high.y, x[i % 4].x, x[i % 4].y);
        warp_mma(sums[i], low.z, high.z, low.w, high.w, x[i % 4].z, x[i % 4].w);
      }
    }
    UNROLL for (int i = 0; i < 32; i++) logits[i / 4][i % 4] += sums[i / 4][i % 4];
  }
  UNROLL for (int i = 0; i < 32; i++) {
    const int expert = first_expert + i / 16 * 16 + i % 4 / 2 * 8 + line;
    const int token = first_token + i / 4 % 4 * 8 + 2 * quad + i % 2;
    if (expert < r.experts && token < p.tokens) p.logits[int64_t(token) * r.experts + expert] = logits[i / 4][i % 4];
  }
}

KERNEL(THREADS, 2) decide_many(ARGUMENT Route p) {
  const int experts = p.router.experts;
  const float bias = fetch_tables(p.router, at<RouterShared>(shared_memory()));
  await_previous_kernel();
  allow_next_kernel();
  const float logit = p.logits[int64_t(blockIdx.x) * experts + min(int(threadIdx.x), experts - 1)];
  decide(p, *p.rows, round_up(experts, 32), bias, [&] { return logit; });
}

extern "C" const char* moray_ready() {
  TRY(ready(project_many, 0));
  TRY(ready(decide_many, sizeof(RouterShared)));
  return ready(route, sizeof(RouterShared));
}

extern "C" const char* moray_route(const Router* router, const uint16_t* x, const int* rows, const int* ids, int* slots,
                                   float* weights, float* logits, int tokens, void* stream) {
  const Route p{*router, x, rows, ids, slots, weights, logits, tokens};
  if (!logits) return launch(route, {round_up(tokens, BLOCKS), THREADS, sizeof(RouterShared), BLOCKS}, stream, p);
  const int squares = ceil_div(router->experts, SQUARE) * ceil_div(tokens, SQUARE);
  TRY(launch(project_many, {ceil_div(squares * 32, SQUARE_THREADS), SQUARE_THREADS}, stream, p));
  return launch(decide_many, {tokens, round_up(router->experts, 32), offsetof(RouterShared, partial)}, stream, p);
}
