// The ring of stages in shared memory. A piece takes a stage for its queries, and then one for each span of keys.
// call.cuh names the terms. Sparse attention fills the same ring in its own way.
#pragma once
#include <attention/ptx.cuh>

#include "mla/absorbed/widen.cuh"

constexpr int LATENT = 512, WIDTH = 576;
constexpr int ROWS = 64, SPAN = 64;  // the pairs that a worker holds, and the keys that it takes at a time
constexpr float NO_SCORE = -1e30f;   // finite, so that a pair that has seen nothing yet subtracts to 0
constexpr int STAGES = 3, GROUP_BYTES = 8 * WIDTH * 2, SLOT_BYTES = 2 * GROUP_BYTES;  // of 8 keys, and of 16
constexpr int SCORING_WARPS = 4, SUMMING_WARPS = 8;
constexpr int MOST_HELD_STEPS = 31;  // of 16 columns in a score's sum, for which registers hold the queries

// What a stage holds. Only those who fetch know more of the work.
struct Note {
  enum Kind { QUERIES, KEYS, LAST_OF_PIECE, LAST_OF_ALL };
  int kind;
  int keys;    // the tile's, from this span's first
  int offset;  // as a tile's, from this span's first key and this worker's first pair
  int pairs;
  int row;     // of the result, or the complement of that of a partial one
};

struct Ring {
  // Lines of 128 bytes, swizzled. Keys are [8 keys, 64 columns, key] and queries [16 pairs, 64 columns, pair].
  uint8_t stages[STAGES][SPAN / 8 * GROUP_BYTES];
  uint8_t queries[WIDTH / 16 - MOST_HELD_STEPS][ROWS * 32];
  // For the sums so far, a thread's two pairs side by side. After a piece's last span: from its sums to its result.
  float2 factors[STAGES][ROWS / 2];
  Barrier landed[STAGES], widened[STAGES], scored[STAGES], vacant[STAGES];
  Note notes[STAGES];

  DEVICE void init(int stage, int fetchers) {
    landed[stage].init(fetchers), widened[stage].init(SUMMING_WARPS), scored[stage].init(SCORING_WARPS);
    vacant[stage].init(SUMMING_WARPS);
  }
};

struct Turn {
  int stage = 0, parity = 0;
  DEVICE Turn operator+(int count) const {
    return stage + count < STAGES ? Turn{stage + count, parity} : Turn{stage + count - STAGES, parity ^ 1};
  }
};

DEVICE void arrive_as_warp(Barrier& barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) barrier.arrive();
}

// A weight of 0 does not hide a NaN that the page's last owner left. A warpgroup clears half of the columns.
DEVICE void clear_values(uint8_t* columns, int first_key) {
  const int lane = threadIdx.x % 32;
  _Pragma("unroll 1") for (int key = first_key + threadIdx.x / 32 % 4; key < SPAN; key += 4) {
    at<uint4>(columns + key / 8 * GROUP_BYTES + key % 8 * 128 + lane / 8 * 1024 + lane % 8 * 16) = {};
  }
}
