// The inner loop of both GEMM kernels: weights are wgmma's 64-row operand, and tokens its N dimension.
//
// A *step* is 128 bytes of each token's row. A *unit* is what 64 rows of weights hold for one step, laid out by
// kernels/moe/packing.py so that one bulk copy fetches it ready for use.
#pragma once
#include <moe/bf16.cuh>

#include "common.cuh"

enum Weights { BF16, FP8, MXFP4, NVFP4, INT4 };
constexpr Weights WEIGHTS = MORAY_WEIGHTS;
constexpr bool FP8_INPUT = MORAY_FP8_INPUT;
constexpr int STEP_GROUPS = MORAY_STEP_GROUPS;                // of INT4, each with a bfloat16 scale
constexpr bool ZERO_POINTS = MORAY_ZERO_POINTS;
constexpr bool UNPACKED = WEIGHTS != BF16 && WEIGHTS != FP8;  // the weights go through registers
constexpr bool BLOCK_SCALED = WEIGHTS == FP8;                 // each step's product has scales of its own
constexpr int STEP_COLS = FP8_INPUT ? 128 : 64;
constexpr int CODE_BYTES = UNPACKED ? 32 * STEP_COLS : 64 * 128;
constexpr int SCALE_BYTES = !UNPACKED ? 0 : WEIGHTS == INT4 ? 128 * STEP_GROUPS
    : 64 * STEP_COLS / (WEIGHTS == MXFP4 ? 32 : 16);
constexpr int UNIT_BYTES = CODE_BYTES + SCALE_BYTES + ZERO_POINTS * 32 * STEP_GROUPS;

// Rows come in bands of 128, each two tiles of 64. Gate and up alternate row by row.
struct Matrix {
  const uint8_t* units;  // [slots][bands][2][steps][UNIT_BYTES]
  const float* scales;   // [slots][bands][steps][even rows, odd rows], when BLOCK_SCALED
  const float* affine;   // [slots][bands][scale, bias][128], or null
  int rows, cols, bands, steps;

  DEVICE const uint8_t* unit(int slot, int tile, int step) const {
    return units + ((int64_t(slot) * bands * 2 + tile) * steps + step) * UNIT_BYTES;
  }
};

// min(gate, clamp) * sigmoid(slope * that) * (clip(up, clamp) + offset)
struct Activation {
  float clamp, slope, offset;

  DEVICE float operator()(float gate, float up) const {
    const float half = 0.5f * min_or_nan(gate, clamp);
    return fmaf(half, fast_tanh(slope * half), half) * (offset - min_or_nan(-min_or_nan(up, clamp), clamp));
  }
};

// The same bits for no clamp, a slope of 1 and no offset, in half the instructions.
DEVICE float swiglu(float gate, float up) {
  const float half = 0.5f * gate;
  return fmaf(half, fast_tanh(half), half) * up;
}

// Unpacking is bound by the unit that shifts and masks. Numbers that the compiler cannot see move left shifts to the
// multiplier.
struct Shifts {
  uint32_t two = 2, eight = 8, sixteen = 16, sixty_four = 64;
};

// Row `pair` of `out` is row `pair / fan_out` of `x`, times `factors[pair]`, through the matrix of the pair's slot.
struct Gemm {
  Matrix w;
  const uint8_t* x;       // bfloat16, or e4m3 when there are scales
  const float* x_scales;  // [rows][grouped_scales ? steps : 1], or the first GEMM's `out_scales`
  const float* factors;   // or null
  uint16_t* out;          // [pairs][gated ? w.rows / 2 : w.rows]
  int fan_out;
  bool grouped_scales, gated;
  Activation activation;
  float* out_scales;      // when given, `out` is e4m3 with a scale for every 128 columns
  Shifts shifts;
};

// From one row of `out_scales` to the next, which keeps them aligned for copies of 16 bytes.
__host__ __device__ constexpr int scale_stride(int cols) { return round_up(ceil_div(cols, 128), 4); }

// Rows of 128 bytes in groups of eight, their 16-byte chunks swizzled.
DEVICE uint64_t swizzled_tile(const void* p) { return shared_address(p) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62; }
// One plain row. The other seven that wgmma reads overlap it, and their results are ignored.
DEVICE uint64_t single_row(const void* p) { return shared_address(p) >> 4 | 1ull << 16 | 1ull << 32; }

// For NVFP4 on the FP8 cores: the eight magnitudes under each e4m3 scale, over 8.
DEVICE void fill_magnitudes(uint2* table, int code) {
  if constexpr (WEIGHTS == NVFP4 && FP8_INPUT) {
    const float s = code < 8 ? code * 0x1p-12f : __uint_as_float((code << 20) + (117 << 23));
    table[code] = {pack_e4m3(0, 0.5f * s) | pack_e4m3(s, 1.5f * s) << 16,
                   pack_e4m3(2 * s, 3 * s) | pack_e4m3(4 * s, 6 * s) << 16};
  }
}

// One thread's share of a 4-bit unit: of rows r and r + 8, for each of a step's four wgmmas.
struct Packed {
  uint32_t codes[CODE_BYTES / 512], scales[UNPACKED ? SCALE_BYTES / 128 : 1], zeros;

  DEVICE void read(const uint8_t* unit) {
    const int thread = threadIdx.x % 128;
    UNROLL for (int i = 0; i < CODE_BYTES / 2048; i++) read_words<4>(codes + 4 * i, unit + 2048 * i + 16 * thread);
    read_words<sizeof(scales) / 4>(scales, unit + CODE_BYTES + sizeof(scales) * (thread / 4));
    if constexpr (ZERO_POINTS) {
      const uint8_t* from = unit + CODE_BYTES + SCALE_BYTES + STEP_GROUPS * (thread / 4);
      zeros = STEP_GROUPS == 2 ? at<uint16_t>(from) : *from;
    }
  }

  template <int COUNT> static DEVICE void read_words(uint32_t* to, const uint8_t* from) {
    struct alignas(4 * COUNT) Words { uint32_t word[COUNT]; };
    const Words words = at<Words>(from);
    UNROLL for (int i = 0; i < COUNT; i++) to[i] = words.word[i];
  }

  DEVICE void to_bf16(uint32_t (&a)[16], const Shifts& by) const {
    if constexpr (WEIGHTS == INT4) from_integers(a);
    else from_e2m1(a, by);
  }

  // The lowest byte of a bfloat16 counts in steps of 2 ** -133, so a mask makes a number of either nibble: the low one
  // for row r, and the high one for row r + 8. A weight is rounded once, since 8 times a scale is exact.
  DEVICE void from_integers(uint32_t (&a)[16]) const {
    constexpr uint32_t LOW = 0x000f000f, HIGH = 0x00f000f0, MINUS_EIGHTS = 0x80808008;
    UNROLL for (int j = 0; j < 4; j++) {
      const int group = j * STEP_GROUPS / 4;
      const uint32_t scale = scales[group];
      UNROLL for (int far = 0; far < 2; far++) {
        const uint32_t w = codes[j] >> 8 * far;
        uint32_t* to = a + 4 * j + 2 * far;
        if constexpr (ZERO_POINTS) {
          const uint32_t zero = permute_bytes(zeros, 0, 0x4040 + 0x0101 * group);
          to[0] = scale_pair<0>(subtract_pairs(w & LOW, zero & LOW), scale);
          to[1] = scale_pair<1>(subtract_pairs(w & HIGH, zero & HIGH), scale);
        } else {
          const uint32_t offset = multiply_pairs(scale, MINUS_EIGHTS);
          to[0] = scale_and_shift_pair<0>(w & LOW, scale, offset);
          to[1] = scale_and_shift_pair<1>(w & HIGH, scale, offset);
        }
      }
    }
  }

  // A code's bits sit where bfloat16 has its sign and its smallest values; the scale carries 2 ** 126 to make up.
  DEVICE void from_e2m1(uint32_t (&a)[16], const Shifts& by) const {
    constexpr uint32_t BITS = 0x81c081c0;
    UNROLL for (int j = 0; j < 4; j++) {
      uint32_t scale;
      if constexpr (WEIGHTS == MXFP4) scale = j < 2 ? (scales[0] & 0x00ff00ff) << 7 : (scales[0] & 0xff00ff00) >> 1;
      else scale = and_or(j % 2 ? scales[j / 2] >> 4 : scales[j / 2] << 4, 0x0ff00ff0, 0x70007000);
      const uint32_t w = codes[j];
      const uint32_t last = and_or(w >> 5, 0x01000100, and_or(w >> 4, 0x00c000c0, w * by.two & 0x80008000));
      a[4 * j] = scale_pair<0>(w & BITS, scale);
      a[4 * j + 1] = scale_pair<1>(w * by.eight & BITS, scale);
      a[4 * j + 2] = scale_pair<0>(w * by.sixty_four & BITS, scale);
      a[4 * j + 3] = scale_pair<1>(last, scale);
    }
  }

  // A code's magnitude picks one of eight bytes that already include the scale.
  DEVICE void to_e4m3(uint32_t (&a)[16], const Shifts& by, const uint2* magnitudes) const {
    UNROLL for (int i = 0; i < 8; i++) {
      uint2 first, second;
      if constexpr (WEIGHTS == MXFP4) {
        // With two blocks an SM, a dot product picks the byte on a unit that has less to do.
        const uint32_t exponent = MORAY_OCCUPANCY == 2 ? __dp4a(scales[i / 4], 1u << 8 * (i % 4), 0u)
                                                       : permute_bytes(scales[i / 4], 0, 0x4440 + i % 4);
        first = second = {exponent * 0x08080800 + 0x0c080000, exponent * 0x08080808 + 0x1c181410};
      } else {
        first = magnitudes[scales[i / 2] >> (i % 2 * 8) & 127];
        second = magnitudes[scales[i / 2] >> (i % 2 * 8 + 16) & 127];
      }
      const uint32_t w = codes[i], picks = w & 0x77777777;
      a[i / 2 * 4 + i % 2] = and_or(w, 0x80808080, permute_bytes(first.x, first.y, picks));
      a[i / 2 * 4 + i % 2 + 2] = and_or(w * by.sixteen, 0x80808080, permute_bytes(second.x, second.y, picks >> 16));
    }
  }
};

// Where one thread stands in a ring of stages.
struct Ring {
  Barrier *full, *empty;
  int stages, stage = 0, lap = 0;

  DEVICE void advance() {
    if (++stage == stages) stage = 0, lap ^= 1;
  }
  DEVICE void await_room() const { empty[stage].wait(lap ^ 1); }
  DEVICE void await_data() const { full[stage].wait(lap); }
};

// A warp hands a stage back, if there is one.
DEVICE void release(const Ring& ring, int stage) {
  __syncwarp();
  if (stage >= 0 && threadIdx.x % 32 == 0) ring.empty[stage].arrive();
}

// What one warpgroup multiplies in one stage.
struct Operands {
  const uint8_t *units, *tokens;
  const float *token_scales, *row_scales;  // one and two a step, when BLOCK_SCALED
};

// With few tokens, wgmma takes 16-bit weights from registers more slowly than memory delivers them as 4-bit ones.
__host__ __device__ constexpr bool warp_mma_takes(int tokens) { return UNPACKED && !FP8_INPUT && tokens <= 32; }

// Multiplies TILES tiles of weights with N tokens. `Tile` gives TILES, the steps in a full stage (STEPS), and the
// distance from one step's tokens to the next (STEP_BYTES).
template <int N, class Tile> struct Multiplier {
  static constexpr int TILES = Tile::TILES;
  static constexpr bool ONE_ROW = Tile::STEP_BYTES == 128, BY_WARP = warp_mma_takes(N);
  float (&sums)[TILES][N / 2];
  Ring& ring;
  const Shifts& by;
  const uint2* magnitudes;
  int busy = -1;  // the stage before, which the tensor cores may still be reading
  uint32_t a[2][16];

  // `find(step)` gives the operands of the ring's present stage. Steps left over at the end get a stage each.
  template <class Find> DEVICE void run(int steps, Find find) {
    constexpr int STEPS = Tile::STEPS;
    int step = 0;
    if constexpr (STEPS > 1) {
      _Pragma("unroll 1") for (; step + STEPS <= steps; step += STEPS) stage<STEPS>(find(step)), drain();
      _Pragma("unroll 1") for (; step < steps; step++) stage<1>(find(step)), drain();
    } else {
      // This loop waits for registers of the stage before. Were there none at first, ptxas would keep them alive
      // from the kernel's start, run out, and make every wgmma synchronous.
      if constexpr (UNPACKED && !BY_WARP) stage<1>(find(step++));
      _Pragma("unroll 1") for (; step < steps; step++) stage<1>(find(step));
      drain();
    }
  }

  DEVICE void drain() {
    if constexpr (BLOCK_SCALED || BY_WARP) return;
    mma_wait<0>();
    release(ring, busy);
    busy = -1;
    UNROLL for (int tile = 0; tile < TILES; tile++) {
      UNROLL for (int i = 0; i < N / 2; i++) pin(sums[tile][i]);
    }
  }

  template <int STEPS> DEVICE void stage(const Operands& in) {
    ring.await_data();
    if constexpr (BLOCK_SCALED) {
      scale_and_add<STEPS>(in);
    } else if constexpr (BY_WARP) {
      accumulate_by_warp<STEPS>(in);
    } else {
      accumulate<STEPS * TILES>(in);
      busy = ring.stage;
    }
    ring.advance();
  }

  static DEVICE const uint8_t* weights(const Operands& in, int unit) {
    return in.units + (unit % TILES * Tile::STEPS + unit / TILES) * UNIT_BYTES;
  }
  static DEVICE uint64_t tokens(const Operands& in, int unit) {
    return (ONE_ROW ? single_row(in.tokens) : swizzled_tile(in.tokens)) + unit / TILES * (Tile::STEP_BYTES / 16);
  }

  // One unit is unpacked while the one before is multiplied.
  template <int UNITS> DEVICE void accumulate(const Operands& in) {
    Packed packed[UNITS];
    if constexpr (UNPACKED) packed[0].read(weights(in, 0));
    UNROLL for (int unit = 0; unit < UNITS; unit++) {
      if constexpr (UNPACKED) {
        if (unit + 1 < UNITS) packed[unit + 1].read(weights(in, unit + 1));
      }
      if (UNPACKED || unit > 0) mma_wait<1>();
      if (unit == 1) release(ring, busy);
      if constexpr (UNPACKED) {
        if constexpr (FP8_INPUT) packed[unit].to_e4m3(a[unit % 2], by, magnitudes);
        else packed[unit].to_bf16(a[unit % 2], by);
        UNROLL for (int i = 0; i < 16; i++) pin(a[unit % 2][i]);
      }
      mma_begin();
      UNROLL for (int j = 0; j < 4; j++) {
        const uint64_t b = tokens(in, unit) + 2 * j;
        if constexpr (UNPACKED) Mma<N, FP8_INPUT>::run(sums[unit % TILES], a[unit % 2] + 4 * j, b, 1);
        else Mma<N, FP8_INPUT>::run(sums[unit % TILES], swizzled_tile(weights(in, unit)) + 2 * j, b, 1);
      }
      mma_commit();
    }
  }

  // mma.sync has wgmma's layouts for weights and sums, one warp at a time.
  template <int STEPS> DEVICE void accumulate_by_warp(const Operands& in) {
    const int line = threadIdx.x % 8, chunk = threadIdx.x % 32 / 8;
    Packed packed[STEPS * TILES];
    uint32_t b[STEPS][N / 8][2][4];
    UNROLL for (int unit = 0; unit < STEPS * TILES; unit++) packed[unit].read(weights(in, unit));
    UNROLL for (int step = 0; step < STEPS; step++) {
      UNROLL for (int i = 0; i < N / 4; i++) {
        const int place = ONE_ROW ? (i % 2 * 4 + chunk) * 16
            : (i / 2 * 8 + line) * 128 + ((i % 2 * 4 + chunk) ^ line) * 16;
        load_matrices(b[step][i / 2][i % 2], in.tokens + step * Tile::STEP_BYTES + place);
      }
      if (step == STEPS - 1) release(ring, ring.stage);
      UNROLL for (int tile = 0; tile < TILES; tile++) {
        uint32_t w[16];
        packed[step * TILES + tile].to_bf16(w, by);
        UNROLL for (int j = 0; j < 4; j++) {
          UNROLL for (int n = 0; n < N / 8; n++) {
            const uint32_t* pair = b[step][n][j / 2] + j % 2 * 2;
            warp_mma(sums[tile] + 4 * n, w[4 * j], w[4 * j + 1], w[4 * j + 2], w[4 * j + 3], pair[0], pair[1]);
          }
        }
      }
    }
  }

  // For one row. csrc/moe/scaled.cuh has the same for many.
  template <int STEPS> DEVICE void scale_and_add(const Operands& in) {
    float parts[STEPS][4];
    mma_begin();
    UNROLL for (int j = 0; j < 4; j++) {
      UNROLL for (int i = 0; i < STEPS; i++) {
        Mma<8, true>::run(parts[i], swizzled_tile(weights(in, i)) + 2 * j, tokens(in, i) + 2 * j, j);
      }
    }
    mma_commit();
    mma_wait<0>();
    release(ring, ring.stage);
    UNROLL for (int i = 0; i < STEPS; i++) {
      UNROLL for (int k = 0; k < 4; k++) pin(parts[i][k]);
      sums[0][0] = fmaf(parts[i][0], in.row_scales[2 * i] * in.token_scales[i], sums[0][0]);
      sums[0][2] = fmaf(parts[i][2], in.row_scales[2 * i + 1] * in.token_scales[i], sums[0][2]);
    }
  }
};
