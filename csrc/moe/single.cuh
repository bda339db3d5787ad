// The GEMM for a handful of (token, expert) pairs: a block streams one tile of weights past one pair's row. It needs
// no grouping, and rounds the row to FP8 itself, so a layer is three launches.
//
// Where unpacking the weights sets the pace, a block also takes a few later pairs of its slot, its *mates*.
#pragma once
#include "moe/multiply.cuh"
#include "moe/rows.cuh"

struct Single {
  Gemm gemm;
  Routing routing;
  int pairs, stages;  // when expert-major, no fewer pairs than there are real rows
  int most_mates;     // up to 4, the block's own pair among them; 1 with more pairs than a warp has lanes
};

struct SingleTile {
  static constexpr int TILES = 1, STEP_BYTES = 128;
  static constexpr int STEPS = UNPACKED && !FP8_INPUT ? 4 : 2;
  static constexpr int THREADS = 160, STAGE_BYTES = STEPS * UNIT_BYTES, MAX_STAGES = 16;
  static constexpr bool MATES = warp_mma_takes(8);  // ldmatrix takes an address for each token, and wgmma does not
};

// Follows the ring of stages. After it come the rows, and then the scales.
struct alignas(16) SingleShared {
  Barrier full[SingleTile::MAX_STAGES], empty[SingleTile::MAX_STAGES];
  float peaks[4];
  uint2 magnitudes[WEIGHTS == NVFP4 && FP8_INPUT ? 128 : 2];
};

// With room for wgmma to read past the row's end, and so that mates lie in different banks.
__host__ __device__ constexpr int row_stride(int steps) { return (steps + 2) * 128 + 16; }

inline int single_shared_bytes(int stages, int steps, int mates) {
  return stages * SingleTile::STAGE_BYTES + sizeof(SingleShared) + mates * row_stride(steps) + steps * 12;
}

// The pairs that one block multiplies. Without any, another block has taken its pair, or that has no slot.
struct Mates {
  int slot = -1, first;
  uint32_t others = 0;  // bit i stands for pair `first + 1 + i`
  int count = 0;
  int to_batch = 0;     // when expert-major: from a pair to its row in the batch

  DEVICE Mates(const Single& p, int pair) : first(pair) {
    const Routing& routing = p.routing;
    const int most = SingleTile::MATES ? p.most_mates : 1, lane = threadIdx.x % 32;
    int before = 0, left = 1;  // the slot's pairs before this one, and from it on
    if (!routing.capacity) {
      const int of_lane = most > 1 && lane < p.pairs ? routing.slots[lane] : -1;
      slot = routing.slots[pair];
      if (most > 1) {
        const uint32_t same = __ballot_sync(WARP, of_lane == slot);
        others = same >> pair >> 1;
        left = 1 + __popc(others);
        before = __popc(same) - left;
      }
    } else if (const RealRows real(routing); pair < real.total) {  // between the GEMMs, the rows lie side by side
      const int in_batch = real.find(pair);
      slot = in_batch / routing.capacity, to_batch = in_batch - pair;
      if (most > 1) others = ~0u, before = in_batch % routing.capacity, left = routing.count_of(slot) - before;
    }
    if (slot >= 0 && before % most == 0) count = min(left, most);
  }

  // Beyond the last mate, the last one again.
  DEVICE int pair(int mate) const {
    uint32_t rest = others;
    int found = first;
    for (int i = 0; i < min(mate, count - 1); i++, rest &= rest - 1) found = first + __ffs(rest);
    return found;
  }
};

DEVICE void stream_tile(const Matrix& w, int slot, int tile, Ring ring) {
  const uint64_t policy = cache_policy(true);
  for (int step = 0; step < w.steps; ring.advance()) {
    const int count = step + SingleTile::STEPS <= w.steps ? SingleTile::STEPS : 1;
    ring.await_room();
    ring.full[ring.stage].arrive_and_expect(count * UNIT_BYTES);
    uint8_t* stage = shared_memory() + ring.stage * SingleTile::STAGE_BYTES;
    copy_bulk(stage, w.unit(slot, tile, step), count * UNIT_BYTES, ring.full + ring.stage, policy);
    step += count;
  }
}

// Puts a pair's row in shared memory, padded with zeros, and its scales with one for each step.
DEVICE void fetch_row(const Gemm& g, int64_t source, uint8_t* row, float* scales, float* peaks) {
  const int bytes = g.w.cols * (FP8_INPUT ? 1 : 2), steps = g.w.steps;
  if (bytes + int(threadIdx.x) * 16 < steps * 128) at<uint4>(row + bytes + threadIdx.x * 16) = {};
  if (FP8_INPUT && !g.x_scales) {
    quantise_row<128>(reinterpret_cast<const uint16_t*>(g.x) + source * g.w.cols, g.w.cols, g.grouped_scales, row,
        scales, peaks);
  } else {
    _Pragma("unroll 4") for (int i = threadIdx.x * 16; i < bytes; i += 128 * 16) {
      at<uint4>(row + i) = at<uint4>(g.x + source * bytes + i);
    }
    const int count = !FP8_INPUT ? 0 : g.grouped_scales ? steps : 1;
    for (int i = threadIdx.x; i < count; i += 128) scales[i] = g.x_scales[source * count + i];
  }
  if (BLOCK_SCALED && !g.grouped_scales) {
    sync_threads(1, 128);
    for (int i = 1 + threadIdx.x; i < steps; i += 128) scales[i] = scales[0];
  }
}

KERNEL(SingleTile::THREADS, 4) single_gemm(ARGUMENT Single p) {
  const Gemm& g = p.gemm;
  auto& shared = at<SingleShared>(shared_memory() + p.stages * SingleTile::STAGE_BYTES);
  uint8_t* row = reinterpret_cast<uint8_t*>(&shared + 1);
  float* row_scales = reinterpret_cast<float*>(row + p.most_mates * row_stride(g.w.steps));
  float* token_scales = row_scales + 2 * g.w.steps;
  // Neighbours take the same tile, so that two pairs with one slot share its trip from memory.
  const int tile = blockIdx.x / p.pairs, thread = threadIdx.x;
  if (thread < p.stages) shared.full[thread].init(1), shared.empty[thread].init(4);
  if (thread < 128) fill_magnitudes(shared.magnitudes, thread);
  fence_for_async();
  __syncthreads();

  // The second GEMM starts after the first has seen the routes, so its weights need not wait for the first's results.
  if (g.gated) await_previous_kernel();
  allow_next_kernel();
  const Mates mates(p, blockIdx.x % p.pairs);
  const int slot = mates.slot;
  Ring ring{shared.full, shared.empty, p.stages};
  if (thread >= 128) {
    if (mates.count && first_lane()) stream_tile(g.w, slot, tile, ring);
    return;
  }
  if (slot < 0) return await_previous_kernel();
  if (!mates.count) return;

  const int64_t band = int64_t(slot) * g.w.bands + tile / 2;
  const int place = thread / 4 * 4 + tile % 2 * 2;  // of this thread's two rows in the band
  const float2 scale = g.w.affine ? at<float2>(g.w.affine + band * 256 + place) : float2{1, 1};
  const float2 bias = g.w.affine ? at<float2>(g.w.affine + band * 256 + 128 + place) : float2{};
  const int scale_count = BLOCK_SCALED ? 2 * g.w.steps : 0;
  const float* all_scales = g.w.scales + band * scale_count;
  for (int i = thread; i < scale_count; i += 128) row_scales[i] = all_scales[i];
  await_previous_kernel();
  const int pair = mates.pair(thread % 4);  // whose results this thread gets
  float factor = g.factors ? g.factors[pair] : 1;
  for (int mate = 0; mate < (SingleTile::MATES ? mates.count : 1); mate++) {
    const int source = mates.pair(mate) / g.fan_out + (g.gated ? mates.to_batch : 0);
    fetch_row(g, source, row + mate * row_stride(g.w.steps), token_scales, shared.peaks);
  }
  fence_for_async();
  sync_threads(1, 128);
  if (SingleTile::MATES) row += min(thread % 8 / 2, mates.count - 1) * row_stride(g.w.steps);

  float sums[1][4] = {};
  Multiplier<8, SingleTile>{sums, ring, g.shifts, shared.magnitudes}.run(g.w.steps, [&](int step) {
    const uint8_t* stage = shared_memory() + ring.stage * SingleTile::STAGE_BYTES;
    return Operands{stage, row + step * 128, token_scales + step, row_scales + 2 * step};
  });

  if (FP8_INPUT && !BLOCK_SCALED) factor *= token_scales[0];
  const float even = fmaf(sums[0][0] * factor, scale.x, bias.x), odd = fmaf(sums[0][2] * factor, scale.y, bias.y);
  const int first = tile / 2 * 128 + place;
  const int64_t index = int64_t(pair + (g.gated ? 0 : mates.to_batch)) * g.w.rows + first;
  if (thread % 4 >= mates.count || first >= g.w.rows) return;
  if (g.gated) g.out[index / 2] = pack_bf16(g.activation(even, odd), 0);
  else at<uint32_t>(g.out + index) = pack_bf16(even, odd);
}
