// What the operations share.
#pragma once

#include <algorithm>

#include "ops.h"

namespace ferrule {

constexpr Index kRowsPerTask = 16;

template <class Body>
void each_row(const Frame& frame, Index num_rows, Body body) {
  frame.machine.team.run(ceil_div(num_rows, kRowsPerTask), [&](Index task, Index) {
    Index stop = std::min((task + 1) * kRowsPerTask, num_rows);
    for (Index row = task * kRowsPerTask; row < stop; ++row) body(row);
  });
}

// The room for a band's operand, of any format.
constexpr Index operand_bytes(Index num_rows, Index in_features) {
  return num_rows * round_up(in_features, kSliceDepth) * sizeof(float);
}

inline void require_shape(const char* name, const View<float>& buffer, Index num_rows,
                          Index width) {
  require(buffer.num_rows == num_rows && buffer.width == width, name, " must be [", num_rows, ", ",
          width, "], not [", buffer.num_rows, ", ", buffer.width, "]");
}

inline const float* or_null(const std::vector<float>& values) {
  return values.empty() ? nullptr : values.data();
}

inline Norm as_norm(const NormWeights& norm) {
  return {or_null(norm.gain), or_null(norm.bias), norm.eps, norm.is_centred};
}

}  // namespace ferrule
