// Dense projections of few bfloat16 tokens over INT4 weights. A block takes 16 or 32 rows, and its warps share out the
// columns. Each lane fetches the 32 columns that it multiplies, the first of them while the kernel before still runs.
#include <initializer_list>
#include <moe/bf16.cuh>

#include "common.cuh"

constexpr int WARPS = 8, LANE_COLS = 32, STEP_COLS = 4 * LANE_COLS;

struct Int4Dense {
  const uint8_t *codes, *zeros;
  const uint16_t *scales, *bias, *x;
  uint16_t* out;
  int rows, cols, grain, tokens;  // `grain` columns share a scale and a zero point
};

// One lane's columns of one row.
struct Run {
  uint4 codes;
  uint32_t scale_and_zero;  // in the low half, and in the high one

  // Under the exponent of 128, a nibble counts in ones.
  DEVICE void widen(int word, uint32_t (&pairs)[4]) const {
    constexpr uint32_t BASE = 0x43004300;
    const uint32_t w = word == 0 ? codes.x : word == 1 ? codes.y : word == 2 ? codes.z : codes.w;
    const uint32_t zero = permute_bytes(scale_and_zero, BASE, 0x5252);
    UNROLL for (int i = 0; i < 4; i++) {
      const uint32_t both = and_or(permute_bytes(w, w >> 4, 0x0400 + 0x0101 * i), 0x000f000f, BASE);
      pairs[i] = scale_pair<0>(subtract_pairs(both, zero), scale_and_zero);
    }
  }
};

// TILES times 16 rows, by PARTS times 8 tokens. A lane brings rows `group` and `group + 8`, and token `group`.
template <int TILES, int PARTS> struct Int4Block {
  static constexpr int ROWS = 16 * TILES, TOKENS = 8 * PARTS;
  static constexpr int DEPTH = 4 / PARTS;  // steps that are fetched together: as many as the registers hold
  using Sums = float[WARPS][TOKENS][ROWS + 4];
};

template <int TILES, int PARTS> KERNEL(WARPS * 32, PARTS == 1 ? 3 : 2) int4_gemm(ARGUMENT Int4Dense p) {
  using Block = Int4Block<TILES, PARTS>;
  const int thread = threadIdx.x, warp = thread / 32, group = thread % 32 / 4, quarter = thread % 4;
  const int token_blocks = ceil_div(p.tokens, Block::TOKENS), blocks = p.cols / p.grain;
  const int first = blockIdx.x / token_blocks * Block::ROWS, first_token = blockIdx.x % token_blocks * Block::TOKENS;
  allow_next_kernel();
  float sums[TILES][PARTS][4] = {};
  for (int start = warp * STEP_COLS; start < p.cols; start += Block::DEPTH * WARPS * STEP_COLS) {
    const auto col_of = [&](int step) { return start + step * WARPS * STEP_COLS + quarter * LANE_COLS; };
    Run runs[Block::DEPTH][2 * TILES] = {};
    UNROLL for (int step = 0; step < Block::DEPTH; step++) {
      const int col = col_of(step), block = col / p.grain;
      UNROLL for (int i = 0; i < 2 * TILES; i++) {
        const int64_t row = min(first + 8 * i + group, p.rows - 1), index = row * blocks + block;
        const uint8_t* codes = p.codes + row * (p.cols / 2) + col / 2;
        if (col < p.cols) runs[step][i] = {at<uint4>(codes), p.scales[index] | uint32_t(p.zeros[index]) << 16};
      }
    }
    await_previous_kernel();
    UNROLL for (int step = 0; step < Block::DEPTH; step++) {
      const int col = col_of(step);
      if (col - quarter * LANE_COLS >= p.cols) break;
      UNROLL for (int word = 0; word < 4; word++) {
        uint4 x[PARTS] = {};
        UNROLL for (int n = 0; n < PARTS; n++) {
          const int token = first_token + 8 * n + group;
          if (token < p.tokens && col < p.cols) x[n] = at<uint4>(p.x + token * p.cols + col + 8 * word);
        }
        UNROLL for (int tile = 0; tile < TILES; tile++) {
          uint32_t near[4], far[4];
          runs[step][2 * tile].widen(word, near), runs[step][2 * tile + 1].widen(word, far);
          UNROLL for (int n = 0; n < PARTS; n++) {
            warp_mma(sums[tile][n], near[0], far[0], near[1], far[1], x[n].x, x[n].y);
            warp_mma(sums[tile][n], near[2], far[2], near[3], far[3], x[n].z, x[n].w);
          }
        }
      }
    }
  }

  auto& shared = at<typename Block::Sums>(shared_memory());
  UNROLL for (int tile = 0; tile < TILES; tile++) UNROLL for (int n = 0; n < PARTS; n++) {
    UNROLL for (int k = 0; k < 4; k++) {
      shared[warp][8 * n + 2 * quarter + k % 2][16 * tile + k / 2 * 8 + group] = sums[tile][n][k];
    }
  }
  __syncthreads();  // by which time the first warp has seen the previous kernel end
  const int column = thread % Block::ROWS, row = first + column, tokens = min(p.tokens - first_token, Block::TOKENS);
  if (row >= p.rows) return;
  for (int token = thread / Block::ROWS; token < tokens; token += WARPS * 32 / Block::ROWS) {
    float total = p.bias ? __uint_as_float(p.bias[row] << 16) : 0;
    UNROLL for (int w = 0; w < WARPS; w++) total += shared[w][token][column];
    p.out[int64_t(first_token + token) * p.rows + row] = pack_bf16(total, 0);
  }
}

template <int TILES, int PARTS> const char* run(const Int4Dense& p, void* stream) {
  using Block = Int4Block<TILES, PARTS>;
  const int blocks = ceil_div(p.rows, Block::ROWS) * ceil_div(p.tokens, Block::TOKENS);
  return launch(int4_gemm<TILES, PARTS>, {blocks, WARPS * 32, sizeof(typename Block::Sums)}, stream, p);
}

extern "C" const char* moray_ready() {
  for (auto kernel : {int4_gemm<1, 1>, int4_gemm<2, 2>, int4_gemm<2, 4>}) TRY(ready(kernel, 48 << 10));
  return nullptr;
}

extern "C" const char* moray_int4_dense(const Int4Dense* p, void* stream) {
  return (p->tokens <= 8 ? run<1, 1> : p->tokens <= 16 ? run<2, 2> : run<2, 4>)(*p, stream);
}
