// Matmuls with floating-point weights.
#pragma once

#include "lookahead.h"
#include "norm.h"
#include "tile.h"

namespace ferrule::FERRULE_ISA {

// How weights of one type meet their input. A `Word` holds one output's weights for `kDepth`
// inputs, an `Operand` is one input, and `step` adds those inputs' terms to a tile.
template <class T>
struct Dot {
  using Word = T;
  using Operand = float;
  static constexpr Index kDepth = 1;

  template <class Tile>
  static INLINE void step(Tile& tile, const Operand* x, const Word* w) {
    tile.add(x, kSliceDepth, [=](int v) { return load(w + v * kLanes); });
  }
};

template <>
struct Dot<BFloat16> {
  using Word = uint32_t;
  static constexpr Index kDepth = 2;

#if defined(__AVX512BF16__)
  using Operand = BFloat16;

  template <class Tile>
  static INLINE void step(Tile& tile, const Operand* x, const Word* w) {
    tile.add(
        [=](int r) { return Vec(read<Word>(x + r * kSliceDepth) + Bits{}); },
        [=](int v) { return read<Vec>(w + v * kLanes); },
        [](Vec a, Vec b, Vec c) -> Vec { return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b)); });
  }
#else
  using Operand = float;

  template <class Tile>
  static INLINE void step(Tile& tile, const Operand* x, const Word* w) {
    tile.add(x, kSliceDepth, [=](int v) { return Vec(read<Bits>(w + v * kLanes) << 16); });
    asm("" : "+r"(w));  // load the words again, as no register is free to keep them
    tile.add(x + 1, kSliceDepth, [=](int v) { return Vec(read<Bits>(w + v * kLanes) & ~0xFFFFu); });
  }
#endif
};

// The operand is [num_slices, num_rows, kSliceDepth], so tiles read it as one stream.
template <class D>
void prepare_dense(const Matmul& p, const Band& band, Index r) {
  Index size = p.weight.in_features, slice_size = band.num_rows * kSliceDepth;
  auto* row = static_cast<typename D::Operand*>(band.operand) + r * kSliceDepth;
  each_normalized(p.norm, p.input + (band.first_row + r) * size, size, [=](size_t i, Vec y) {
    store(row + i / kSliceDepth * slice_size + i % kSliceDepth, y);
  });
}

// Bytes that a few rows fetch ahead of themselves. It pays on Zen 3 and Ice Lake, and not on Zen 4.
constexpr Index kOwnLookahead = kLanes == 8 || kIsXeon ? 2048 : 0;

// Adds one slice of a panel to `totals`, which is [Rows, kPanelWidth].
template <class D, int Rows>
void multiply_slice(const typename D::Operand* x, const typename D::Word* w, Index num_steps,
                    Lookahead ahead, bool is_first, float* totals) {
  constexpr int kVecs = min(Rows == 1 ? 8 : tile_vecs(Rows), kPanelWidth / kLanes);
  constexpr Index kStepBytes = kPanelWidth * sizeof *w;
  for (Index column = 0; column < kPanelWidth; column += kVecs * kLanes) {
    Tile<Rows, kVecs> tile;
    for (Index s = 0; s < num_steps; ++s) {
      UNROLLED
      for (Index byte = 0; byte < kStepBytes; byte += kCacheLineBytes) {
        if (Rows == kTileRows) {
          fetch<Cache::l2>(ahead.address + s * ahead.stride + byte);
        } else if (kOwnLookahead && ahead.stride) {
          fetch_stream(reinterpret_cast<uintptr_t>(w + s * kPanelWidth) + kOwnLookahead + byte);
        }
      }
      if (kIsXeon && Rows == kTileRows) {  // the next tile's inputs, which a deep band keeps in L3
        fetch(reinterpret_cast<uintptr_t>(x) + (kSliceDepth + s * D::kDepth) * Rows * sizeof *x);
      }
      D::step(tile, x + s * D::kDepth, w + s * kPanelWidth + column);
    }
    tile.each([&](int r, int v) {
      float* total = totals + r * kPanelWidth + column + v * kLanes;
      store(total, is_first ? tile.sums[r][v] : load(total) + tile.sums[r][v]);
    });
  }
}

INLINE Index results_per_panel(const Panels& weight) { return kPanelWidth >> weight.is_gated; }

// A panel's results lie a row apart, a stride that the hardware does not follow.
INLINE void fetch_results(const Matmul& p, Index first_row, Index num_rows, Index panel) {
  Index span = results_per_panel(p.weight);
  for (Index row = first_row; row < first_row + num_rows; ++row) {
    const float* results = p.output + row * p.stride + panel * span;
    for (Index i = 0; i < span; i += 16) __builtin_prefetch(results + i, 0, 2);
  }
}

// Adds the slice that starts at input `k` to all the band's totals, and fetches the `next`.
template <class D>
void multiply_rows(const Matmul& p, const Band& band, Index panel, Index k,
                   const typename D::Word* w, const void* next, float* totals) {
  auto* x = static_cast<const typename D::Operand*>(band.operand) + k * band.num_rows;
  Index num_steps = (min(kSliceDepth, p.weight.in_features - k) + D::kDepth - 1) / D::kDepth;
  // The full tiles take turns to fetch, so memory streams at an even pace.
  Index num_turns = max(band.num_rows / kTileRows, 1);
  Index stride = (kPanelWidth * sizeof *w + num_turns - 1) / num_turns;
  Lookahead ahead = {reinterpret_cast<uintptr_t>(next), stride};
  for (Index r = 0; r < band.num_rows; r += kTileRows) {
    with_tile_rows(band.num_rows - r, [&](auto rows) {
      if (k == 0) fetch_results(p, band.first_row + r, rows.value, panel);
      if (r && rows.value < kTileRows) ahead.stride = 0;
      multiply_slice<D, rows.value>(x + r * kSliceDepth, w, num_steps, ahead, k == 0,
                                    totals + r * kPanelWidth);
    });
    ahead.address += num_steps * stride;
  }
}

template <class D>
void multiply_dense(const Matmul& p, const Band& band, Index panel, float* totals) {
  using Word = typename D::Word;
  auto* w = reinterpret_cast<const Word*>(p.weight.data + panel * p.weight.panel_bytes);
  for (Index k = 0; k < p.weight.in_features; k += kSliceDepth) {
    Index num_steps = (min(kSliceDepth, p.weight.in_features - k) + D::kDepth - 1) / D::kDepth;
    multiply_rows<D>(p, band, panel, k, w, w + num_steps * kPanelWidth, totals);
    w += num_steps * kPanelWidth;
  }
}

template <class T>
void embed_dense(const Panels& table, Index token_id, float* output) {
  constexpr Index kDepth = Dot<T>::kDepth;
  auto* panel = reinterpret_cast<const T*>(table.data + token_id / kPanelWidth * table.panel_bytes);
  const T* row = panel + token_id % kPanelWidth * kDepth;
  for (Index k = 0; k < table.in_features; k += kLanes) {
    T lanes[kLanes] = {};
    Index count = min(kLanes, table.in_features - k);
    for (Index i = 0; i < count; ++i) {
      lanes[i] = row[(k + i) / kDepth * kDepth * kPanelWidth + i % kDepth];
    }
    store(output + k, load(lanes), count);
  }
}

}  // namespace ferrule::FERRULE_ISA
