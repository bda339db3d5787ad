// Writes a block's result to the streams, and projects the next block's logits from them.
//
// A block has one share of the columns, of all the streams, for one or more groups of eight rows. A warp has a group
// and a quarter of the share. The order of columns in an mma is free if both operands have the same, so the values
// that a thread has just made are already its part of that operand.
#pragma once
#include "streams/call.cuh"

namespace streams {
constexpr int GROUP_ROWS = 8, MOST_GROUPS = 4, QUARTERS = 4, TILES = LOGITS / 8;

struct WriteShared {
  uint4 terms[QUARTERS][COUNT * TILES * 2][32];  // by stream, eight logits, and term
  float partial[MOST_GROUPS][QUARTERS][GROUP_ROWS][WORDS + 4];
  Barrier landed;
};

// The four streams' next values in eight columns of a row.
DEVICE void advance(const Call& c, int row, int col, uint4 (&values)[COUNT]) {
  uint16_t* place = c.values + int64_t(row) * COUNT * c.hidden + col;
  UNROLL for (int i = 0; i < COUNT; i++) values[i] = at<uint4>(place + i * c.hidden);
  if (!c.delta) return;
  const uint4 delta = at<uint4>(c.delta + int64_t(row) * c.hidden + col);
  const uint4 more = c.more ? at<uint4>(c.more + int64_t(row) * c.hidden + col) : uint4{};
  float4 shares[1 + COUNT];
  UNROLL for (int i = 0; i <= COUNT; i++) shares[i] = at<float4>(c.writing + row * WRITING + i * COUNT);
  float source[8], second[8], totals[COUNT][8] = {};
  widen_bf16(delta, source), widen_bf16(more, second);
  UNROLL for (int k = 0; k < 8; k++) source[k] += second[k];
  UNROLL for (int i = 0; i <= COUNT; i++) {
    if (i) widen_bf16(values[i - 1], source);
    const float to[] = {shares[i].x, shares[i].y, shares[i].z, shares[i].w};
    UNROLL for (int j = 0; j < COUNT; j++) {
      UNROLL for (int k = 0; k < 8; k++) totals[j][k] = fmaf(to[j], source[k], totals[j][k]);
    }
  }
  UNROLL for (int j = 0; j < COUNT; j++) at<uint4>(place + j * c.hidden) = values[j] = narrow(totals[j]);
}

KERNEL(32 * QUARTERS * MOST_GROUPS, 1) write(ARGUMENT Call c) {
  auto& shared = at<WriteShared>(shared_memory());
  const int lane = threadIdx.x % 32, line = lane / 4, quad = lane % 4;
  const int quarter = threadIdx.x / 32 % QUARTERS, group = threadIdx.x / (32 * QUARTERS);
  const int shares = c.hidden / SHARE, share = blockIdx.x % shares, col = share * SHARE + quarter * 32 + quad * 8;
  const int first_row = (blockIdx.x / shares * c.groups + group) * GROUP_ROWS;
  if (!threadIdx.x) shared.landed.init(32 * QUARTERS * c.groups);
  _Pragma("unroll 1") for (int piece = group; piece < 2 * TILES; piece += c.groups) {
    const int logit = piece % 2 * LOGITS + piece / 2 * 8 + line;
    UNROLL for (int i = 0; i < COUNT; i++) {
      const uint16_t* from = c.projection + i * c.hidden + col;
      copy_chunk(&shared.terms[quarter][i * 2 * TILES + piece][lane], from, logit, 2 * COUNT * c.hidden, false);
    }
  }
  __syncthreads();
  shared.landed.arrive_after_copies();
  await_previous_kernel();
  allow_next_kernel();  // only now: beside a GEMM, its blocks would crowd on to the few idle SMs

  uint4 values[COUNT] = {};
  if (first_row + line < c.rows) advance(c, first_row + line, col, values);
  float squares = 0, logits[TILES][4] = {}, wide[8];
  UNROLL for (int i = 0; i < COUNT; i++) {
    widen_bf16(values[i], wide);
    UNROLL for (int k = 0; k < 8; k++) squares = fmaf(wide[k], wide[k], squares);
  }
  squares = total_of<4>(squares);
  shared.landed.wait(0);
  UNROLL for (int i = 0; i < COUNT; i++) {
    UNROLL for (int tile = 0; tile < TILES; tile++) {
      const uint4 high = shared.terms[quarter][(i * TILES + tile) * 2][lane];
      const uint4 low = shared.terms[quarter][(i * TILES + tile) * 2 + 1][lane];
      warp_mma(logits[tile], high.x, low.x, high.y, low.y, values[i].x, values[i].y);
      warp_mma(logits[tile], high.z, low.z, high.w, low.w, values[i].z, values[i].w);
    }
  }
  auto& partial = shared.partial[group];
  UNROLL for (int tile = 0; tile < TILES; tile++) {
    UNROLL for (int i = 0; i < 2; i++) {
      partial[quarter][2 * quad + i][8 * tile + line] = logits[tile][i] + logits[tile][2 + i];
    }
  }
  if (!quad) partial[quarter][line][LOGITS] = squares;
  __syncthreads();
  UNROLL for (int row = quarter; row < GROUP_ROWS; row += QUARTERS) {
    if (lane > LOGITS || first_row + row >= c.rows) break;
    const float sum = partial[0][row][lane] + partial[1][row][lane] + (partial[2][row][lane] + partial[3][row][lane]);
    c.sums[(int64_t(first_row + row) * shares + share) * WORDS + lane] = sum;
  }
}
}  // namespace streams
