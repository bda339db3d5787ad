// The kernels around the GEMMs: grouping pairs by slot, rounding rows to FP8, and summing each token's results.
#pragma once
#include "peaks.cuh"

// The rows of a token-major slice, of which the last may be of no interest.
struct LiveRows {
  const int* live;  // in the whole batch, or null for all
  int before, rows, top_k;

  DEVICE int count() const { return live ? max(0, min(*live - before, rows)) : rows; }
};

// Which rows of a batch are real.
struct Routing {
  const int* slots;   // token-major: [pairs], -1 for none
  const int* counts;  // [slot_count]; given when expert-major, else written by `prepare`
  int pairs, slot_count;
  int capacity;       // of each slot when expert-major, else 0

  DEVICE int count_of(int slot) const { return capacity ? max(0, min(counts[slot], capacity)) : counts[slot]; }
};

// The sum over this lane and those before it.
DEVICE int running_sum(int value) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const int more = __shfl_up_sync(WARP, value, distance);
    if (threadIdx.x % 32 >= distance) value += more;
  }
  return value;
}

// A warp numbers the real rows of an expert-major batch. Each lane has a run of slots, of which there are at most 32.
struct RealRows {
  const Routing& r;
  const int each = ceil_div(r.slot_count, 32), lane = threadIdx.x % 32;
  int before, through, total;  // the rows in the runs before this lane's, in those and its own, and in all

  DEVICE RealRows(const Routing& routing) : r(routing) {
    int own = 0;
    for (int slot = lane * each; slot < min((lane + 1) * each, r.slot_count); slot++) own += r.count_of(slot);
    through = running_sum(own), before = through - own, total = __shfl_sync(WARP, through, 31);
  }

  // The row of the batch, for a number below `total`.
  DEVICE int find(int number) const {
    const int run = __popc(__ballot_sync(WARP, through <= number)), slot = run * each + lane;
    const int own = lane < each && slot < r.slot_count ? r.count_of(slot) : 0;
    const int place = number - __shfl_sync(WARP, before, run) - (running_sum(own) - own);
    return __shfl_sync(WARP, slot * r.capacity + place, __popc(__ballot_sync(WARP, place >= own)));
  }
};

// TEAM threads round one row to e4m3, bit for bit as `moray.quant.quantise` does. `peaks` has a float a warp.
template <int TEAM>
DEVICE void quantise_row(const uint16_t* row, int cols, bool grouped, uint8_t* codes, float* scales, float* peaks) {
  constexpr int DEPTH = 4;  // loads in flight
  const int member = threadIdx.x % TEAM;
  uint4 chunks[DEPTH];
  float values[8], peak = 0;
  auto fetch = [&](int start) {
    UNROLL for (int i = 0; i < DEPTH; i++) {
      const int col = start + (i * TEAM + member) * 8;
      chunks[i] = col < cols ? at<uint4>(row + col) : uint4{};
    }
  };
  if (!grouped) {
    for (int start = 0; start < cols; start += DEPTH * TEAM * 8) {
      fetch(start);
      UNROLL for (int i = 0; i < DEPTH; i++) widen_bf16(chunks[i], values), peak = finite_peak(values, peak);
    }
    peak = widest<32>(peak);
    if constexpr (TEAM > 32) {
      if (member % 32 == 0) peaks[member / 32] = peak;
      sync_threads(1, TEAM);
      UNROLL for (int i = 0; i < TEAM / 32; i++) peak = fmaxf(peak, peaks[i]);
    }
  }
  for (int start = 0; start < cols; start += DEPTH * TEAM * 8) {
    if (grouped || cols > DEPTH * TEAM * 8) fetch(start);
    UNROLL for (int i = 0; i < DEPTH; i++) {
      if (start + i * TEAM * 8 >= cols) break;
      const int col = start + (i * TEAM + member) * 8;
      widen_bf16(chunks[i], values);
      if (grouped) peak = widest<16>(finite_peak(values, 0));
      const float scale = fp8_scale(peak);
      const uint2 rounded = to_codes(values, __frcp_rn(scale));
      if (col < cols) {
        at<uint2>(codes + col) = rounded;
        if (grouped ? col % 128 == 0 : col == 0) scales[col / 128] = scale;
      }
    }
  }
}

struct Quantise {
  const uint16_t* values;
  uint8_t* codes;
  float* scales;
  int rows, cols, fan_out;  // row r is used by `fan_out` pairs from r * fan_out
  bool grouped, warp_a_row;  // an expert-major batch settles the second on the device

  template <int TEAM> DEVICE void run(int row, float* peaks) const {
    const int64_t start = int64_t(row) * cols;
    float* own_scales = scales + int64_t(row) * (grouped ? ceil_div(cols, 128) : 1);
    quantise_row<TEAM>(values + start, cols, grouped, codes + start, own_scales, peaks);
  }
};

struct Prepare {
  Routing routing;
  Quantise quantise;  // may have no rows
  int* order;         // slot s owns order[sum(counts[:s]):][:counts[s]]
  int* counts;
  int sorters;        // blocks that group pairs, one a slot; the others quantise
  LiveRows tokens;
};

constexpr int PREPARE_THREADS = 256, SORT_ROUND = PREPARE_THREADS * 32, PREPARE_WORDS = 16;
constexpr int PREPARE_WARPS = PREPARE_THREADS / 32, PREPARE_RESIDENT = 4;

// A few words for every block, and for those that sort a bit for each pair.
inline int prepare_shared_bytes(const Prepare& p) {
  return 4 * PREPARE_WORDS + (p.sorters ? round_up(p.routing.pairs, SORT_ROUND) / 8 : 0);
}

// In each round a thread looks at 32 pairs, which it loads four at a time.
DEVICE int pair_of_bit(int round, int bit) {
  return round * SORT_ROUND + (bit / 4 * PREPARE_THREADS + threadIdx.x) * 4 + bit % 4;
}

DEVICE int4 four_slots(const Routing& r, int first) {
  if (first + 4 <= r.pairs) return at<int4>(r.slots + first);
  auto one = [&](int pair) { return pair < r.pairs ? r.slots[pair] : -1; };
  return {one(first), one(first + 1), one(first + 2), -1};
}

// The order within a slot is arbitrary. No result depends on it.
DEVICE void group_pairs(const Prepare& p, int* cursor) {
  const int mine = blockIdx.x, pairs = p.tokens.count() * p.tokens.top_k, rounds = ceil_div(pairs, SORT_ROUND);
  uint32_t* found = reinterpret_cast<uint32_t*>(cursor + PREPARE_WORDS) + threadIdx.x;
  int lower = 0, equal = 0;
  for (int round = 0; round < rounds; round++) {
    int4 fours[8];
    const int loads = ceil_div(pairs - round * SORT_ROUND, 4 * PREPARE_THREADS);
    UNROLL for (int i = 0; i < 8; i++) {
      if (i == loads) break;
      fours[i] = four_slots(p.routing, pair_of_bit(round, 4 * i));
    }
    uint32_t bits = 0;
    UNROLL for (int i = 0; i < 8; i++) {
      if (i == loads) break;
      const int slots[] = {fours[i].x, fours[i].y, fours[i].z, fours[i].w};
      UNROLL for (int k = 0; k < 4; k++) {
        lower += unsigned(slots[k]) < unsigned(mine);
        if (slots[k] == mine) bits |= 1u << (4 * i + k);
      }
    }
    found[round * PREPARE_THREADS] = bits, equal += __popc(bits);
  }
  lower = __reduce_add_sync(WARP, lower);
  if (threadIdx.x % 32 == 0) atomicAdd(cursor, lower);
  int place = equal ? atomicAdd(cursor + 1, equal) : 0;
  __syncthreads();
  place += cursor[0];
  if (threadIdx.x == 0) p.counts[mine] = cursor[1];
  for (int round = 0; round < rounds; round++) {
    for (uint32_t bits = found[round * PREPARE_THREADS]; bits; bits &= bits - 1) {
      p.order[place++] = pair_of_bit(round, __ffs(bits) - 1);
    }
  }
}

// However large the batch, the grid fits the card at once. A block takes a row if that covers them, and else a warp.
DEVICE void quantise_real_rows(const Prepare& p, float* peaks) {
  const RealRows real(p.routing);
  if (real.total <= int(gridDim.x)) {
    if (int(blockIdx.x) < real.total) p.quantise.run<PREPARE_THREADS>(real.find(blockIdx.x), peaks);
    return;
  }
  const int first = threadIdx.x / 32 * gridDim.x + blockIdx.x;
  for (int number = first; number < real.total; number += PREPARE_WARPS * gridDim.x) {
    p.quantise.run<32>(real.find(number), peaks);
  }
}

KERNEL(PREPARE_THREADS, PREPARE_RESIDENT) prepare(ARGUMENT Prepare p) {
  int* scratch = reinterpret_cast<int*>(shared_memory());
  allow_next_kernel();
  if (threadIdx.x < 2) scratch[threadIdx.x] = 0;
  __syncthreads();
  await_previous_kernel();
  if (int(blockIdx.x) < p.sorters) return group_pairs(p, scratch);
  float* peaks = reinterpret_cast<float*>(scratch);
  if (p.routing.capacity) return quantise_real_rows(p, peaks);

  const Quantise& q = p.quantise;
  const int block = blockIdx.x - p.sorters;
  const int row = q.warp_a_row ? block * PREPARE_WARPS + threadIdx.x / 32 : block;
  if (row >= q.rows) return;
  if (q.warp_a_row) {  // with few rows, checking costs more than rounding a row that nobody reads
    bool used = false;
    for (int i = threadIdx.x % 32; i < q.fan_out; i += 32) used |= p.routing.slots[row * q.fan_out + i] >= 0;
    if (!__ballot_sync(WARP, used)) return;
  }
  if (q.warp_a_row) q.run<32>(row, peaks);
  else q.run<PREPARE_THREADS>(row, peaks);
}

struct Combine {
  const uint16_t* y;     // [tokens * top_k][cols]
  const int* slots;
  const float* weights;  // or null for a plain sum
  uint16_t* out;
  LiveRows tokens;
  int cols;
};

constexpr int COMBINE_THREADS = 256, COMBINE_RESIDENT = 4;

// A thread sums eight columns of one token, in routing order. The routes were complete before the first GEMM began.
DEVICE void sum_chunk(const Combine& p, unsigned index, int tokens) {
  constexpr int DEPTH = 8;
  const unsigned chunks = p.cols / 8;
  const int top_k = p.tokens.top_k;
  const int64_t token = index / chunks;
  const int col = index % chunks * 8;
  float total[8] = {}, values[8];
  for (int first = 0; first < top_k; first += DEPTH) {
    const int64_t pair = token * top_k + first;
    bool here[DEPTH];
    float weights[DEPTH];
    uint4 rows[DEPTH];
    UNROLL for (int i = 0; i < DEPTH; i++) {
      const bool exists = token < tokens && first + i < top_k;
      here[i] = exists && p.slots[pair + i] >= 0;
      weights[i] = exists && p.weights ? p.weights[pair + i] : 1;
    }
    await_previous_kernel();
    UNROLL for (int i = 0; i < DEPTH; i++) rows[i] = here[i] ? at<uint4>(p.y + (pair + i) * p.cols + col) : uint4{};
    UNROLL for (int i = 0; i < DEPTH; i++) {
      widen_bf16(rows[i], values);
      UNROLL for (int k = 0; k < 8; k++) total[k] = fmaf(values[k], here[i] ? weights[i] : 0, total[k]);
    }
  }
  if (token < tokens) {
    at<uint4>(p.out + token * p.cols + col) = {pack_bf16(total[0], total[1]), pack_bf16(total[2], total[3]),
                                               pack_bf16(total[4], total[5]), pack_bf16(total[6], total[7])};
  }
}

// With a thread for every chunk.
KERNEL(COMBINE_THREADS, COMBINE_RESIDENT) combine(ARGUMENT Combine p) {
  allow_next_kernel();
  sum_chunk(p, blockIdx.x * COMBINE_THREADS + threadIdx.x, p.tokens.rows);
}

// With a grid that fits the card at once, where only the device knows how many rows there are.
KERNEL(COMBINE_THREADS, COMBINE_RESIDENT) combine_live(ARGUMENT Combine p) {
  allow_next_kernel();
  const int tokens = p.tokens.count();
  const unsigned chunks = unsigned(tokens) * (p.cols / 8), threads = gridDim.x * COMBINE_THREADS;
  for (unsigned index = blockIdx.x * COMBINE_THREADS + threadIdx.x; index < chunks; index += threads) {
    sum_chunk(p, index, tokens);
  }
  await_previous_kernel();  // the next kernel waits for this one alone
}
