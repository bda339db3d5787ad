// What the attention kernels share: their argument, the order of the cache, and the way of a head into registers.
//
// A layer's cache is [page, KV head, keys or values, 8 tokens, 64 columns, token, column], with the 16-byte chunks of
// each line swizzled by the token. A plain copy thus gives shared memory what wgmma and ldmatrix want. In each 32
// columns the 4 x 4 words are transposed, so that a thread's share of a fragment is 16 bytes of a query or a result.
// With FP8_CACHE a page is one such half, and each 16 bits hold a key's E4M3 code above a value's.
#pragma once
#include "attention/softmax.cuh"

constexpr int PAGE = 16, HALF_BYTES = PAGE * DIM * 2, PAGE_BYTES = (FP8_CACHE ? 1 : 2) * HALF_BYTES;
constexpr int CHUNKS = DIM / 8, RUNS = DIM / 32;
constexpr float LOG2_E = 1.4426950408889634f;

// Rows of work, as attention/work.py lists them.
struct alignas(16) Piece { int row, position, base, pages_before, pages_after, index, count, slot; };
struct alignas(16) Tile { int row, position, base, first_pair, end_pair, unused[3]; };

// kernels/attention/hopper.py has the twin.
struct Call {
  const uint16_t* qkv;  // [rows, heads + 2 * kv_heads, DIM]
  uint16_t* out;        // [rows, heads, DIM]
  uint8_t* cache;
  const int* slot_mapping;
  const float *rotations, *query_scales, *sinks;  // these and the norms may be null
  const uint16_t* norms;
  const int* pages;
  const Piece* pieces;
  const Tile* tiles;
  float* partials;
  int* arrivals;
  int rows, heads, kv_heads, window, blocks, piece_count, tile_count, cluster, processors;
  int settled;  // no row reads from the cache what another row of its step writes
  int gathers;  // it takes that from `qkv` instead
  int aligned;  // spans of keys lie at fixed positions
  float scale, eps;  // the scale yields powers of two, and includes k_scale
  float k_inverse, v_inverse, v_scale;  // an FP8 cache holds a key times k_inverse, and a value times v_inverse

  DEVICE int first_seen(int position) const {
    return blocks ? position - position % window : max(position - window + 1, 0);
  }
  DEVICE const uint16_t* head(int row, int index) const {
    return qkv + (int64_t(row) * (heads + 2 * kv_heads) + index) * DIM;
  }
  DEVICE uint8_t* page(int index, int kv_head) const {
    return cache + (int64_t(index) * kv_heads + kv_head) * PAGE_BYTES;
  }
};

DEVICE int chunk_offset(int token, int chunk) {
  return token / 8 * 16 * DIM + chunk / 8 * 1024 + token % 8 * 128 + (chunk % 8 ^ token % 8) * 16;
}

// Two keys or two values of an FP8 page, as bfloat16. The code of NaN becomes 480.
template <bool VALUES> DEVICE uint32_t widen(uint32_t codes) {
  if (VALUES) codes <<= 8;
  return scale_pair<0>(and_or(codes >> 4, 0x07f007f0, codes & 0x80008000), 0x7b80);  // times 2^120
}

// One head of one row across four threads. Word i is this thread's part of the cache's chunk i.
struct Head {
  uint32_t words[CHUNKS] = {};

  DEVICE void load(const uint16_t* from) {
    UNROLL for (int j = 0; j < RUNS; j++) {
      const uint4 run = at<uint4>(from + 32 * j + threadIdx.x % 4 * 8);
      words[4 * j] = run.x, words[4 * j + 1] = run.y, words[4 * j + 2] = run.z, words[4 * j + 3] = run.w;
    }
  }
  DEVICE void store(uint8_t* half, int token) const {
    half += threadIdx.x % 4 * 4;
    UNROLL for (int i = 0; i < CHUNKS; i++) at<uint32_t>(half + chunk_offset(token, i)) = words[i];
  }
  DEVICE float operator[](int i) const {
    return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
  }
  // From a key to the words of an FP8 page. Codes saturate.
  DEVICE void narrow(const Call& c, const Head& value) {
    const auto codes = [&](int i) { return pack_e4m3(value[i] * c.v_inverse, (*this)[i] * c.k_inverse); };
    UNROLL for (int i = 0; i < CHUNKS; i++) words[i] = codes(2 * i) | codes(2 * i + 1) << 16;
  }
};

// A row's RoPE cosines and sines, for the columns of this thread.
struct Rotation {
  float4 parts[2][RUNS] = {};

  DEVICE void load(const Call& c, int row) {
    if (!c.rotations) return;
    const float* from = c.rotations + int64_t(row) * DIM + threadIdx.x % 4 * 8;
    UNROLL for (int i = 0; i < 2 * RUNS; i++) parts[i / RUNS][i % RUNS] = at<float4>(from + i / 2 * 32 + i % 2 * 4);
  }
  DEVICE float get(int sine, int i) const {
    const float4& four = parts[sine][i / 4];
    return i % 4 == 0 ? four.x : i % 4 == 1 ? four.y : i % 4 == 2 ? four.z : four.w;
  }
};

// QK norm, RoPE and a scale, for a whole warp. The roundings are spelt out, so that every copy of this
// code gives the same bits.
DEVICE void treat(const Call& c, Head& head, const Head& norm, const Rotation& rotation, float scale) {
  constexpr int COUNT = 2 * CHUNKS;
  float x[COUNT];
  UNROLL for (int i = 0; i < COUNT; i++) x[i] = head[i];
  if (c.norms) {
    float squares[4] = {};
    UNROLL for (int i = 0; i < COUNT; i++) squares[i % 4] = fmaf(x[i], x[i], squares[i % 4]);
    const float factor = rsqrtf(fmaf(quad_sum(squares[0] + squares[1] + (squares[2] + squares[3])), 1.f / DIM, c.eps));
    UNROLL for (int i = 0; i < COUNT; i++) x[i] = __fmul_rn(x[i] * factor, norm[i]);
  }
  if (c.rotations) {
    UNROLL for (int i = 0; i < COUNT / 2; i++) {
      const float low = x[i], high = x[i + COUNT / 2], cos = rotation.get(0, i), sin = rotation.get(1, i);
      x[i] = fmaf(low, cos, -(high * sin)), x[i + COUNT / 2] = fmaf(high, cos, low * sin);
    }
  }
  if (c.query_scales) UNROLL for (int i = 0; i < COUNT; i++) x[i] *= scale;
  UNROLL for (int i = 0; i < CHUNKS; i++) head.words[i] = pack_bf16(x[2 * i], x[2 * i + 1]);
}

// A weight of 0 does not hide a NaN that the page's last owner left. `THREADS` neighbours clear from `token` on.
template <int THREADS> DEVICE void clear_values(uint8_t* page, int token) {
  for (int i = token * CHUNKS + threadIdx.x % THREADS; i < PAGE * CHUNKS; i += THREADS) {
    at<uint4>(page + HALF_BYTES + chunk_offset(i / CHUNKS, i % CHUNKS)) = {};
  }
}

constexpr int STORE_THREADS = 128;

// Puts a step's keys and values in the cache: four threads for each row and KV head.
KERNEL(STORE_THREADS, DIM > 128 ? 2 : 4) store_kernel(ARGUMENT Call c) {
  allow_next_kernel();
  const int kv_head = blockIdx.x % c.kv_heads, wanted = (blockIdx.x / c.kv_heads * STORE_THREADS + threadIdx.x) / 4;
  const int row = min(wanted, c.rows - 1);
  Head key, value, norm;
  Rotation rotation;
  if (c.norms) norm.load(c.norms + DIM);
  const int slot = c.slot_mapping[row], next = row + 1 < c.rows ? c.slot_mapping[row + 1] : -1;
  await_previous_kernel();
  key.load(c.head(row, c.heads + kv_head)), value.load(c.head(row, c.heads + c.kv_heads + kv_head));
  rotation.load(c, row);
  treat(c, key, norm, rotation, 1);
  if (wanted > row) return;
  uint8_t* page = c.page(slot / PAGE, kv_head);
  if (FP8_CACHE) return key.narrow(c, value), key.store(page, slot % PAGE);
  key.store(page, slot % PAGE), value.store(page + HALF_BYTES, slot % PAGE);
  if (next != slot + 1) clear_values<4>(page, slot % PAGE + 1);
}
