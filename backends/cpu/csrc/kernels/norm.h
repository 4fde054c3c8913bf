// RMS and layer norm.
#pragma once

#include "vec.h"

namespace ferrule::FERRULE_ISA {

// One row's statistics, and its normalised values. Without a gain, there are none.
class Normalizer {
 public:
  INLINE Normalizer(const Norm& norm, const float* x, Index size) : norm_(norm), x_(x) {
    if (!norm.gain) return;
    if (norm.is_centred) mean_ = average(size, [](Vec y, Vec sum) INLINED { return sum + y; });
    float variance = average(size, [](Vec y, Vec sum) INLINED { return fma(y, y, sum); });
    scale_ = 1 / __builtin_sqrtf(variance + norm.eps);
  }

  // Lanes past `count` are zero.
  INLINE Vec at(Index i, Index count) const {
    Vec y = (load(x_ + i, count) - mean_) * scale_ * load(norm_.gain + i, count);
    return norm_.bias ? y + load(norm_.bias + i, count) : y;
  }

 private:
  // Of terms of the centred row, in four chains that hide each other's latency.
  template <class Add>
  INLINE float average(Index size, Add add) const {
    Vec sums[4] = {};
    Index i = 0;
    for (; i + 4 * kLanes <= size; i += 4 * kLanes) {
      UNROLLED
      for (int v = 0; v < 4; ++v) sums[v] = add(load(x_ + i + v * kLanes) - mean_, sums[v]);
    }
    for (; i < size; i += kLanes) sums[0] = add(load(x_ + i, size - i, mean_) - mean_, sums[0]);
    return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3])) / float(size);
  }

  const Norm norm_;
  const float* x_;
  float mean_ = 0, scale_ = 1;
};

// Calls `emit(i, vector)` along the normalised row. Lanes past its end are zero.
template <class Emit>
INLINE void each_normalized(const Norm& norm, const float* x, Index size, Emit emit) {
  Normalizer normalizer(norm, x, size);
  for (Index i = 0; i < size; i += kLanes) {
    emit(i, norm.gain ? normalizer.at(i, size - i) : load(x + i, size - i));
  }
}

inline void normalize(const Norm& norm, const float* input, Index size, float* output) {
  each_normalized(norm, input, size, [&](Index i, Vec y) { store(output + i, y, size - i); });
}

}  // namespace ferrule::FERRULE_ISA
