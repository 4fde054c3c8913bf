// RMS and layer norm.
#pragma once

#include "vec.h"

namespace ferrule::FERRULE_ISA {

// Calls `emit(i, vector)` along the normalised row. Lanes past its end are zero.
template <class Emit>
INLINE void each_normalized(const Norm& norm, const float* x, Index size, Emit emit) {
  if (!norm.gain) {
    for (Index i = 0; i < size; i += kLanes) emit(i, load(x + i, size - i));
    return;
  }
  float mean = 0;
  if (norm.is_centred) {
    Vec sum = {};
    for (Index i = 0; i < size; i += kLanes) sum += load(x + i, size - i);
    mean = sum_of(sum) / float(size);
  }
  Vec squares = {};
  for (Index i = 0; i < size; i += kLanes) {
    Vec centred = load(x + i, size - i, mean) - mean;
    squares = fma(centred, centred, squares);
  }
  float scale = 1 / __builtin_sqrtf(sum_of(squares) / float(size) + norm.eps);
  for (Index i = 0; i < size; i += kLanes) {
    Vec y = (load(x + i, size - i) - mean) * scale * load(norm.gain + i, size - i);
    emit(i, norm.bias ? y + load(norm.bias + i, size - i) : y);
  }
}

inline void normalize(const Norm& norm, const float* input, Index size, float* output) {
  each_normalized(norm, input, size, [&](Index i, Vec y) { store(output + i, y, size - i); });
}

}  // namespace ferrule::FERRULE_ISA
