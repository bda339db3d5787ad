// The kernels' argument, and a step's work as kernels/mla/pieces.py lists it.
//
// A pair is one head of one query row. A tile is consecutive pairs of one sequence, and a piece is a tile with some of
// its spans of keys. A worker is a thread block, which takes one piece after another.
#pragma once
#include <tma.cuh>

#include "mla/absorbed/stages.cuh"

constexpr int PAGE = 16;

struct alignas(16) Header {
  int twinned;  // both workers of a cluster have the same tiles, of up to 2 * ROWS pairs, and share each fetch of keys
  int merges;
  int tile_shift;   // no tile has more than 2^this pairs
  int lanes_shift;  // 2^this lanes of the merge kernel share the pieces of one pair
};
// Pair i of a tile is at the position (offset + i) / heads.
struct alignas(16) Tile { int first_pair, pairs, offset, base; };
// From `first_span` of `tile`, through the tiles from `next` up to `end`, to `end_span` of the last.
struct alignas(16) Worker { Tile tile; int first_span, next, end, end_span; };
// A tile whose pieces belong to `count` consecutive workers, or twins.
struct alignas(16) Merge { int first_pair, pairs, worker, count; };

// kernels/mla/absorbed.py has the twin.
struct Call {
  const uint16_t* q;  // [pairs, WIDTH]
  uint16_t* out;      // [pairs, LATENT]
  const uint8_t* cache;
  const Header* header;  // and after it, a Worker and then a Merge for each worker, and the tiles
  const int* pages;
  uint16_t* partials;  // [2, workers, ROWS, LATENT]: the results of pieces that begin a tile, and of the others
  float* weights;      // [2, workers, ROWS]: log2 of their softmax denominators
  int pairs, heads, workers;
  int splits;   // a tile may have several pieces
  int settled;  // only a sequence's last page can be new
  float scale, out_scale;  // the scale yields powers of two

  static constexpr int KEY_WIDTH = WIDTH;
  static constexpr bool SINKS = false, ROTATES = false, WIDENS_FIRST = false;
  DEVICE int pairs_per_position() const { return heads; }
  DEVICE const Worker* worker_list() const { return reinterpret_cast<const Worker*>(header + 1); }
  DEVICE const Merge* merge_list() const { return reinterpret_cast<const Merge*>(worker_list() + workers); }
  DEVICE const Tile* tile_list() const { return reinterpret_cast<const Tile*>(merge_list() + workers); }
  DEVICE int partial_row(int worker, bool begins) const { return (begins ? worker : workers + worker) * ROWS; }
};

struct Arguments {
  TensorMap queries;  // in tiles of [64 columns, 16 pairs, column]
  Call call;
};
