// Matmuls with a matrix that is read as it lies, for weights that change between steps.
#pragma once

#include "vec.h"

namespace ferrule::FERRULE_ISA {

inline void add_dots(const PlainMatrix& matrix, Index first_row, Index num_rows, const float* x,
                     float* output) {
  constexpr int kRows = 4;  // whose sums hide each other's latency
  Index width = matrix.width, whole = width / kLanes * kLanes, size = matrix.num_rows * width;
  // A row's last vector may run on into the next row, whose finite values meet these zeros.
  Vec tail = load(x + whole, width - whole);
  with_type(matrix.format, [&](auto type) {
    auto* data = static_cast<const decltype(type)*>(matrix.data);
    for (Index row = 0; row < num_rows; row += kRows) {
      Index starts[kRows];
      Vec sums[kRows] = {};
      UNROLLED
      for (int r = 0; r < kRows; ++r) starts[r] = (first_row + min(row + r, num_rows - 1)) * width;
      for (Index i = 0; i < whole; i += kLanes) {
        Vec inputs = load(x + i);
        UNROLLED
        for (int r = 0; r < kRows; ++r) sums[r] = fma(load(data + starts[r] + i), inputs, sums[r]);
      }
      UNROLLED
      for (int r = 0; r < kRows; ++r) {
        Index at = starts[r] + whole;
        if (whole < width) sums[r] = fma(load(data + at, size - at), tail, sums[r]);
        if (row + r < num_rows) output[row + r] += sum_of(sums[r]);
      }
    }
  });
}

}  // namespace ferrule::FERRULE_ISA
