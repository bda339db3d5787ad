// Reads a block's input from the streams, normalises and quantises it. A block has a row, and a thread eight columns.
// One more warp works out the writing gates and the mix.
#pragma once
#include "peaks.cuh"
#include "streams/call.cuh"

namespace streams {
constexpr int MOST_READERS = 1024;

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// Sinkhorn's rounds scale whole lines and columns, so they need only keep a factor for each.
struct Scaling {
  float factors[COUNT] = {1, 1, 1, 1}, divisors[COUNT] = {1, 1, 1, 1};  // each other's reciprocals
};

// factor / (factor * sum + floor) is 1 / (sum + floor * divisor), in which less has to wait for the sum.
template <bool COLUMNS>
DEVICE void rescale(const float (&mix)[COUNT][COUNT], const Scaling& across, Scaling& own, float floor) {
  UNROLL for (int i = 0; i < COUNT; i++) {
    float sum = floor * own.divisors[i];
    UNROLL for (int k = 0; k < COUNT; k++) sum = fmaf(COLUMNS ? mix[k][i] : mix[i][k], across.factors[k], sum);
    own.divisors[i] = sum, own.factors[i] = fast_reciprocal(sum);
  }
}

// A lane has a logit. Then each makes all the rounds, which is quicker than exchanging sums.
DEVICE void find_mix(const Call& c, const float* sums, int shares) {
  constexpr int DEPTH = 32;
  const int lane = threadIdx.x % 32, word = min(lane, LOGITS - 1);
  const float scale = c.affine[word], bias = c.affine[LOGITS + word];
  await_previous_kernel();
  float sum = 0;
  _Pragma("unroll 1") for (int first = 0; first < shares; first += DEPTH) {
    float parts[DEPTH];
    UNROLL for (int i = 0; i < DEPTH; i++) parts[i] = first + i < shares ? sums[(first + i) * WORDS + lane] : 0;
    UNROLL for (int i = 0; i < DEPTH; i++) sum += parts[i];
  }
  const float size = rsqrtf(__fdividef(__shfl_sync(WARP, sum, LOGITS), COUNT * c.hidden) + c.eps);
  const float logit = fmaf(sum * size, scale, bias), power = __expf(logit - widest<COUNT>(logit));
  const float share = __fdividef(power, total_of<COUNT>(power)) + c.floor;
  float* writing = c.writing + blockIdx.x * WRITING;
  if (lane / COUNT == 1) writing[lane - COUNT] = 2 * sigmoid(logit);
  float mix[COUNT][COUNT];
  Scaling lines, columns;
  UNROLL for (int i = 0; i < COUNT * COUNT; i++) mix[i / COUNT][i % COUNT] = __shfl_sync(WARP, share, 2 * COUNT + i);
  rescale<true>(mix, lines, columns, c.floor);
  _Pragma("unroll 1") for (int round = 1; round < c.rounds; round++) {
    rescale<false>(mix, columns, lines, c.floor);
    rescale<true>(mix, lines, columns, c.floor);
  }
  if (lane) return;
  UNROLL for (int i = 0; i < COUNT; i++) {
    UNROLL for (int j = 0; j < COUNT; j++) mix[i][j] *= lines.factors[i] * columns.factors[j];
    at<float4>(writing + (1 + i) * COUNT) = {mix[i][0], mix[i][1], mix[i][2], mix[i][3]};
  }
}

// Every warp finds them for itself.
DEVICE void find_gates(const Call& c, const float* sums, int shares, float4 scale, float4 bias, float (&gates)[COUNT]) {
  float4 logits = {};
  float squares = 0;
  _Pragma("unroll 1") for (int share = threadIdx.x % 32; share < shares; share += 32) {
    const float4 part = at<float4>(sums + share * WORDS);
    logits = {logits.x + part.x, logits.y + part.y, logits.z + part.z, logits.w + part.w};
    squares += sums[share * WORDS + LOGITS];
  }
  const float size = rsqrtf(__fdividef(total_of<32>(squares), COUNT * c.hidden) + c.eps);
  gates[0] = fmaf(total_of<32>(logits.x) * size, scale.x, bias.x);
  gates[1] = fmaf(total_of<32>(logits.y) * size, scale.y, bias.y);
  gates[2] = fmaf(total_of<32>(logits.z) * size, scale.z, bias.z);
  gates[3] = fmaf(total_of<32>(logits.w) * size, scale.w, bias.w);
  UNROLL for (float& gate : gates) gate = sigmoid(gate) + c.floor;
}

KERNEL(MOST_READERS, 1) read(ARGUMENT Call c) {
  allow_next_kernel();
  const int row = blockIdx.x, shares = c.hidden / SHARE, readers = round_up(c.hidden / 8, 32), lane = threadIdx.x % 32;
  const float* sums = c.sums + int64_t(row) * shares * WORDS;
  if (int(threadIdx.x) >= readers) return find_mix(c, sums, shares);

  const int col = threadIdx.x * 8;
  const bool inside = col < c.hidden;
  const uint4 gain = inside ? at<uint4>(c.gain + col) : uint4{};
  const float4 scale = at<float4>(c.affine), bias = at<float4>(c.affine + LOGITS);
  await_previous_kernel();
  uint4 values[COUNT];
  UNROLL for (int i = 0; i < COUNT; i++) {
    values[i] = inside ? at<uint4>(c.values + (int64_t(row) * COUNT + i) * c.hidden + col) : uint4{};
  }
  float gates[COUNT], x[8] = {}, wide[8], squares = 0;
  find_gates(c, sums, shares, scale, bias, gates);
  UNROLL for (int i = 0; i < COUNT; i++) {
    widen_bf16(values[i], wide);
    UNROLL for (int k = 0; k < 8; k++) x[k] = fmaf(gates[i], wide[k], x[k]);
  }
  widen_bf16(narrow(x), x);
  UNROLL for (float value : x) squares = fmaf(value, value, squares);
  float* by_warp = &at<float>(shared_memory());
  squares = total_of<32>(squares);
  if (!lane) by_warp[threadIdx.x / 32] = squares;
  sync_threads(1, readers);
  const float size = rsqrtf(__fdividef(total_of<32>(lane < readers / 32 ? by_warp[lane] : 0), c.hidden) + c.eps);
  widen_bf16(gain, wide);
  UNROLL for (int k = 0; k < 8; k++) x[k] = x[k] * size * wide[k];
  const uint4 normed = narrow(x);
  if (c.plain && inside) at<uint4>(c.plain + int64_t(row) * c.hidden + col) = normed;
  if (!c.codes) return;

  widen_bf16(normed, x);
  const float group_scale = fp8_scale(widest<16>(finite_peak(x, 0)));
  if (!inside) return;
  at<uint2>(c.codes + int64_t(row) * c.hidden + col) = to_codes(x, __frcp_rn(group_scale));
  if (col % 128 == 0) c.scales[col / 128 * c.scale_stride + row] = group_scale;
}
}  // namespace streams
