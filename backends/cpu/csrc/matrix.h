// A weight, packed for the product kernels. The layout is the same for every instruction set.
#pragma once

#include "machine.h"

namespace ferrule {

struct Matrix {
  // `source` is [out_features, in_features]. If gated, its first half is the gates.
  Matrix(Machine& machine, const void* source, Format format, Index out_features, Index in_features,
         bool is_gated);

  Panels panels;
  std::shared_ptr<char> storage;
};

}  // namespace ferrule
