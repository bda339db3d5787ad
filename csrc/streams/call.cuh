// What the two kernels of the residual streams share.
#pragma once
#include "common.cuh"

namespace streams {
constexpr int COUNT = 4, WRITING = (1 + COUNT) * COUNT, LOGITS = COUNT + WRITING;
constexpr int SHARE = 128, WORDS = 32;  // columns, and the room for a row's sums over them: logits, then squares

// kernels/streams/hopper.py has the twin.
struct Call {
  uint16_t* values;               // [rows][COUNT][hidden]
  const uint16_t *delta, *more;   // the last block's result is their sum; either may be null
  float* writing;                 // [rows][WRITING]: the writing gates, and the mix from each stream to each
  const uint16_t* projection;     // [two terms][LOGITS][COUNT * hidden]
  const float* affine;            // [scale, bias][LOGITS]
  const uint16_t* gain;
  float* sums;                    // [rows][hidden / SHARE][WORDS]
  uint16_t* plain;                // or null
  uint8_t* codes;                 // or null
  float* scales;                  // [hidden / 128][scale_stride]
  int rows, hidden, scale_stride, rounds, groups;
  float eps, floor;
};

template <int LANES> DEVICE float total_of(float x) {
  UNROLL for (int distance = LANES / 2; distance; distance /= 2) x += __shfl_xor_sync(WARP, x, distance);
  return x;
}

DEVICE uint4 narrow(const float (&x)[8]) {
  return {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7])};
}
}  // namespace streams
