// The grouped GEMM's multipliers for FP8 weights. Every step's product is scaled and added in float32, which is
// cheapest with tokens as wgmma's 64 rows: a thread then has two tokens, and needs two of their scales a step.
#pragma once
#include "moe/jobs.cuh"

// For token `i` of its two, a thread holds rows 32 * group + 8 * quad + (0 to 7) of each band, in four groups.
struct ScaledSums {
  float bands[2][64];

  DEVICE void eight_rows(const Gemm& g, const Brief& brief, int band, int group, int i, float factor,
      float (&rows)[8]) const {
    UNROLL for (int r = 0; r < 8; r++) {
      rows[r] = bands[band][(r & 2) * 16 + group * 8 + r % 2 * 4 + i * 2 + r / 4] * factor;
    }
    if (!g.w.affine) return;
    const int place = 32 * group + 8 * (threadIdx.x % 4);
    UNROLL for (int r = 0; r < 8; r++) {
      rows[r] = fmaf(rows[r], brief.affine[band][0][place + r], brief.affine[band][1][place + r]);
    }
  }
};

DEVICE void store_plain(const Gemm& g, const Brief& brief, const ScaledSums& sums, int i, Brief::Token token) {
  const int first = brief.band * 128 + 8 * (threadIdx.x % 4);
  uint16_t* out = g.out + int64_t(token.pair) * g.w.rows + first;
  UNROLL for (int group = 0; group < 8; group++) {
    float r[8];
    sums.eight_rows(g, brief, group / 4, group % 4, i, token.factor, r);
    const uint4 result = {pack_bf16(r[0], r[1]), pack_bf16(r[2], r[3]), pack_bf16(r[4], r[5]), pack_bf16(r[6], r[7])};
    if (token.pair >= 0 && first + 32 * group < g.w.rows) at<uint4>(out + 32 * group) = result;
  }
}

// A job's two bands make 128 channels, all within four threads, so a group's FP8 scale can be found right here.
DEVICE void store_gated(const Gemm& g, const Brief& brief, const ScaledSums& sums, int i, Brief::Token token) {
  const int width = g.w.rows / 2, first = brief.band * 64 + 4 * (threadIdx.x % 4);
  const int64_t index = int64_t(token.pair) * width + first;
  uint2 channels[8];
  UNROLL for (int group = 0; group < 8; group++) {
    float r[8];
    sums.eight_rows(g, brief, group / 4, group % 4, i, token.factor, r);
    channels[group] = {pack_bf16(g.activation(r[0], r[1]), g.activation(r[2], r[3])),
                       pack_bf16(g.activation(r[4], r[5]), g.activation(r[6], r[7]))};
    if (first + 16 * group >= width) channels[group] = {};
    else if (!g.out_scales && token.pair >= 0) at<uint2>(g.out + index + 16 * group) = channels[group];
  }
  if (!g.out_scales) return;
  float values[4][8], peak = 0;
  UNROLL for (int k = 0; k < 4; k++) {
    widen_bf16({channels[2 * k].x, channels[2 * k].y, channels[2 * k + 1].x, channels[2 * k + 1].y}, values[k]);
    UNROLL for (int c = 0; c < 8; c++) peak = fmaxf(peak, fabsf(values[k][c]));
  }
  const float scale = fp8_scale(widest<4>(peak)), inverse = __frcp_rn(scale);
  if (token.pair < 0) return;
  if (threadIdx.x % 4 == 0) g.out_scales[int64_t(token.pair) * ceil_div(width, 128) + brief.band / 2] = scale;
  uint8_t* codes = reinterpret_cast<uint8_t*>(g.out) + index;
  UNROLL for (int group = 0; group < 8; group++) {
    const float* v = values[group / 2] + group % 2 * 4;
    const uint32_t four = pack_e4m3(v[0] * inverse, v[1] * inverse) | pack_e4m3(v[2] * inverse, v[3] * inverse) << 16;
    if (first + 16 * group < width) at<uint32_t>(codes + 16 * group) = four;
  }
}

// While one warpgroup scales and adds, the other has the tensor cores.
DEVICE void multiply_scaled(const Gemm& g, GroupedShared& shared, const Brief& brief, bool both_bands, Ring& ring) {
  const int side = __shfl_sync(WARP, threadIdx.x / 128, 0), token = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  ScaledSums sums = {};
  _Pragma("unroll 1") for (int step = 0; step < g.w.steps; step++, ring.advance()) {
    const Wide::Stage& stage = shared.stages[ring.stage].wide;
    const StageScales& scales = shared.scales[ring.stage];
    const uint64_t tokens = swizzled_tile(stage.tokens[0] + side * 64 * 128);
    ring.await_data();
    UNROLL for (int band = 0; band < 2; band++) {
      if (band && !both_bands) break;
      float part[64];
      mma_begin();
      UNROLL for (int j = 0; j < 4; j++) {
        Mma<128, true>::run(part, tokens + 2 * j, swizzled_tile(stage.units[2 * band]) + 2 * j, j);
      }
      mma_commit();
      const float2 rows = at<float2>(scales.rows + 2 * band);
      const float first = scales.tokens[token], second = scales.tokens[token + 8];
      float factors[] = {first * rows.x, second * rows.x, first * rows.y, second * rows.y};
      UNROLL for (int k = 0; k < 4; k++) pin(factors[k]);
      mma_wait<0>();
      if (band || !both_bands) release(ring, ring.stage);
      UNROLL for (int k = 0; k < 64; k++) {
        pin(part[k]), sums.bands[band][k] = fmaf(part[k], factors[k / 2 % 4], sums.bands[band][k]);
      }
    }
  }
  UNROLL for (int i = 0; i < 2; i++) {
    if (g.gated) store_gated(g, brief, sums, i, brief.tokens[token + 8 * i]);
    else store_plain(g, brief, sums, i, brief.tokens[token + 8 * i]);
  }
}
