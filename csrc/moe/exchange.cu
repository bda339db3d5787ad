// Dispatch and combine between ranks that can write to each other's memory, in four kernels:
//   send_tokens      quantises each token and writes it once to each rank that holds any of its experts
//   receive_tokens   copies the tokens that have arrived into the rows of their slots
//   send_results     writes each of those rows' results to its token's rank
//   receive_results  sums a token's results in routing order
// In a token-major round trip, a token has one row on each of those ranks, which weights and sums its own experts'
// results. That sum returns as the result of the token's first choice there.
// A signal carries the number of its round trip, so none is ever cleared. That number lives on the device, so the
// kernels can be replayed from a graph. Every rank signals to every other in each dispatch, so none gets two round
// trips ahead, and two sets of headers suffice. Rows need one set: a sender has had their results before it sends again.
#include <moe/signals.cuh>

#include "common.cuh"

constexpr int WIDE = 512, NARROW = 256;  // threads in the dispatch and the combine kernels
constexpr int MAX_TOP_K = 32;
constexpr int64_t LONG_WAIT = 5000000;  // nanoseconds after which a wait also reads the host's memory, which is slow
enum Format { PLAIN, FP8_TENSOR, FP8_ROW, FP8_GROUP, MXFP8, NVFP4 };
enum Phase { DISPATCH, COMBINE };

struct Shape {
  int ranks, slots, top_k, capacity, width, format;

  __host__ __device__ int code_bytes() const { return format == PLAIN ? 2 * width : format == NVFP4 ? width / 2 : width; }
  __host__ __device__ int scale_bytes() const {
    if (format == MXFP8 || format == NVFP4) return width / (format == MXFP8 ? 32 : 16);
    return format == FP8_ROW ? 4 : format == FP8_GROUP ? 4 * ceil_div(width, 128) : 0;
  }
};

// Byte offsets of the parts of a rank's heap, which its peers write and it reads.
struct Heap {
  int64_t headers;  // uint64 [2, ranks, capacity, top_k]: trip << 16 | 1 + the slot here, or 0 for one elsewhere
  int64_t flags;    // uint64 [capacity, top_k]: trip << 16 once the result is there
  int64_t weights;  // float [ranks, capacity, top_k], when token-major
  int64_t codes;    // [ranks, capacity, code_bytes]
  int64_t scales;   // [ranks, capacity, scale_bytes]
  int64_t results;  // bf16 [capacity, top_k, width]
  int64_t end;
};

static Heap lay_out(const Shape& s) {
  const int64_t rows = int64_t(s.ranks) * s.capacity, pairs = int64_t(s.capacity) * s.top_k;
  int64_t end = 0;
  const auto take = [&](int64_t bytes) { return (end += (bytes + 255) / 256 * 256) - (bytes + 255) / 256 * 256; };
  return {take(16 * rows * s.top_k), take(8 * pairs), take(4 * rows * s.top_k), take(rows * s.code_bytes()),
          take(rows * s.scale_bytes()), take(pairs * s.width * 2), end};
}

// One rank's own. No kernel writes a trip number that it also reads.
struct State {
  uint64_t trip, next_trip;
  int owed_count, failed;
};

struct Link {
  Shape shape;
  int rank, blocks;
  uint64_t timeout;       // in nanoseconds
  uint8_t* const* heaps;  // [ranks]
  uint8_t* mine;
  State* state;
  int4* owed;        // [ranks * capacity * top_k] of (row of the batch, rank, token * top_k + choice, unused)
  uint64_t* missed;  // in the host's memory: 2 * (1 + silent rank) + phase, or 1 once the host has aborted
};

struct Call {
  uint8_t *rows, *scales;  // what the kernel reads or fills
  const int* slots;
  const float* weights;
  const float* shared_scale;  // of the formats that have one for all tokens
  int* counts;                // expert-major: of each slot. Token-major: the batch's local slots, [batch_rows, top_k]
  float* batch_weights;       // token-major: [batch_rows, top_k]
  void* stream;
  int tokens, most_tokens;  // on this rank; on any rank
  int batch_rows;           // in each slot of the batch, or in all of a token-major one
  int token_major;
};

struct Job : Link, Call {
  Heap heap;

  DEVICE uint64_t* header(uint8_t* base, uint64_t trip, int sender, int token) const {
    return reinterpret_cast<uint64_t*>(base + heap.headers) + (((trip & 1) * shape.ranks + sender) * shape.capacity + token) * shape.top_k;
  }
  DEVICE uint64_t* flag(uint8_t* base, int pair) const { return reinterpret_cast<uint64_t*>(base + heap.flags) + pair; }
  DEVICE float* sent_weights(uint8_t* base, int64_t line) const { return reinterpret_cast<float*>(base + heap.weights) + line * shape.top_k; }
  DEVICE bool failed() const { return *static_cast<volatile int*>(&state->failed); }

  // The low bits of the signal, or 0 once any wait has missed its deadline or the host has aborted.
  DEVICE int await(const uint64_t* word, uint64_t trip, int peer, Phase phase) const {
    for (uint64_t start = 0;;) {
      if (const uint64_t seen = observe(word); seen >> 16 == trip) return seen & 0xffff;
      if (failed()) return 0;
      const uint64_t now = nanoseconds();
      if (!start) start = now;
      if (int64_t(now - start) > LONG_WAIT && observe(missed)) return atomicAdd(&state->failed, 1), 0;
      if (int64_t(now - start) > int64_t(timeout)) {
        if (!atomicAdd(&state->failed, 1)) publish(missed, 2 * (1 + peer) + phase);
        return 0;
      }
    }
  }
};

DEVICE void load16(const uint8_t* row, int piece, bool inside, uint4 (&raw)[2]) {
  UNROLL for (int i = 0; i < 2; i++) raw[i] = inside ? at<uint4>(row + 32 * piece + 16 * i) : uint4{};
}
DEVICE float finite_peak(const uint4 (&raw)[2], float (&values)[2][8]) {
  float peak = 0;
  UNROLL for (int i = 0; i < 2; i++) {
    widen_bf16(raw[i], values[i]);
    UNROLL for (float value : values[i]) peak = fabsf(value) < INFINITY ? fmaxf(peak, fabsf(value)) : peak;
  }
  return peak;
}
template <int LANES> DEVICE float peak_of_lanes(float peak) {
  UNROLL for (int bit = 1; bit < LANES; bit *= 2) peak = fmaxf(peak, __shfl_xor_sync(WARP, peak, bit));
  return peak;
}
DEVICE float positive_e4m3(uint32_t code) { return code < 8 ? code * 0x1p-9f : __uint_as_float((code << 20) + (120 << 23)); }
DEVICE uint32_t four_e4m3(const float* v, float by) { return pack_e4m3(v[0] * by, v[1] * by) | pack_e4m3(v[2] * by, v[3] * by) << 16; }
DEVICE uint32_t eight_e2m1(const float (&values)[8], float by) {
  uint32_t word = 0;
  UNROLL for (int i = 0; i < 8; i++) {
    const float v = values[i] * by, size = fabsf(v);
    const int code = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) + (size > 2.5f) + (size >= 3.5f) + (size > 5.f);
    word |= uint32_t(code + 8 * (v < 0)) << 4 * i;
  }
  return word;
}

// Of a warp whose lanes hold a token's choices: whether this one is the first on its rank.
DEVICE bool first_on_its_rank(int slot, const Shape& s) {
  const int owner = slot < 0 ? -1 : slot / s.slots;
  bool first = owner >= 0;
  for (int k = 0; k < s.top_k; k++) first &= __shfl_sync(WARP, owner, k) != owner || k >= int(threadIdx.x);
  return first;
}

// A block takes a token, and a thread 16 of its values. The bits are those of moray.quant.quantise.
template <int FORMAT> KERNEL(WIDE, 2) send_tokens(ARGUMENT Job job) {
  struct Shared { uint8_t* targets[MAX_TOP_K]; int slots[MAX_TOP_K], count; float peaks[WIDE / 32]; };
  Shared& shared = at<Shared>(shared_memory());
  const Shape& s = job.shape;
  const int thread = threadIdx.x, pieces = s.width / 16;
  await_previous_kernel();
  allow_next_kernel();
  const uint64_t trip = job.state->trip + 1;
  if (blockIdx.x == 0 && thread == 0) job.state->next_trip = trip, job.state->owed_count = 0;
  const int cleared = job.token_major ? job.batch_rows * s.top_k : s.slots;
  for (int i = blockIdx.x * WIDE + thread; i < cleared; i += gridDim.x * WIDE) job.counts[i] = job.token_major ? -1 : 0;
  const float fixed = FORMAT == FP8_TENSOR || FORMAT == NVFP4 ? *job.shared_scale : 1;
  for (int token = blockIdx.x; token < job.most_tokens; token += gridDim.x) {
    const bool real = token < job.tokens;
    const uint8_t* row = job.rows + int64_t(token) * s.width * 2;
    const int64_t line = int64_t(job.rank) * s.capacity + token;
    uint4 raw[2];
    float values[2][8];
    load16(row, thread, real && thread < pieces, raw);
    if (thread < 32) {
      const int slot = real && thread < s.top_k ? job.slots[token * s.top_k + thread] : -1;
      const bool first = first_on_its_rank(slot, s);
      const unsigned firsts = __ballot_sync(WARP, first);
      if (first) shared.targets[count_bits(firsts & ((1u << thread) - 1))] = job.heaps[slot / s.slots];
      if (job.token_major && slot >= 0) job.sent_weights(job.heaps[slot / s.slots], line)[thread] = job.weights[token * s.top_k + thread];
      shared.slots[thread] = slot;
      if (thread == 0) shared.count = count_bits(firsts);
    }
    if (FORMAT == FP8_ROW) {
      float peak = finite_peak(raw, values);
      for (int piece = thread + WIDE; piece < pieces; piece += WIDE) {
        uint4 more[2];
        load16(row, piece, real, more);
        peak = fmaxf(peak, finite_peak(more, values));
      }
      peak = peak_of_lanes<32>(peak);
      if (thread % 32 == 0) shared.peaks[thread / 32] = peak;
    }
    __syncthreads();
    const int targets = shared.count;
    for (int piece = thread; targets && piece - thread % 32 < pieces; piece += WIDE) {
      if (piece != thread) load16(row, piece, piece < pieces, raw);
      float peak = finite_peak(raw, values), scale = fixed;
      uint32_t scale_code = 0;
      if (FORMAT == FP8_ROW) scale = fp8_scale(peak_of_lanes<WIDE / 32>(shared.peaks[thread % (WIDE / 32)]));
      if (FORMAT == FP8_GROUP) scale = fp8_scale(peak_of_lanes<8>(peak));
      if (FORMAT == MXFP8) {
        scale_code = min(max(int((float_bits(peak_of_lanes<2>(peak)) + 0x1fffff) >> 23) - 8, 1), 246);
        scale = __uint_as_float(scale_code << 23);
      }
      if (FORMAT == NVFP4) {
        scale_code = pack_e4m3(peak * float(1.0 / 6) * __frcp_rn(fixed), 0) & 255;
        scale = positive_e4m3(scale_code) * fixed;
      }
      const float by = scale > 0 ? __frcp_rn(scale) : 0;
      uint4 codes = raw[0];
      if (FORMAT == NVFP4) codes = {eight_e2m1(values[0], by), eight_e2m1(values[1], by)};
      else if (FORMAT != PLAIN) codes = {four_e4m3(values[0], by), four_e4m3(values[0] + 4, by), four_e4m3(values[1], by), four_e4m3(values[1] + 4, by)};
      for (int i = 0; i < targets && piece < pieces; i++) {
        uint8_t* to = shared.targets[i] + job.heap.codes + line * s.code_bytes();
        uint8_t* scales = shared.targets[i] + job.heap.scales + line * s.scale_bytes();
        if (FORMAT == PLAIN) at<uint4>(to + 32 * piece) = raw[0], at<uint4>(to + 32 * piece + 16) = raw[1];
        else if (FORMAT == NVFP4) at<uint2>(to + 8 * piece) = {codes.x, codes.y}, scales[piece] = scale_code;
        else at<uint4>(to + 16 * piece) = codes;
        if (FORMAT == FP8_ROW && piece == 0) at<float>(scales) = scale;
        if (FORMAT == FP8_GROUP && piece % 8 == 0) at<float>(scales + piece / 2) = scale;
        if (FORMAT == MXFP8 && piece % 2 == 0) scales[piece / 2] = scale_code;
      }
    }
    __syncthreads();
    for (int i = thread; i < s.ranks * s.top_k; i += WIDE) {
      const int peer = i / s.top_k, local = shared.slots[i % s.top_k] - peer * s.slots;
      publish(job.header(job.heaps[peer], trip, job.rank, token) + i % s.top_k, trip << 16 | (local >= 0 && local < s.slots ? 1 + local : 0));
    }
    __syncthreads();
  }
}

// A block takes one sender's token. The rows of a slot, or of a token-major batch, are in the order of their arrival.
KERNEL(WIDE, 2) receive_tokens(ARGUMENT Job job) {
  struct Shared { int rows[MAX_TOP_K], count; };
  Shared& shared = at<Shared>(shared_memory());
  const Shape& s = job.shape;
  const int thread = threadIdx.x, code_bytes = s.code_bytes(), scale_bytes = s.scale_bytes();
  await_previous_kernel();
  allow_next_kernel();
  const uint64_t trip = job.state->next_trip;
  if (blockIdx.x == 0 && thread == 0) job.state->trip = trip;
  for (int item = blockIdx.x; item < s.ranks * job.most_tokens; item += gridDim.x) {
    const int sender = item % s.ranks, token = item / s.ranks;
    const int64_t line = int64_t(sender) * s.capacity + token;
    if (thread < 32) {
      const int slot = thread < s.top_k ? job.await(job.header(job.mine, trip, sender, token) + thread, trip, sender, DISPATCH) - 1 : -1;
      const unsigned here = __ballot_sync(WARP, slot >= 0);
      if (job.token_major && here) {
        const int first = count_bits((here & -here) - 1);
        const int row = __shfl_sync(WARP, thread == first ? atomicAdd(&job.state->owed_count, 1) : 0, first);
        if (thread == first) shared.rows[0] = row, job.owed[row] = {row, sender, token * s.top_k + first, 0};
        if (thread < s.top_k) {
          job.counts[row * s.top_k + thread] = slot;
          job.batch_weights[row * s.top_k + thread] = slot < 0 ? 0 : job.sent_weights(job.mine, line)[thread];
        }
      } else if (slot >= 0) {
        const int place = atomicAdd(job.counts + slot, 1), debt = atomicAdd(&job.state->owed_count, 1);
        const int row = slot * job.batch_rows + place;
        shared.rows[count_bits(here & ((1u << thread) - 1))] = row;
        job.owed[debt] = {row, sender, token * s.top_k + thread, 0};
      }
      if (thread == 0) shared.count = job.token_major ? here != 0 : count_bits(here);
    }
    __syncthreads();
    if (const int copies = shared.count) {
      for (int i = thread; 16 * i < code_bytes; i += WIDE) {
        const uint4 codes = at<uint4>(job.mine + job.heap.codes + line * code_bytes + 16 * i);
        for (int k = 0; k < copies; k++) at<uint4>(job.rows + int64_t(shared.rows[k]) * code_bytes + 16 * i) = codes;
      }
      for (int i = WIDE - 1 - thread; i < scale_bytes; i += WIDE) {
        const uint8_t scale = job.mine[job.heap.scales + line * scale_bytes + i];
        for (int k = 0; k < copies; k++) job.scales[int64_t(shared.rows[k]) * scale_bytes + i] = scale;
      }
    }
    __syncthreads();
  }
}

// A block takes a row.
KERNEL(NARROW, 8) send_results(ARGUMENT Job job) {
  const int words = job.shape.width / 8;
  await_previous_kernel();
  allow_next_kernel();
  const uint64_t trip = job.state->trip;
  int4 debt = job.owed[blockIdx.x];  // ahead of the count, which says whether it means anything
  for (int item = blockIdx.x, count = job.state->owed_count; item < count; item += gridDim.x) {
    if (item != blockIdx.x) debt = job.owed[item];
    uint8_t* peer = job.heaps[debt.y];
    const uint4* from = reinterpret_cast<const uint4*>(job.rows) + int64_t(debt.x) * words;
    uint4* to = reinterpret_cast<uint4*>(peer + job.heap.results) + int64_t(debt.z) * words;
    for (int first = threadIdx.x; first < words; first += 4 * NARROW) {
      uint4 held[4];
      UNROLL for (int i = 0; i < 4; i++) if (first + i * NARROW < words) held[i] = from[first + i * NARROW];
      UNROLL for (int i = 0; i < 4; i++) if (first + i * NARROW < words) to[first + i * NARROW] = held[i];
    }
    __syncthreads();
    if (threadIdx.x == 0) publish(job.flag(peer, debt.z), trip << 16);
  }
}

// A block takes a part of a token, and a thread 8 of its values. After a missed deadline every result is NaN.
KERNEL(NARROW, 4) receive_results(ARGUMENT Job job) {
  struct Shared { float weights[MAX_TOP_K]; unsigned chosen; };
  Shared& shared = at<Shared>(shared_memory());
  const Shape& s = job.shape;
  const int thread = threadIdx.x, words = s.width / 8, parts = ceil_div(words, NARROW);
  await_previous_kernel();
  allow_next_kernel();
  const uint64_t trip = job.state->trip;
  for (int item = blockIdx.x; item < job.tokens * parts; item += gridDim.x) {
    const int token = item / parts, word = item % parts * NARROW + thread;
    if (thread < 32) {
      const int pair = token * s.top_k + thread, slot = thread < s.top_k ? job.slots[pair] : -1;
      const bool returns = job.token_major ? first_on_its_rank(slot, s) : slot >= 0;
      if (thread < s.top_k) shared.weights[thread] = job.token_major ? 1 : job.weights[pair];
      if (returns) job.await(job.flag(job.mine, pair), trip, slot / s.slots, COMBINE);
      const unsigned chosen = __ballot_sync(WARP, returns);
      if (thread == 0) shared.chosen = chosen;
    }
    __syncthreads();
    if (word < words) {
      const uint4* from = reinterpret_cast<const uint4*>(job.mine + job.heap.results) + int64_t(token) * s.top_k * words + word;
      const bool failed = job.failed();
      float sum[8] = {}, values[8];
      for (int first = 0; first < s.top_k; first += 8) {
        const unsigned chosen = shared.chosen >> first;
        uint4 held[8];
        UNROLL for (int k = 0; k < 8; k++) if (chosen >> k & 1) held[k] = from[(first + k) * words];
        UNROLL for (int k = 0; k < 8; k++) if (chosen >> k & 1) {
          widen_bf16(held[k], values);
          UNROLL for (int i = 0; i < 8; i++) sum[i] = fmaf(values[i], shared.weights[first + k], sum[i]);
        }
      }
      const uint4 out{pack_bf16(sum[0], sum[1]), pack_bf16(sum[2], sum[3]), pack_bf16(sum[4], sum[5]), pack_bf16(sum[6], sum[7])};
      reinterpret_cast<uint4*>(job.rows)[int64_t(token) * words + word] = failed ? uint4{~0u, ~0u, ~0u, ~0u} : out;
    }
    __syncthreads();
  }
}

constexpr int SHARED_BYTES = 512;
static void (*const SENDERS[])(Job) = {send_tokens<PLAIN>,     send_tokens<FP8_TENSOR>, send_tokens<FP8_ROW>,
                                       send_tokens<FP8_GROUP>, send_tokens<MXFP8>,      send_tokens<NVFP4>};

// `link.blocks` counts blocks of WIDE threads.
static const char* run(void (*kernel)(Job), int items, int threads, const Link& link, const Call& call) {
  const int most = link.blocks * (kernel == send_results ? 4 : WIDE / threads);
  return launch(kernel, {items < most ? items : most, threads, SHARED_BYTES}, call.stream, Job{link, call, lay_out(link.shape)});
}

extern "C" int64_t moray_heap_bytes(const Shape* shape) { return lay_out(*shape).end; }

// These return null, or CUDA's account of a failure. Loading a kernel at its first launch could wait for one that spins.
extern "C" const char* moray_ready() {
  for (auto kernel : SENDERS) TRY(ready(kernel, SHARED_BYTES));
  for (auto kernel : {receive_tokens, send_results, receive_results}) TRY(ready(kernel, SHARED_BYTES));
  return nullptr;
}
extern "C" const char* moray_send_tokens(const Link* link, const Call* call) {
  return run(SENDERS[link->shape.format], call->most_tokens, WIDE, *link, *call);
}
extern "C" const char* moray_receive_tokens(const Link* link, const Call* call) {
  return run(receive_tokens, link->shape.ranks * call->most_tokens, WIDE, *link, *call);
}
extern "C" const char* moray_send_results(const Link* link, const Call* call) {
  return run(send_results, link->shape.ranks * call->most_tokens * link->shape.top_k, NARROW, *link, *call);
}
extern "C" const char* moray_receive_results(const Link* link, const Call* call) {
  return run(receive_results, call->tokens * ceil_div(link->shape.width / 8, NARROW), NARROW, *link, *call);
}
