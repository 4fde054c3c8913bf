#include "sampler.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace ferrule {
namespace {

constexpr int32_t kNoToken = -1;

float next_above(float x) { return std::nextafter(x, INFINITY); }

// One thread's work on one row of logits.
struct RowSampler {
  const Kernels& kernels;
  const Sampling& sampling;
  Index seq, size;
  float* scores;  // [size] scratch
  int32_t* ids;   // [size] scratch

  static auto likelier(const float* x) {
    return [x](int32_t a, int32_t b) { return x[a] > x[b] || (x[a] == x[b] && a < b); };
  }

  // Leaves the `k` largest of `x`, which holds no NaN, at the front of `ids`, the least of them
  // last. Each time the candidates are cut back to `k`, the bar for the rest of the scan rises.
  void select(const float* x, Index k) const {
    Index count = 0, capacity = std::min(2 * k + 64, size);
    float bar = -INFINITY;
    auto cut = [&] {
      std::nth_element(ids, ids + k - 1, ids + count, likelier(x));
      count = k;
      bar = next_above(x[ids[k - 1]]);
    };
    for (Index i = 0; (i = kernels.find_at_least(x, i, size, bar)) < size; ++i) {
      ids[count++] = int32_t(i);
      if (count == capacity) cut();
    }
    cut();
  }

  const float* adjust(const float* x, const SamplerState& state) const {
    Index row = sampling.rows[seq];
    if (sampling.has_bias[seq]) {
      kernels.add(x, state.bias.row(row), size, scores);
      x = scores;
    }
    if (sampling.has_penalties[seq]) {
      Penalties penalties = {sampling.repetition_penalty[seq], sampling.frequency_penalty[seq],
                             sampling.presence_penalty[seq]};
      kernels.penalize(x, state.history.row(row), penalties, size, scores);
      x = scores;
    }
    return x;
  }

  // The tokens that stay are all those above some floor. Top-p never finds that floor: if a draw
  // lies below it, so does every token that is no likelier, and the next draw leaves those out.
  Index draw(const float* x, float best) const {
    float temperature = sampling.temperature[seq], top_p = sampling.top_p[seq];
    if (temperature == 0) return kernels.find_at_least(x, 0, size, best);
    temperature = std::min(temperature, FLT_MAX);  // -inf / inf would be NaN
    kernels.temper(x, best, temperature, size, scores);
    float floor = std::log(sampling.min_p[seq]);
    if (Index k = sampling.top_k[seq]; 0 < k && k < size) {
      select(scores, k);
      floor = std::max(floor, scores[ids[k - 1]]);
    }
    float enough = top_p < 1 ? top_p * kernels.mass_at_least(scores, size, floor, 0) : 0;
    for (;;) {
      Index token =
          kernels.draw_at_least(scores, size, floor, sampling.key0[seq], sampling.key1[seq]);
      if (top_p >= 1 || scores[token] == 0) return token;
      floor = next_above(scores[token]);
      if (kernels.mass_at_least(scores, size, floor, 0) < enough) return token;
    }
  }

  void report(const float* raw, Index token, const Samples& samples) const {
    float best = kernels.maximum(raw, size);
    float log_mass = std::log(kernels.mass_at_least(raw, size, -INFINITY, best));
    samples.logprobs[seq] = raw[token] - best - log_mass;
    samples.ranks[seq] = int32_t(kernels.count_above(raw, size, raw[token]) + 1);
    Index k = sampling.num_logprobs[seq];
    if (!k) return;
    select(raw, k);
    std::sort(ids, ids + k, likelier(raw));
    for (Index i = 0; i < k; ++i) {
      samples.top_ids.row(seq)[i] = ids[i];
      samples.top_logprobs.row(seq)[i] = raw[ids[i]] - best - log_mass;
    }
  }

  int32_t sample(const float* raw, const SamplerState& state, const Samples& samples) const {
    const float* x = adjust(raw, state);
    float best = kernels.maximum(x, size);
    if (!std::isfinite(best)) return kNoToken;
    Index token = sampling.targets[seq] < 0 ? draw(x, best) : sampling.targets[seq];
    if (sampling.num_logprobs[seq] >= 0) report(raw, token, samples);
    return int32_t(token);
  }
};

void check(View<const float> logits, const Sampling& s, const SamplerState& state,
           const Samples& samples) {
  Index vocab_size = logits.width, num_rows = state.last_token_ids.size();
  require(vocab_size > 0, "the vocabulary cannot be empty");
  auto require_rows = [](const char* name, Index expected, auto... arrays) {
    (require_size(name, arrays.num_rows, expected), ...);
  };
  require_rows("the length of each setting", logits.num_rows, s.rows, s.targets, s.key0, s.key1,
               s.num_logprobs, s.has_bias, s.has_penalties, s.top_k, s.temperature, s.top_p,
               s.min_p, s.repetition_penalty, s.frequency_penalty, s.presence_penalty);
  require_rows("the length of each result", logits.num_rows, samples.token_ids, samples.logprobs,
               samples.ranks, samples.top_ids, samples.top_logprobs);
  require_rows("the length of each table", num_rows, state.bias, state.history);
  require_size("the width of the logits", vocab_size, state.bias.width);
  require_size("the width of the history", state.history.width, vocab_size);
  require_size("the width of top_logprobs", samples.top_logprobs.width, samples.top_ids.width);
  require_within("rows", s.rows, 0, num_rows);
  require_within("targets", s.targets, -1, vocab_size);
  require_within("num_logprobs", s.num_logprobs, -1,
                 std::min(samples.top_ids.width, vocab_size) + 1);
  for (Index seq = 0; seq < logits.num_rows; ++seq) {
    require(s.temperature[seq] >= 0 && s.top_p[seq] >= 0 && s.min_p[seq] >= 0 && s.min_p[seq] <= 1,
            "row ", seq, " needs temperature >= 0, top_p >= 0 and min_p from 0 to 1");
  }
}

}  // namespace

void sample(Machine& machine, View<const float> logits, const Sampling& sampling,
            const SamplerState& state, const Samples& samples) {
  check(logits, sampling, state, samples);
  std::lock_guard lock(machine.mutex);
  Index size = logits.width;
  Scratch scratch = machine.scratch(size * (sizeof(float) + sizeof(int32_t)));
  machine.team.run(logits.num_rows, [&](Index seq, Index thread) {
    RowSampler row = {machine.kernels,
                      sampling,
                      seq,
                      size,
                      scratch.of<float>(thread),
                      scratch.of<int32_t>(thread) + size};
    samples.token_ids[seq] = row.sample(logits.row(seq), state, samples);
  });
  for (Index seq = 0; seq < logits.num_rows; ++seq) {  // in turn, as many may name the spare row
    int32_t row = sampling.rows[seq], token = std::max(samples.token_ids[seq], 0);
    state.last_token_ids[row] = token;
    if (sampling.has_penalties[seq]) state.history.row(row)[token] += 2;
  }
}

}  // namespace ferrule
