// Draws again for the rows that have sampling settings, and finds logprobs. A cluster takes a row, and ends at once if
// that asks for neither. kernels/sampling/state.py explains the operands, and twins.py beside it is the definition.
#include "sampling/row.cuh"

constexpr int NO_TOKEN = -1, NONE_ALLOWED = -2;
constexpr int BANNED = 1, HELD = 2, IN_PROMPT = 4, DRAWN_ONCE = 8;
constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

struct Settings {
  double temperature, top_k, top_p, min_p_gap, repetition, frequency, presence, held_until, marked, biases, bad_words;
};

struct Call {
  const uint16_t* logits;
  const uint64_t* keys;
  const int *slots, *tops, *positions, *mask_rows;
  const uint32_t* masks;
  const Settings* settings;
  int* marks;
  const int* bias_tokens;
  const float* bias_amounts;
  const int* bad_words;
  int *recent, *tokens, *sampled;
  float* scores;
  int rows, vocab, stride, marks_stride, most_biases, most_words, word_length, most_top;
};

// From a logit to its logprob.
struct Normaliser {
  float peak, log_mass;
  DEVICE float operator()(float x) const { return x - peak - log_mass; }
};

// Also writes the `count` likeliest tokens with their logprobs.
DEVICE Normaliser score(Row& row, const Call& call, int count, float* out) {
  uint64_t mine = 0;
  const auto find_next = [&](uint64_t below) {
    mine = 0;
    row.each([&](float x, int token) {
      if (const uint64_t found = entry(x, token); found < below) mine = max(mine, found);
    });
  };
  find_next(~0ull);
  uint64_t best = row.greatest(mine);
  const float peak = value_of(best);
  float mass = 0;
  row.each([&](float x, int) { mass += fast_exp2((x - peak) * LOG2_E); });
  const Normaliser logprob{peak, logf(row.sum(mass))};
  for (int place = 0; place < count; place++) {
    if (place) best = row.greatest(mine);
    if (mine == best) {
      out[1 + place] = logprob(value_of(best));
      out[1 + call.most_top + place] = min(token_of(best), call.vocab - 1);  // a NaN may rank below the padding
      find_next(best);
    }
  }
  return logprob;
}

DEVICE void apply_marks(Row& row, const Call& call, const Settings& settings, int64_t slot, int position) {
  const int* marks = call.marks + slot * call.marks_stride + row.first;
  const int forbidden = position < settings.held_until ? BANNED | HELD : BANNED;
  const float repetition = settings.repetition, frequency = settings.frequency, presence = settings.presence;
  const auto apply = [&](int mark, float& x) {
    if (mark >= IN_PROMPT) x = x > 0 ? x / repetition : __fmul_rn(x, repetition);
    if (mark >= DRAWN_ONCE) x -= __fmul_rn(mark / DRAWN_ONCE, frequency) + presence;
    if (mark & forbidden) x = -INFINITY;
  };
  constexpr int DEPTH = 5;  // loads in flight
  const int end = min(row.share, call.vocab - row.first);
  for (int start = 4 * threadIdx.x; start < end; start += 4 * THREADS * DEPTH) {
    int4 loaded[DEPTH];
    UNROLL for (int j = 0; j < DEPTH; j++) {
      const int i = start + 4 * THREADS * j;
      loaded[j] = i < end ? at<int4>(marks + i) : int4{};
    }
    UNROLL for (int j = 0; j < DEPTH; j++) {
      if (const auto [a, b, c, d] = loaded[j]; a | b | c | d) {
        float4& four = at<float4>(row.values + start + 4 * THREADS * j);
        apply(a, four.x), apply(b, four.y), apply(c, four.z), apply(d, four.w);
      }
    }
  }
}

DEVICE void apply_mask(Row& row, const uint32_t* mask, int vocab) {
  row.each([&](float, int token) {
    if (token < vocab && !(mask[token / 32] >> token % 32 & 1)) row.values[token - row.first] = -INFINITY;
  });
}

DEVICE void add_biases(Row& row, const Call& call, int64_t slot, int count) {
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += THREADS) {
    const int token = call.bias_tokens[slot * call.most_biases + i];
    if (row.holds(token)) row.values[token - row.first] += call.bias_amounts[slot * call.most_biases + i];
  }
  __syncthreads();
}

DEVICE void ban_words(Row& row, const Call& call, int64_t slot, int count, int position) {
  const int length = call.word_length;
  const int* recent = call.recent + slot * length;
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += THREADS) {
    const int* word = call.bad_words + (slot * call.most_words + i) * length;
    bool banned = row.holds(word[0]);
    for (int back = 1; banned && back < length && word[back] >= 0; back++) {
      banned = word[back] == recent[(position + length - back) % length];
    }
    if (banned) row.values[word[0] - row.first] = -INFINITY;
  }
  __syncthreads();
}

DEVICE uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x85EBCA6Bu;
  x = (x ^ x >> 13) * 0xC2B2AE35u;
  return x ^ x >> 16;
}

// The logarithm of an exponential variate: minus the noise of kernels/sampling/gumbel.py.
DEVICE float log_exponential(uint64_t key, int token) {
  const uint32_t bits = mix(mix(token ^ uint32_t(key)) + uint32_t(key >> 32));
  const float u = fminf((float(bits) + 0.5f) * 0x1p-32f, 0.99999994f);
  const float series = u * (1 + u * (0.5f + u * 0.33333334f));
  return LN_2 * fast_log2(u < 0.01f ? series : -LN_2 * fast_log2(1 - u));
}

// By the Gumbel-max rule, among the values of at least `floor`.
DEVICE int draw_from(Row& row, float floor, float own_peak, float temperature, uint64_t key) {
  float best = -INFINITY;
  int chosen = 0;
  if (own_peak >= floor) {
    row.each([&](float x, int token) {
      if (x < floor) return;
      if (temperature > 0) x -= temperature * log_exponential(key, token);
      if (x > best) best = x, chosen = token;
    });
  }
  return token_of(row.greatest(entry(best, chosen)));
}

// Top-p needs no threshold. A token is in the nucleus if those above it hold less than p of the mass. If the drawn one
// is not, the nucleus lies wholly above it, so draw among those with the same noise. That takes 1 + ln(1 / p) rounds.
DEVICE int draw(Row& row, const Settings& settings, uint64_t key) {
  const float own_peak = row.own_peak(), peak = value_of(row.greatest(entry(own_peak, 0)));
  if (fabsf(peak) == INFINITY) return peak < 0 ? NONE_ALLOWED : NO_TOKEN;
  const float temperature = settings.temperature;
  float top_k = -FLT_MAX;
  if (settings.top_k) {
    const int bytes = settings.marked || settings.biases ? 4 : 2;  // two tell bfloat16 values apart
    top_k = fmaxf(top_k, row.kth_largest(settings.top_k, own_peak, bytes));
  }
  float floor = fmaxf(top_k, __double2float_ru(peak + settings.min_p_gap));
  const double p = settings.top_p;
  const float scale = LOG2_E / temperature;
  while (true) {
    const int token = draw_from(row, floor, own_peak, temperature, key);
    if (p >= 1) return token;
    const float drawn = row.fetch(token);
    float above = 0, rest = 0;
    if (own_peak >= top_k) {
      row.each([&](float x, int) {
        const float weight = x >= top_k ? fast_exp2((x - peak) * scale) : 0;
        if (x > drawn) above += weight;
        else rest += weight;
      });
    }
    if (row.sum((1 - p) * above - p * rest) < 0 || drawn >= peak) return token;
    floor = nextafterf(drawn, INFINITY);
  }
}

KERNEL(THREADS, 2) refine(ARGUMENT Call call) {
  const int index = blockIdx.x / BLOCKS;
  const bool leader = blockIdx.x % BLOCKS == 0 && threadIdx.x == 0;
  await_previous_kernel();
  const int64_t slot = call.slots[index];
  const int tops = call.tops[index];
  int token = call.tokens[index];
  if ((slot || tops) && token >= 0) {
    const uint16_t* logits = call.logits + int64_t(index) * call.stride;
    float* scores = call.scores + index * (1 + 2 * call.most_top);
    const Settings& settings = call.settings[slot];
    const int position = call.positions[index], mask_row = call.mask_rows[index];
    Row row(logits, call.vocab);
    const Normaliser logprob = tops ? score(row, call, tops - 1, scores) : Normaliser{};
    if (slot) {
      if (settings.marked) apply_marks(row, call, settings, slot, position);
      if (mask_row) apply_mask(row, call.masks + (mask_row - 1) * ceil_div(call.vocab, 32), call.vocab);
      if (settings.biases) add_biases(row, call, slot, settings.biases);
      if (settings.bad_words) ban_words(row, call, slot, settings.bad_words, position);
      token = draw(row, settings, call.keys[index]);
    }
    if (leader && token >= 0) {
      if (tops) scores[0] = logprob(__uint_as_float(uint32_t(logits[token]) << 16));
      if (slot && settings.marked) call.marks[slot * call.marks_stride + token] += DRAWN_ONCE;
      if (slot) call.recent[slot * call.word_length + position % call.word_length] = token;
    }
    if (leader) call.tokens[index] = token;
  }
  if (leader && call.sampled) call.sampled[index] = max(token, 0);
}

extern "C" const char* moray_ready() { return ready(refine, SHARED_LIMIT); }

extern "C" const char* moray_refine(const Call* call, void* stream) {
  const int bytes = sizeof(Scratch) + 4 * share_of(call->vocab);
  if (bytes > SHARED_LIMIT) return "a row of logits does not fit the shared memory of a cluster";
  return launch(refine, {call->rows * BLOCKS, THREADS, bytes, BLOCKS}, stream, *call);
}
