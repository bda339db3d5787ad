// The steps of rounding values to e4m3 under the scale of their peak.
#pragma once
#include "common.cuh"

DEVICE float finite_peak(const float (&values)[8], float peak) {
  UNROLL for (int i = 0; i < 8; i++) peak = fabsf(values[i]) < INFINITY ? fmaxf(peak, fabsf(values[i])) : peak;
  return peak;
}

template <int LANES> DEVICE float widest(float peak) {
  UNROLL for (int distance = LANES / 2; distance; distance /= 2) {
    peak = fmaxf(peak, __shfl_xor_sync(WARP, peak, distance));
  }
  return peak;
}

DEVICE uint2 to_codes(const float (&values)[8], float inverse) {
  uint32_t pairs[4];
  UNROLL for (int k = 0; k < 4; k++) pairs[k] = pack_e4m3(values[2 * k] * inverse, values[2 * k + 1] * inverse);
  return {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
}
