// What the parts of tiled.cu share. A job is one tile of the result, and takes a step for each 128 bytes of a row.
#pragma once
#include <tma.cuh>

#include "common.cuh"

#define ROLLED _Pragma("unroll 1")

namespace tiled {
constexpr int STEP = 128, WARPS = 8;  // bytes, and the warps that multiply
constexpr int THREADS = 32 * WARPS + 128;
constexpr int BOX = 16 * 128;  // bytes that a warp stores at once: 128 for each of its tokens
constexpr int SWEEP = 8;       // clusters with different tokens that pass over the rows together

struct Problem {
  const uint8_t *codes, *x;
  const float* scales;    // [steps][rows / 16], the same for each 64 rows; null if the operands are bfloat16
  const float* x_scales;  // [groups][tokens]
  const float* factors;   // for each row, or null
  const uint16_t* bias;
  const int* live;  // tokens, or null
  void* out;
  float* out_scales;  // if not null, the rows are a gate and then an up projection, and `out` is their SwiGLU in FP8
  int rows, row_bytes, tokens, scale_stride, groups, x_scale_stride;
  int tile_tokens, tile_rows, blocks, split, pair, occupancy;  // the `Plan` of kernels/dense/plans.py
  int parts;  // of a block-diagonal weight: so many runs of whole tiles of rows, each over its own run of columns of x
};

struct Arguments : Problem {
  TensorMap weight_map, x_map, last_x_map, out_map;  // the last tile of tokens is shorter, since TMA pads slowly
  int clusters, stages, stage_bytes, token_bytes, outbox_bytes;
};

enum Kind { BF16, FP8, FP8_GATED };

// Two warpgroups multiply. Each has 64 tokens and WIDTH rows, which FP8 takes in BANDS of N for want of registers.
// In a NARROW tile the two swap places, and each has 64 rows and WIDTH tokens.
template <int TOKENS_, int ROWS_, Kind KIND> struct Tile {
  static constexpr int TOKENS = TOKENS_, ROWS = ROWS_;
  static constexpr bool SCALED = KIND != BF16, GATED = KIND == FP8_GATED, NARROW = TOKENS < 64;
  static constexpr int WIDTH = NARROW ? TOKENS : TOKENS == 64 ? ROWS / 2 : ROWS;
  static constexpr int BANDS = WIDTH == 256 ? 2 : 1, N = WIDTH / BANDS, BOXES = N / 64;
  static constexpr int ROOM = 16 * N * 2, FRAGMENT = 16 * WIDTH * 4;  // bytes for a warp's results, and for its sums
  static constexpr int OCCUPANCY = TOKENS <= 64 ? 2 : 1;              // at most
  using Sums = float[WIDTH / 2];  // of a warp's lines `lane / 4` and 8 more, by two of each eight across the WIDTH
};

struct alignas(16) Ledger {
  float token_scales[128], row_scales[16];
  Barrier full, empty;
};

// Shared memory: the stages, each of tokens and then weights; the outbox; a ledger for each stage; the inboxes'
// barriers. Only real tokens get room. What wgmma reads past them gives results that are never stored.
DEVICE uint8_t* outbox(const Arguments& p) { return shared_memory() + p.stages * p.stage_bytes; }
DEVICE Ledger* ledgers(const Arguments& p) { return &at<Ledger>(outbox(p) + p.outbox_bytes); }
DEVICE Barrier* inbox_barriers(const Arguments& p) { return &at<Barrier>(ledgers(p) + p.stages); }

// A place in the ring of stages. It moves by increments, since making addresses anew would delay each step's wgmma.
struct Ring {
  const Arguments& p;
  uint8_t* stage = shared_memory();
  uint32_t operand = shared_address(stage) >> 4 | 1 << 16;  // the low half of the stage's wgmma descriptor
  Ledger* ledger = ledgers(p);
  int index = 0, parity = 0;

  DEVICE void advance() {
    const int by = index == p.stages - 1 ? -index : 1;
    index += by, parity ^= !index, ledger += by, stage += by * p.stage_bytes, operand += by * (p.stage_bytes >> 4);
  }
  DEVICE uint64_t descriptor(int byte) const { return 0x40000040ull << 32 | (operand + (byte >> 4)); }  // swizzled rows
};

// Exact below 2 ** 20, and far quicker than an integer division, several of which precede a block's first copy.
DEVICE int quotient(int a, int b) { return __fdividef(a + 0.5f, b); }

// This block's jobs. Those that run at one time cover a square of the result, so most of what they fetch is in L2.
template <class T> struct Jobs {
  const Arguments& p;
  int tokens, rank, job, first_step, end_step;
  int token, row_tile;  // of the present job

  DEVICE explicit Jobs(const Arguments& p) : p(p), tokens(p.tokens) {
    if (p.live) await_previous_kernel(), tokens = min(tokens, *p.live);
    job = quotient(blockIdx.x, p.split * p.pair), rank = blockIdx.x - job * p.split * p.pair;
    first_step = 0, end_step = ceil_div(p.row_bytes, STEP);
    if (p.split > 1) {
      first_step = quotient(rank * end_step, p.split), end_step = quotient((rank + 1) * end_step, p.split);
    }
  }
  DEVICE bool next() {
    const int high = (ceil_div(tokens, T::TOKENS) + p.pair - 1) >> (p.pair - 1), wide = ceil_div(p.rows, T::ROWS);
    if (job >= high * wide) return false;
    const int first = quotient(job, SWEEP * wide) * SWEEP, height = min(high - first, SWEEP);
    row_tile = quotient(job - first * wide, height);
    token = ((job - first * (wide - 1) - row_tile * height) * p.pair + (p.pair == 2 ? rank : 0)) * T::TOKENS;
    job += p.clusters;
    return true;
  }
  DEVICE int row(int half) const {
    return T::GATED ? row_tile * T::ROWS / 2 + half * p.rows / 2 : row_tile * T::ROWS + half * T::ROWS / 2;
  }
};
}  // namespace tiled
