// Element-wise passes over a row, which may be in place.
#pragma once

#include "functions.h"

namespace ferrule::FERRULE_ISA {

inline void scale_and_add(const float* x, float factor, const float* y, Index size, float* output) {
  for (Index i = 0; i < size; i += kLanes) {
    Vec term = load(x + i, size - i) * factor;
    store(output + i, y ? term + load(y + i, size - i) : term, size - i);
  }
}

inline void soft_cap(const float* x, float cap, Index size, float* output) {
  for (Index i = 0; i < size; i += kLanes) {
    store(output + i, cap * tanh(load(x + i, size - i) / cap), size - i);
  }
}

}  // namespace ferrule::FERRULE_ISA
