// Small things that all the code around the kernels uses.
#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>

#include "kernels/api.h"

namespace ferrule {

constexpr Index ceil_div(Index size, Index unit) { return (size + unit - 1) / unit; }
constexpr Index round_up(Index size, Index unit) { return ceil_div(size, unit) * unit; }

// Contiguous memory that someone else owns. A flat array has one column.
template <class T>
struct View {
  T* data = nullptr;
  Index num_rows = 0, width = 1;

  Index size() const { return num_rows * width; }
  T* row(Index r) const { return data + r * width; }
  T& operator[](Index i) const { return data[i]; }
};

inline std::string text(const char* part) { return part; }
inline std::string text(Index part) { return std::to_string(part); }

// Python sees a ValueError.
template <class... Parts>
void require(bool holds, Parts... message) {
  if (!holds) throw std::invalid_argument((text(message) + ...));
}

inline void require_size(const char* name, Index size, Index expected) {
  require(size == expected, name, " must be ", expected, ", not ", size);
}

inline void require_within(const char* name, View<const int32_t> values, Index start, Index stop) {
  for (Index i = 0; i < values.size(); ++i) {
    require(start <= values[i] && values[i] < stop, name, " holds ", values[i],
            ", outside the range from ", start, " to ", stop - 1);
  }
}

}  // namespace ferrule
