// A weight, packed for the matmul kernels. The layout is the same for every instruction set.
#pragma once

#include "machine.h"

namespace ferrule {

struct Matrix {
  // `source` is [out_features, row_bytes], with any blocks as GGUF stores them. If gated, its first
  // half is the gates. With `consumes`, its pages go back to the system as they are packed, and its
  // contents are lost.
  Matrix(Machine& machine, const void* source, Format format, Index out_features, Index row_bytes,
         bool is_gated, bool consumes = false);

  Panels panels;
  std::shared_ptr<char> storage;
};

}  // namespace ferrule
