// One warpgroup holds the queries in registers and turns each span of keys into softmax weights, which replace the
// keys' rotated columns. Two more each sum half of the values' columns, while the first goes on to the next span.
// A `Call` is the kernel's argument, with the results' places and the scales.
#pragma once
#include "mla/absorbed/stages.cuh"

constexpr int THREADS = 32 * (SUMMING_WARPS + SCORING_WARPS);
// ptxas needs 26 registers beside the operands of wgmma, which leaves no room for a producer warp.
constexpr int SUMMING_REGISTERS = 160, SCORING_REGISTERS = 184;
constexpr int WEIGHTS_AT = LATENT / 64 * 1024;  // in each group of 8 keys
constexpr float HEADROOM = 8;  // weights may reach 2^this before a pair's sums are rescaled

// In the 16-byte units of wgmma, and without the block's rank in its cluster.
DEVICE uint32_t chunk_address(const void* p) { return shared_address(p) % (1 << 18) / 16; }
// For wgmma: swizzled lines, with 64 columns every 1,024 bytes and 8 rows every GROUP_BYTES.
DEVICE uint64_t describe(uint32_t address) {
  return uint64_t(1) << 62 | uint64_t(GROUP_BYTES / 16) << 32 | (1024 / 16 << 16) + address;
}

// The same without a swizzle, for matrices of 8 x 8 in the order [8 rows, 8 columns].
DEVICE uint64_t describe_plain(const void* p) { return uint64_t(256 / 16) << 32 | (128 / 16 << 16) + chunk_address(p); }

// The state of one pair across four threads.
struct Softmax {
  float top = NO_SCORE, sum = 0;

  // With a score that has no value, as a power of two.
  DEVICE void begin(float sink) { top = fmaxf(sink, NO_SCORE), sum = sink > NO_SCORE ? 0.25f : 0; }
  // Scores 4 * i and 4 * i + 1 become weights. Gives the factor for what has been summed so far.
  DEVICE float weigh(float* scores, float scale) {
    float best[] = {scores[0], scores[1]};
    UNROLL for (int i = 2; i < 16; i++) best[i % 2] = fmaxf(best[i % 2], scores[i / 2 * 4 + i % 2]);
    float most = fmaxf(best[0], best[1]);
    UNROLL for (int bit = 1; bit < 4; bit *= 2) most = fmaxf(most, __shfl_xor_sync(WARP, most, bit));
    most = __fmul_rn(most, scale);
    const bool rises = most > top + HEADROOM;
    const float factor = rises ? fast_exp2(top - most) : 1;
    top = rises ? most : top, sum = __fmul_rn(sum, factor);
    UNROLL for (int i = 0; i < 16; i++) {
      float& score = scores[i / 2 * 4 + i % 2];
      sum += score = fast_exp2(fmaf(score, scale, -top));
    }
    return factor;
  }
  // Gives the factor from the sums to the result.
  DEVICE float finish(float out_scale) {
    UNROLL for (int bit = 1; bit < 4; bit *= 2) sum += __shfl_xor_sync(WARP, sum, bit);
    return sum == 0 ? 0 : __fdividef(out_scale, sum);
  }
  DEVICE float weight_in_merge() const { return sum == 0 ? NO_SCORE : top + log2f(sum); }
};

// From their stage to registers, and to shared memory what those have no room for.
template <int STEPS, int HELD_STEPS, class Prepare>
DEVICE void take_queries(Ring& shared, int stage, uint32_t (&held)[HELD_STEPS][4], Prepare prepare) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
  const uint8_t* line = shared.stages[stage] + warp * SLOT_BYTES + lane % 16 * 128;
  const auto load = [&](uint32_t (&words)[4], int k) {
    load_matrices(words, line + k / 4 * 2048 + ((k % 4 * 2 + lane / 16) ^ lane % 8) * 16);
  };
  uint32_t rest[STEPS - HELD_STEPS][4] = {};
  if (16 * warp < shared.notes[stage].pairs) {
    UNROLL for (int k = HELD_STEPS; k < STEPS; k++) load(rest[k - HELD_STEPS], k);
    UNROLL for (int k = 0; k < HELD_STEPS; k++) load(held[k], k);
  } else {
    UNROLL for (int i = 0; i < 4 * HELD_STEPS; i++) held[i / 4][i % 4] = 0;
  }
  prepare([&](int k) { return k < HELD_STEPS ? held[k] : rest[k - HELD_STEPS]; });
  UNROLL for (int k = 0; k < STEPS - HELD_STEPS; k++) {
    store_matrices(shared.queries[k] + warp * 512 + lane * 16, rest[k][0], rest[k][2], rest[k][1], rest[k][3]);
  }
  fence_for_async();
  sync_threads(1, 128);
}

template <class Call> DEVICE void score(const Call& c, Ring& shared) {
  constexpr int STEPS = Call::KEY_WIDTH / 16, HELD_STEPS = MOST_HELD_STEPS - Call::ROTATES;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4, pair = 16 * warp + lane / 4;
  for (Turn turn;;) {
    uint32_t held[HELD_STEPS][4];
    shared.landed[turn.stage].wait(turn.parity);
    Softmax softmax[2];
    if constexpr (Call::SINKS) {
      UNROLL for (int i = 0; i < 2; i++) softmax[i].begin(c.sink(shared.notes[turn.stage], pair + 8 * i));
    }
    float2 scales = {c.scale, c.scale};
    take_queries<STEPS>(shared, turn.stage, held, [&](auto step) {
      if constexpr (Call::ROTATES) scales = c.rotate_queries(shared.notes[turn.stage], step);
    });
    arrive_as_warp(shared.scored[turn.stage]);
    turn = turn + 1;

    int kind = Note::QUERIES, row, pairs;
    do {
      float scores[SPAN / 2];
      const uint32_t keys = chunk_address(shared.stages[turn.stage]);
      (FP8_CACHE ? shared.widened : shared.landed)[turn.stage].wait(turn.parity);
      mma_begin();
      UNROLL for (int k = 0; k < STEPS; k++) {
        const uint64_t b = describe(keys + k / 4 * 64 + k % 4 * 2);
        if (k < HELD_STEPS) Mma<SPAN, false>::run(scores, held[k], b, k);
        else Mma<SPAN, false>::run(scores, describe_plain(shared.queries[k - HELD_STEPS]), b, 1);
      }
      mma_commit();
      const Note& note = shared.notes[turn.stage];
      const int offset = note.offset;
      kind = note.kind;
      mma_wait<0>();
      pin(scores);

      if (const int heads = c.pairs_per_position(); offset < (SPAN - 1) * heads) {
        UNROLL for (int half = 0; half < 2; half++) {
          const int reach = offset + pair + 8 * half - lane % 4 * 2 * heads;
          UNROLL for (int i = 0; i < 16; i++) {
            if ((i / 2 * 8 + i % 2) * heads > reach) scores[i / 2 * 4 + 2 * half + i % 2] = -INFINITY;
          }
        }
      }
      const float2 factors = {softmax[0].weigh(scores, scales.x), softmax[1].weigh(scores + 2, scales.y)};
      shared.factors[turn.stage][8 * warp + lane / 4] = factors;
      sync_threads(1, 128);  // all four have read the rotated columns
      uint8_t* line = shared.stages[turn.stage] + (2 * warp + lane / 8 % 2) * GROUP_BYTES + WEIGHTS_AT + lane % 8 * 128;
      UNROLL for (int k = 0; k < SPAN / 16; k++) {
        const float* s = scores + 8 * k;
        store_matrices(line + ((2 * k + lane / 16) ^ lane % 8) * 16, pack_bf16(s[0], s[1]), pack_bf16(s[2], s[3]),
                       pack_bf16(s[4], s[5]), pack_bf16(s[6], s[7]));
      }
      const Turn next = turn + 1;
      row = note.row, pairs = note.pairs;
      if (kind != Note::KEYS) {
        const float2 shares = {softmax[0].finish(c.out_scale), softmax[1].finish(c.out_scale)};
        shared.vacant[next.stage].wait(next.parity ^ 1);
        shared.factors[next.stage][8 * warp + lane / 4] = shares;
      }
      fence_for_async();
      arrive_as_warp(shared.scored[turn.stage]);
      turn = next;
    } while (kind == Note::KEYS);
    UNROLL for (int half = 0; half < 2; half++) {
      if (row < 0 && pair + 8 * half < pairs) c.weights[~row + pair + 8 * half] = softmax[half].weight_in_merge();
    }
    if (kind == Note::LAST_OF_ALL) return;
  }
}

constexpr int COLUMNS = LATENT / 2;  // of a summing warpgroup

// Through the stage after the piece's last, which nobody needs any more, so that whole lines are stored.
template <class Call>
DEVICE void write_result(const Call& c, Ring& shared, int stage, const float* sums, int row, int pairs) {
  constexpr int PITCH = 2 * LATENT + 16;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first = warp % 4 * 16;
  if (first < pairs) {
    const float2 shares = shared.factors[stage][threadIdx.x % 128 / 4];
    uint8_t* line = shared.stages[stage] + (first + lane % 16) * PITCH + warp / 4 * 2 * COLUMNS + lane / 16 * 16;
    UNROLL for (int i = 0; i < COLUMNS / 16; i++) {
      const float* s = sums + 8 * i;
      const auto word = [&](int j, float share) { return pack_bf16(s[j] * share, s[j + 1] * share); };
      store_matrices(line + 32 * i, word(0, shares.x), word(2, shares.y), word(4, shares.x), word(6, shares.y));
    }
    fence_for_async();
  }
  sync_threads(4, 32 * SUMMING_WARPS);
  if constexpr (Call::ROTATES) {
    if (row >= 0) return c.rotate_results(shared.stages[stage], PITCH, row, pairs);
  }
  uint16_t* to = row < 0 ? c.partials + int64_t(~row) * LATENT : c.out + int64_t(row) * LATENT;
  to += lane * 8;
  const uint8_t* from = shared.stages[stage] + lane * 16;
  _Pragma("unroll 2") for (int pair = warp; pair < pairs; pair += SUMMING_WARPS) {
    const uint4 chunks[] = {at<uint4>(from + pair * PITCH), at<uint4>(from + pair * PITCH + 2 * COLUMNS)};
    UNROLL for (int half = 0; half < 2; half++) at<uint4>(to + pair * LATENT + half * COLUMNS) = chunks[half];
  }
}

// Adds one span, and gives its note's kind.
DEVICE int add_values(Ring& shared, Turn turn, int side, float (&sums)[COLUMNS / 2], bool keeps) {
  const Note& note = shared.notes[turn.stage];
  uint8_t* values = shared.stages[turn.stage] + side * (COLUMNS / 64 * 1024);
  if (!FP8_CACHE) {
    shared.landed[turn.stage].wait(turn.parity);
    if (note.keys < SPAN) clear_values(values, note.keys), fence_for_async(), sync_threads(2 + side, 128);
  }
  shared.scored[turn.stage].wait(turn.parity);
  const float2 factors = shared.factors[turn.stage][threadIdx.x % 128 / 4];
  if (keeps && __ballot_sync(WARP, factors.x != 1 || factors.y != 1)) {
    UNROLL for (int i = 0; i < COLUMNS / 2; i++) sums[i] *= i & 2 ? factors.y : factors.x;
  }
  const uint32_t weights = chunk_address(shared.stages[turn.stage]) + WEIGHTS_AT / 16;
  pin(sums);
  mma_begin();
  UNROLL for (int k = 0; k < SPAN / 16; k++) {
    const uint64_t b = describe(chunk_address(values) + k * (SLOT_BYTES / 16));
    Mma<COLUMNS, false, true>::run(sums, describe(weights + 2 * k), b, keeps || k);
  }
  mma_commit();
  const int kind = uniform(note.kind);
  mma_wait<0>();
  pin(sums);
  return kind;
}

// Gives the stage's kind, from that of the stage before.
template <class Widen> DEVICE int widen_stage(Ring& shared, Turn turn, int before, Widen widen_keys) {
  if (before == Note::LAST_OF_ALL) return before;
  int kind = Note::QUERIES;
  if (before != Note::LAST_OF_PIECE) {
    shared.landed[turn.stage].wait(turn.parity);
    kind = uniform(shared.notes[turn.stage].kind);
    widen_keys(shared.stages[turn.stage]);
    fence_for_async();
  }
  arrive_as_warp(shared.widened[turn.stage]);
  return kind;
}

// Once the first two stages are on their way. These warps also keep the ring going: they call `fill` with each further
// turn and whether its stage has been used, and they widen FP8 two stages ahead.
template <class Call, class Fill, class Widen>
DEVICE void sum_values(const Call& c, Ring& shared, int warp, Fill fill, Widen widen_keys) {
  constexpr int NOTHING = -1;  // the kind of the turn before the first, in which the ring is only filled
  int kind = NOTHING, kind_ahead = Note::QUERIES;
  if (FP8_CACHE) arrive_as_warp(shared.widened[0]);
  float sums[COLUMNS / 2];
  for (Turn turn = {STAGES - 1, 1};;) {
    const int row = shared.notes[turn.stage].row, pairs = shared.notes[turn.stage].pairs;
    if (kind != NOTHING) arrive_as_warp(shared.vacant[turn.stage]);
    if (FP8_CACHE && Call::WIDENS_FIRST) kind_ahead = widen_stage(shared, turn + 2, kind_ahead, widen_keys);
    if (kind != Note::LAST_OF_ALL) fill(turn + STAGES, kind != NOTHING);
    if (FP8_CACHE && !Call::WIDENS_FIRST) kind_ahead = widen_stage(shared, turn + 2, kind_ahead, widen_keys);
    turn = turn + 1;
    if (kind == Note::QUERIES || kind == Note::KEYS) {
      kind = add_values(shared, turn, warp / 4, sums, kind == Note::KEYS);
      continue;
    }
    if (kind != Note::LAST_OF_ALL) shared.scored[turn.stage].wait(turn.parity);
    if (kind != NOTHING) write_result(c, shared, turn.stage, sums, row, pairs);
    if (kind == Note::LAST_OF_ALL) return;
    if constexpr (Call::ROTATES) {  // which tells ptxas that their registers were free meanwhile
      UNROLL for (float& sum : sums) sum = 0;
    }
    kind = Note::QUERIES;
  }
}
