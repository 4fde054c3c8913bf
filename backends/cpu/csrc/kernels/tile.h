// The register tile behind every matmul, attention's two included.
//
// Lanes run across outputs, never along a sum. Each output is therefore one chain of
// multiply-adds in the order of its inputs, whatever the tile's shape: a row gets the same bits
// from the one-row kernel as from the many-row kernel, on any thread.
#pragma once

#include "vec.h"

namespace ferrule::FERRULE_ISA {

// Few rows take wider tiles, to have enough chains in flight.
constexpr int tile_vecs(int rows) { return 2 * rows <= kTileRows ? 4 : 2; }

template <int Rows, int Vecs, class V = Vec>
struct Tile {
  V sums[Rows][Vecs];

  INLINE Tile() {
    each([&](int r, int v) { sums[r][v] = V{}; });
  }

  template <class Body>
  INLINE void each(Body body) {
    UNROLLED
    for (int r = 0; r < Rows; ++r) {
      UNROLLED
      for (int v = 0; v < Vecs; ++v) body(r, v);
    }
  }

  // sums[r][v] = combine(left(r), right(v), sums[r][v]). The shorter side waits in registers.
  template <class Left, class Right, class Combine>
  INLINE void add(Left left, Right right, Combine combine) {
    constexpr bool kHoldsRows = Rows < Vecs;
    constexpr int kNumHeld = min(Rows, Vecs), kNumPassing = max(Rows, Vecs);
    V held[kNumHeld];
    UNROLLED
    for (int i = 0; i < kNumHeld; ++i) held[i] = kHoldsRows ? left(i) : right(i);
    UNROLLED
    for (int j = 0; j < kNumPassing; ++j) {
      V passing = kHoldsRows ? right(j) : left(j);
      UNROLLED
      for (int i = 0; i < kNumHeld; ++i) {
        V& sum = kHoldsRows ? sums[i][j] : sums[j][i];
        sum = kHoldsRows ? combine(held[i], passing, sum) : combine(passing, held[i], sum);
      }
    }
  }

  // sums[r][v] += x[r * stride] * right(v)
  template <class Right>
  INLINE void add(const float* x, Index stride, Right right) {
    add([=](int r) { return splat(x[r * stride]); }, right,
        [](Vec a, Vec b, Vec c) { return fma(a, b, c); });
  }
};

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls `body` with each `Count` below N.
template <int N, class Body>
INLINE void repeat(Body body) {
  if constexpr (N > 1) repeat<N - 1>(body);
  body(Count<N - 1>{});
}

// Calls `body` with `min(rows, Rows)` as a `Count`.
template <int Rows = kTileRows, class Body>
INLINE void with_tile_rows(Index rows, Body body) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return with_tile_rows<Rows - 1>(rows, body);
  }
  body(Count<Rows>{});
}

}  // namespace ferrule::FERRULE_ISA
