#pragma once
#include "common.cuh"

// Four E4M3 codes as bfloat16. The code of NaN becomes 480.
DEVICE uint2 widen(uint32_t codes) {
  const auto both = [](uint32_t extended) { return scale_pair<0>(extended * 16 & 0x87f087f0, 0x7b80); };  // times 2^120
  return {both(permute_bytes(codes, 0, 0x9180)), both(permute_bytes(codes, 0, 0xb3a2))};
}
