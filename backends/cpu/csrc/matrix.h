// A weight, packed for the matmul kernels. The layout is the same for every instruction set.
#pragma once

#include "machine.h"

namespace ferrule {

struct Matrix {
  // `source` is [out_features, row_bytes], with any blocks as the core lays them out. If gated, its
  // first half is the gates. With `consumes`, its pages go back to the system as they are packed,
  // and its contents are lost. `table` is that of the core's `WeightFormat`.
  Matrix(Machine& machine, const void* source, Format format, Index out_features, Index row_bytes,
         bool is_gated, bool consumes = false, const std::vector<int8_t>& table = {});

  Panels panels;
  std::shared_ptr<char> storage;
};

}  // namespace ferrule
