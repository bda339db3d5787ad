// Each head's FP8 projections around absorbed attention: of its queries to the latent space, and of its results back.
// A block widens its weights into registers before it waits for the kernel before, and then takes rows in passes.
#include <mla/ptx.cuh>

#include "common.cuh"

constexpr int ROPE = 64, LATENT = 512, GROUP = 128, GROUPS = LATENT / GROUP;

// kernels/mla/heads.py has the twin.
struct Heads {
  const uint16_t* in;
  void* out;
  float* out_scales;     // [groups of values, stride] if the result is FP8, else null
  const uint8_t* codes;  // [heads, key rows and then value rows, LATENT]
  const float* scales;   // [heads, the same rows, GROUPS]
  const float* rotations;
  const int *picked, *picked_count;  // both may be null
  int size, heads, key_dim, value_groups, stride;
  int slices;  // blocks that have the same weights, and take turns at the passes

  DEVICE int count() const { return picked ? *picked_count : size; }
  DEVICE int first_line(int head) const { return head * (key_dim + value_groups * GROUP); }
  DEVICE int64_t row(int index) const { return picked ? picked[index] : index; }
};

// Bytes I and J of two words, from E4M3 to a pair of bfloat16.
template <int I, int J> DEVICE uint32_t widen(uint32_t low, uint32_t high) {
  const uint32_t extended = permute_bytes(low, high, 0x8080 | I * 0x11 | J * 0x1100);
  return scale_pair<0>(extended * 16 & 0x87f087f0, 0x7b80);  // times 2^120
}

// ptxas would widen after the wait unless the wait depended on it. A widened code's lowest bit is never set.
template <int N> DEVICE void await_with(const uint32_t (&weights)[N][4]) {
  uint32_t bits = 0;
  UNROLL for (int i = 0; i < 4 * N; i++) bits |= weights[i / 4][i % 4];
  if (bits % 2 == 0) await_previous_kernel();
}

DEVICE uint4 narrow_bf16(const float (&x)[8]) {
  return {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7])};
}

// A block makes one group of a head's columns, and a quarter of its rotated ones. The scales go on the queries.
namespace absorb {
constexpr int THREADS = 128, ROWS = 64;
__host__ __device__ constexpr int pitch(int key_dim) { return 2 * key_dim + 16; }

DEVICE uint4 rotate(uint4 chunk, float4 cosines, float4 sines) {
  const float cos[] = {cosines.x, cosines.y, cosines.z, cosines.w}, sin[] = {sines.x, sines.y, sines.z, sines.w};
  float x[8];
  widen_bf16(chunk, x);
  UNROLL for (int i = 0; i < 4; i++) {
    const float even = x[2 * i], odd = x[2 * i + 1];
    x[2 * i] = fmaf(even, cos[i], -(odd * sin[i])), x[2 * i + 1] = fmaf(odd, cos[i], even * sin[i]);
  }
  return narrow_bf16(x);
}

template <int DIM> KERNEL(THREADS, DIM > 128 ? 2 : 4) kernel(ARGUMENT Heads h) {
  // So many threads share a row of queries, and each has so many chunks of it.
  constexpr int SHARERS = DIM % 128 ? 8 : 16, CHUNKS = DIM / 8 / SHARERS, AT_ONCE = THREADS / SHARERS;
  constexpr int PITCH = pitch(DIM);
  constexpr bool LOADS_AHEAD = DIM > 128;  // two blocks on an SM have the registers for it, and four hide the wait
  const auto chunk_column = [](int chunk) { return (chunk * SHARERS + threadIdx.x % SHARERS) * 8; };
  allow_next_kernel();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, count = h.count();
  const int group = blockIdx.x % GROUPS, head = blockIdx.x / GROUPS % h.heads, slice = blockIdx.x / GROUPS / h.heads;
  const int line = h.first_line(head);
  float scales[CHUNKS * 8];
  UNROLL for (int i = 0; i < CHUNKS * 8; i++) {
    scales[i] = h.scales[(line + chunk_column(i / 8) + i % 8) * GROUPS + group];
  }
  if (h.picked && threadIdx.x * 32 < h.size) prefetch_line(h.picked + threadIdx.x * 32);

  // Byte j of a word belongs to the warp's product j, so a thread ends up with 8 neighbouring columns.
  const uint8_t* codes = h.codes + (line + lane % 4 * 2) * LATENT + group * GROUP + warp * 32 + lane / 4 * 4;
  uint32_t words[DIM / 8][2], weights[DIM / 8][4];
  UNROLL for (int i = 0; i < DIM / 4; i++) words[i / 2][i % 2] = at<uint32_t>(codes + (i / 2 * 8 + i % 2) * LATENT);
  UNROLL for (int i = 0; i < DIM / 8; i++) {
    const uint32_t low = words[i][0], high = words[i][1];
    weights[i][0] = widen<0, 4>(low, high), weights[i][1] = widen<1, 5>(low, high);
    weights[i][2] = widen<2, 6>(low, high), weights[i][3] = widen<3, 7>(low, high);
  }
  await_with(weights);

  // Rows past the count stand for the last, so that no load waits behind a branch.
  const auto row_of = [&](int index) { return h.row(min(index, count - 1)); };
  const auto source = [&](int64_t row) { return h.in + (row * h.heads + head) * (DIM + ROPE); };
  const int turned = threadIdx.x / 2, column = group * 16 + threadIdx.x % 2 * 8;
  uint4 chunks[ROWS / AT_ONCE * CHUNKS], unturned;
  float4 cosines, sines;
  const auto load = [&](int first) {
    int rows[ROWS / AT_ONCE];
    UNROLL for (int i = 0; i < ROWS / AT_ONCE; i++) rows[i] = row_of(first + i * AT_ONCE + threadIdx.x / SHARERS);
    const int64_t row = row_of(first + turned);
    UNROLL for (int i = 0; i < ROWS / AT_ONCE * CHUNKS; i++) {
      const bool wanted = first + i / CHUNKS * AT_ONCE < count;
      chunks[i] = wanted ? at<uint4>(source(rows[i / CHUNKS]) + chunk_column(i % CHUNKS)) : uint4{};
    }
    const float* angles = h.rotations + row * ROPE + column / 2;
    unturned = at<uint4>(source(row) + DIM + column);
    cosines = at<float4>(angles), sines = at<float4>(angles + ROPE / 2);
  };

  uint8_t* tile = shared_memory();
  const int step = h.slices * ROWS;
  if (LOADS_AHEAD && slice * ROWS < count) load(slice * ROWS);
  for (int first = slice * ROWS; first < count; first += step) {
    const int rows = min(count - first, ROWS);
    uint16_t* out = static_cast<uint16_t*>(h.out) + int64_t(first) * h.stride + head * (LATENT + ROPE);
    if (!LOADS_AHEAD) load(first);
    if (turned < rows) store_chunk(out + turned * h.stride + LATENT + column, rotate(unturned, cosines, sines));
    UNROLL for (int i = 0; i < ROWS / AT_ONCE * CHUNKS; i++) {
      const int top = i / CHUNKS * AT_ONCE;
      if (top >= rows) break;
      float x[8];
      widen_bf16(chunks[i], x);
      UNROLL for (int j = 0; j < 8; j++) x[j] *= scales[i % CHUNKS * 8 + j];
      at<uint4>(tile + (top + threadIdx.x / SHARERS) * PITCH + 2 * chunk_column(i % CHUNKS)) = narrow_bf16(x);
    }
    __syncthreads();
    if (LOADS_AHEAD && first + step < count) load(first + step);
    _Pragma("unroll 1") for (int top = 0; top < rows; top += 16) {
      float sums[4][4] = {};
      UNROLL for (int k = 0; k < DIM / 16; k++) {
        uint32_t a[4];
        load_matrices(a, tile + (top + lane % 16) * PITCH + k * 32 + lane / 16 * 16);
        UNROLL for (int j = 0; j < 4; j++) {
          warp_mma(sums[j], a[0], a[1], a[2], a[3], weights[2 * k][j], weights[2 * k + 1][j]);
        }
      }
      UNROLL for (int half = 0; half < 2; half++) {
        const int index = top + 8 * half + lane / 4;
        float x[8];
        UNROLL for (int i = 0; i < 8; i++) x[i] = sums[i % 4][2 * half + i / 4];
        uint16_t* to = out + index * h.stride + group * GROUP + warp * 32 + lane % 4 * 8;
        if (index < rows) store_chunk(to, narrow_bf16(x));
      }
    }
    __syncthreads();
  }
}
}  // namespace absorb

// A block makes one FP8 group of a head's values, and each warp 16 of them.
namespace project {
constexpr int THREADS = 256, ROWS = 32, STAGES = 2, PITCH = 2 * LATENT + 16;

struct Shared {
  uint8_t inputs[STAGES][ROWS][PITCH];
  uint16_t results[STAGES][ROWS][GROUP + 8];
  Barrier landed[STAGES];
};

// Eight threads have a row, 16 values each.
DEVICE void write(const Heads& h, const uint16_t* from, int64_t row, int part, bool wanted) {
  const uint4 chunks[] = {at<uint4>(from), at<uint4>(from + 8)};
  const int64_t to = (row * h.heads * h.value_groups + part) * GROUP + threadIdx.x % 8 * 16;
  if (!h.out_scales) {
    if (wanted) UNROLL for (int i = 0; i < 2; i++) at<uint4>(static_cast<uint16_t*>(h.out) + to + 8 * i) = chunks[i];
    return;
  }
  float x[2][8], peak = 0;
  widen_bf16(chunks[0], x[0]), widen_bf16(chunks[1], x[1]);
  UNROLL for (int i = 0; i < 16; i++) peak = fmaxf(peak, fabsf(x[i / 8][i % 8]));
  UNROLL for (int bit = 1; bit < 8; bit *= 2) peak = fmaxf(peak, __shfl_xor_sync(WARP, peak, bit));
  if (!wanted) return;
  const float scale = fp8_scale(peak), inverse = __frcp_rn(scale);
  const auto word = [&](const float* y) {
    return pack_e4m3(y[0] * inverse, y[1] * inverse) | pack_e4m3(y[2] * inverse, y[3] * inverse) << 16;
  };
  at<uint4>(static_cast<uint8_t*>(h.out) + to) = {word(x[0]), word(x[0] + 4), word(x[1]), word(x[1] + 4)};
  if (threadIdx.x % 8 == 0) h.out_scales[int64_t(part) * h.stride + row] = scale;
}

KERNEL(THREADS, 1) kernel(ARGUMENT Heads h) {
  allow_next_kernel();
  Shared& shared = at<Shared>(shared_memory());
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, count = h.count();
  const int parts = h.heads * h.value_groups, part = blockIdx.x % parts, head = part / h.value_groups;
  const int start = blockIdx.x / parts * ROWS, step = h.slices * ROWS;
  const int top_line = (head + 1) * h.key_dim + part * GROUP;

  // A thread has 16 neighbours of each 64 columns, of the weights and of the inputs alike.
  const int line = top_line + 16 * warp + lane / 4;
  uint4 runs[LATENT / 64][2];
  UNROLL for (int i = 0; i < LATENT / 32; i++) {
    runs[i / 2][i % 2] = at<uint4>(h.codes + (line + i % 2 * 8) * LATENT + i / 2 * 64 + lane % 4 * 16);
  }
  const float4 scales[] = {at<float4>(h.scales + line * GROUPS), at<float4>(h.scales + (line + 8) * GROUPS)};
  // With few rows attention leaves most SMs free, and the early blocks bring the late ones' weights to L2.
  if (h.size <= 4 && 2 * head < h.heads && !threadIdx.x) {
    prefetch_bulk(h.codes + (top_line + h.first_line(h.heads - 1 - 2 * head)) * LATENT, GROUP * LATENT);
  }
  if (warp < STAGES && !lane) shared.landed[warp].init(1), fence_for_async();
  uint32_t weights[LATENT / 16][4];
  UNROLL for (int i = 0; i < LATENT / 8; i++) {
    const int k = i / 2, half = i % 2;
    const uint4& run = runs[k / 4][half];
    const uint32_t word = k % 4 == 0 ? run.x : k % 4 == 1 ? run.y : k % 4 == 2 ? run.z : run.w;
    weights[k][half] = widen<0, 1>(word, 0), weights[k][2 + half] = widen<2, 3>(word, 0);
  }
  __syncthreads();
  await_with(weights);

  const auto fetch = [&](int stage, int first) {
    const int rows = min(count - first, ROWS), index = lane * (THREADS / 32) + warp;
    if (rows > 0 && !threadIdx.x) shared.landed[stage].arrive_and_expect(rows * 2 * LATENT);
    if (index >= rows) return;
    const uint16_t* from = h.in + (int64_t(first + index) * h.heads + head) * LATENT;
    copy_bulk(shared.inputs[stage][index], from, 2 * LATENT, &shared.landed[stage], cache_policy(true));
  };
  UNROLL for (int stage = 0; stage < STAGES; stage++) fetch(stage, start + stage * step);
  for (int first = start, turn = 0; first < count; first += step, turn++) {
    const int stage = turn % STAGES, rows = min(count - first, ROWS), index = threadIdx.x / 8;
    const int64_t row = index < rows ? h.row(first + index) : 0;
    shared.landed[stage].wait(turn / STAGES % 2);
    _Pragma("unroll 1") for (int top = 0; top < rows; top += 8) {
      float sums[GROUPS][4] = {};
      UNROLL for (int i = 0; i < LATENT / 32; i++) {
        const int group = i % GROUPS, k = group * 8 + i / GROUPS * 2;
        const uint4 b = at<uint4>(shared.inputs[stage][top + lane / 4] + k / 4 * 128 + lane % 4 * 32 + k % 4 * 8);
        const uint32_t *a = weights[k], *next = weights[k + 1];
        warp_mma(sums[group], a[0], a[1], a[2], a[3], b.x, b.y);
        warp_mma(sums[group], next[0], next[1], next[2], next[3], b.z, b.w);
      }
      UNROLL for (int i = 0; i < 4; i++) {
        const float4& s = scales[i / 2];
        const float value = fmaf(sums[3][i], s.w, fmaf(sums[2][i], s.z, fmaf(sums[1][i], s.y, sums[0][i] * s.x)));
        shared.results[stage][top + lane % 4 * 2 + i % 2][16 * warp + i / 2 * 8 + lane / 4] = pack_bf16(value, 0);
      }
    }
    __syncthreads();
    fetch(stage, first + STAGES * step);
    if (4 * warp < rows) write(h, shared.results[stage][index] + threadIdx.x % 8 * 16, row, part, index < rows);
  }
}
}  // namespace project

extern "C" const char* moray_ready() {
  TRY(ready(absorb::kernel<128>, absorb::ROWS * absorb::pitch(128)));
  TRY(ready(absorb::kernel<192>, absorb::ROWS * absorb::pitch(192)));
  return ready(project::kernel, sizeof(project::Shared));
}

extern "C" const char* moray_absorb(const Heads* h, void* stream) {
  const Grid grid = {h->slices * h->heads * GROUPS, absorb::THREADS, absorb::ROWS * absorb::pitch(h->key_dim)};
  return launch(h->key_dim == 128 ? absorb::kernel<128> : absorb::kernel<192>, grid, stream, *h);
}

extern "C" const char* moray_project(const Heads* h, void* stream) {
  const Grid grid = {h->slices * h->heads * h->value_groups, project::THREADS, sizeof(project::Shared)};
  return launch(project::kernel, grid, stream, *h);
}
