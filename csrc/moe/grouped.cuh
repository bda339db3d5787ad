// The grouped GEMM over (token, expert) pairs: one or two persistent blocks an SM. One warpgroup copies, and two
// multiply: a band each. FP8 weights have a form of their own, in scaled.cuh.
#pragma once
#include <type_traits>

#include "moe/jobs.cuh"

// The packing gave each thread four neighbouring rows, so results go straight to memory in whole sectors.
template <int N, bool GATED> DEVICE void store_band(const Gemm& g, const Brief& brief, const float (&sums)[2][N / 2]) {
  const int side = threadIdx.x / 128, place = threadIdx.x % 128 / 4 * 4, row = (brief.band + side) * 128 + place;
  if (row >= g.w.rows) return;
  const float4 scale = g.w.affine ? at<float4>(brief.affine[side][0] + place) : float4{1, 1, 1, 1};
  const float4 bias = g.w.affine ? at<float4>(brief.affine[side][1] + place) : float4{};
  const int width = GATED ? g.w.rows / 2 : g.w.rows;
  uint16_t* out = g.out + (GATED ? row / 2 : row);
  UNROLL for (int j = 0; j < N / 8; j++) {
    const int4 two = at<int4>(brief.tokens + j * 8 + threadIdx.x % 4 * 2);
    UNROLL for (int i = 0; i < 2; i++) {
      const int pair = i ? two.z : two.x, k = 4 * j + i;
      const float factor = __int_as_float(i ? two.w : two.y);
      const float a = fmaf(sums[0][k] * factor, scale.x, bias.x), b = fmaf(sums[0][k + 2] * factor, scale.y, bias.y);
      const float c = fmaf(sums[1][k] * factor, scale.z, bias.z), d = fmaf(sums[1][k + 2] * factor, scale.w, bias.w);
      uint16_t* to = out + uint64_t(unsigned(pair)) * unsigned(width);
      if constexpr (GATED) {
        const uint32_t result = pack_bf16(g.activation(a, b), g.activation(c, d));
        if (j < N / 8 - 2 || pair >= 0) at<uint32_t>(to) = result;
      } else {
        const uint2 result = {pack_bf16(a, b), pack_bf16(c, d)};
        if (j < N / 8 - 2 || pair >= 0) at<uint2>(to) = result;
      }
    }
  }
}

// With the narrowest wgmma that holds the job's pairs, so that all but the last 16 are real.
template <int N>
DEVICE void multiply_band(const Gemm& g, GroupedShared& shared, const Brief& brief, int count, Ring& ring) {
  if constexpr (N < Wide::TOKENS) {
    if (count > N) return multiply_band<N / 16 * 16 + 16>(g, shared, brief, count, ring);
  }
  const int side = __shfl_sync(WARP, threadIdx.x / 128, 0);
  using Tile = std::conditional_t<is_narrow(N), Narrow, Wide>;
  float sums[2][N / 2] = {};
  Multiplier<N, Tile>{sums, ring, g.shifts, shared.books.magnitudes}.run(g.w.steps, [&](int) {
    const auto& stage = at<typename Tile::Stage>(shared.stages + ring.stage);
    return Operands{stage.units[2 * side], stage.tokens[0]};
  });
  if (g.gated) store_band<N, true>(g, brief, sums);
  else store_band<N, false>(g, brief, sums);
}

DEVICE void multiply_jobs(const Grouped& p, GroupedShared& shared) {
  const Gemm& g = p.gemm;
  Ring ring{shared.full, shared.empty, STAGES}, briefs{shared.books.brief_full, shared.books.brief_empty, 2};
  for (;; briefs.advance()) {
    briefs.await_data();
    const Brief& brief = shared.books.briefs[briefs.stage];
    const int count = __shfl_sync(WARP, brief.count, 0);
    if (!count) break;
    const int side = __shfl_sync(WARP, threadIdx.x / 128, 0), band = __shfl_sync(WARP, brief.band, 0);
    if (band + side < g.w.bands) {
      multiply_band<warp_mma_takes(8) || OCCUPANCY == 2 ? 8 : 16>(g, shared, brief, count, ring);
    } else {  // this side has nothing to do but hand the stages back
      const int stages = is_narrow(count) ? g.w.steps / Narrow::STEPS + g.w.steps % Narrow::STEPS : g.w.steps;
      for (int i = 0; i < stages; i++, ring.advance()) ring.await_data(), release(ring, ring.stage);
    }
    release(briefs, briefs.stage);
  }
}

KERNEL(GROUPED_THREADS, OCCUPANCY) grouped_gemm(ARGUMENT Grouped p) {
  auto& shared = at<GroupedShared>(shared_memory());
  const int thread = threadIdx.x;
  if (thread < STAGES) shared.full[thread].init(128 + 4), shared.empty[thread].init(8);
  if (thread < 2) shared.books.brief_full[thread].init(1), shared.books.brief_empty[thread].init(8);
  if (thread < 128) fill_magnitudes(shared.books.magnitudes, thread);
  fence_for_async();
  __syncthreads();
  if (__shfl_sync(WARP, thread / 128, 0) == 2) {
    release_registers<OCCUPANCY == 1 ? 56 : 48>();
    Copier{p, shared}.run();
  } else {
    claim_registers<OCCUPANCY == 1 ? 224 : 96>();
    multiply_jobs(p, shared);
  }
}
