// What the dense kernels share. They sum the columns in another order than they lie in, but in the same for weights and
// tokens, so that each thread can take 16 bytes of a row at once.
#pragma once
#include "common.cuh"

constexpr int STEP = 128;  // bytes of a row that a warp takes at once: the grain of FP8's scales

struct Dense {
  const uint8_t* codes;
  const float *scales, *factors;  // for each step of a row, and for each row; either may be null
  const uint16_t *bias, *x;
  uint16_t* out;
  int rows, cols, tokens;
  int piece;    // for `thin`: longer rows pass through in pieces of this many bytes
  int cluster;  // for `batch`: this many blocks share out the columns
};

// An e4m3 moved to the low end of a bfloat16's exponent is its value times 2 ** -120, subnormals included.
DEVICE uint32_t widen_pair(uint32_t word, uint32_t selectors) {
  const uint32_t high = permute_bytes(word, 0, selectors);
  return scale_pair<0>(and_or(high >> 4, 0x07f007f0, high & 0x80008000), 0x7b80);
}
