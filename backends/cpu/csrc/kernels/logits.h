// The sampler's passes over one row of logits.
#pragma once

#include "functions.h"

namespace ferrule::FERRULE_ISA {

inline void add(const float* x, const float* y, Index size, float* output) {
  for (Index i = 0; i < size; i += kLanes) {
    store(output + i, load(x + i, size - i) + load(y + i, size - i), size - i);
  }
}

// `history` is twice a token's count in the output, plus one if it is in the prompt.
inline void penalize(const float* x, const int32_t* history, Penalties p, Index size,
                     float* output) {
  for (Index i = 0; i < size; i += kLanes) {
    Vec y = load(x + i, size - i);
    Ints seen = load(history + i, size - i);
    y = seen > 0 ? (y > 0.f ? y / p.repetition : y * p.repetition) : y;
    y -= p.frequency * to_float(seen >> 1);
    store(output + i, seen > 1 ? y - p.presence : y, size - i);
  }
}

inline void temper(const float* x, float best, float temperature, Index size, float* output) {
  for (Index i = 0; i < size; i += kLanes) {
    store(output + i, (load(x + i, size - i) - best) / temperature, size - i);
  }
}

inline float maximum(const float* x, Index size) {
  Vec best = splat(-kInfinity), nans = {};
  for (Index i = 0; i < size; i += kLanes) {
    Vec y = load(x + i, size - i, -kInfinity);
    best = max(y, best);
    nans = Vec(Ints(nans) | (y != y));
  }
  return max_of(best) + sum_of(nans);
}

inline Index find_at_least(const float* x, Index start, Index size, float floor) {
  Index i = start;
  while (i + kLanes <= size && !any_at_least(load(x + i), splat(floor))) i += kLanes;
  while (i < size && !(x[i] >= floor)) ++i;
  return i;
}

inline Index count_above(const float* x, Index size, float value) {
  Ints counts = {};
  for (Index i = 0; i < size; i += kLanes) counts -= load(x + i, size - i, -kInfinity) > value;
  Index count = 0;
  for (int lane = 0; lane < kLanes; ++lane) count += counts[lane];
  return count;
}

inline float mass_at_least(const float* x, Index size, float floor, float best) {
  constexpr Index kRun = 64 * kLanes;  // short runs keep tiny terms from being rounded away
  double total = 0;
  for (Index start = 0; start < size; start += kRun) {
    Vec mass = {};
    for (Index i = start; i < min(start + kRun, size); i += kLanes) {
      Vec y = load(x + i, size - i, -kInfinity);
      mass += y >= floor ? exp(y - best) : Vec{};
    }
    total += sum_of(mass);
  }
  return float(total);
}

INLINE Bits scramble(Bits x) {
  x = (x ^ x >> 16) * 0x21F0AAADu;
  x = (x ^ x >> 15) * 0x735A2D97u;
  return x ^ x >> 15;
}

// The largest x + noise among the x at or above `floor`, with the core's Gumbel noise.
//
// The noise is -log(-log1p(-u)), at most -log(u), and the bits of u bound that in turn. Only the
// few tokens whose bound reaches the leader's score need real logarithms.
inline Index draw_at_least(const float* x, Index size, float floor, uint32_t key0, uint32_t key1) {
  constexpr float kLn2 = 0.693147181f, kMargin = 1e-3f;
  Index winner = 0;
  float best = -__FLT_MAX__;
  for (Index i = 0; i < size; i += kLanes) {
    Vec y = load(x + i, size - i, -kInfinity);
    if (!any_at_least(y, splat(floor))) continue;
    Bits bits = scramble(scramble(Bits(lane_numbers()) + (uint32_t(i) + key0)) ^ key1);
    Vec uniform = (to_float(Ints(bits & 0x7FFFFFFF)) + 0.5f) * 0x1p-31f;
    Vec bound =
        y + fma(to_float(Ints(uniform)), splat(-kLn2 * 0x1p-23f), splat(127 * kLn2 + kMargin));
    if (!any_at_least(bound, splat(best))) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!(y[lane] >= floor && bound[lane] >= best)) continue;
      float u = uniform[lane] < 1 ? uniform[lane] : 1 - 0x1p-24f;
      float score = y[lane] - __builtin_logf(-__builtin_log1pf(-u));
      if (score > best) best = score, winner = i + lane;
    }
  }
  return winner;
}

}  // namespace ferrule::FERRULE_ISA
