// Matmuls with weights in blocks. An output adds up its groups in order, each an exact integer
// times its scales, so a row gets the same bits from every tile.
#pragma once

#include "dense_matmul.h"
#include "quantize.h"
#include "unpack.h"

namespace ferrule::FERRULE_ISA {

constexpr Index kLookaheadBytes = 3072;  // of a tile that reads packed weights
constexpr int kFloat8Rows = 4;

// The operand is [num_slices, num_rows, kSliceGroups].
template <class A>
NOINLINE void prepare_blocks(const Matmul& p, const Band& band, Index r) {
  static_assert(sizeof(InputGroup<A>) <= kGroupDepth * sizeof(float));
  auto* row = static_cast<InputGroup<A>*>(band.operand) + r * kSliceGroups;
  Index size = p.weight.in_features, slice_size = band.num_rows * kSliceGroups;
  const float* input = p.input + (band.first_row + r) * size;
  Normalizer normalizer(p.norm, input, size);
  for (Index k = 0; k < size; k += kSliceDepth, row += slice_size) {
    Index depth = min(kSliceDepth, size - k);
    alignas(64) float normalized[kSliceDepth];
    for (Index i = 0; p.norm.gain && i < depth; i += kLanes) {
      store(normalized + i, normalizer.at(k + i, kLanes));
    }
    const float* x = p.norm.gain ? normalized : input + k;
    for (Index g = 0; g < depth / kGroupDepth; ++g) row[g].quantize(x + g * kGroupDepth);
  }
}

// Two sources of a group's digits, in the form that the dot product takes.
template <class A>
struct Packed {
  static constexpr Index kGroupBytes = A::digits.bits * kLineBytes;

  static INLINE void fetch_ahead(uintptr_t address) { fetch_stream(address); }

  template <int Step>
  static INLINE Bits part(const Scales<A>& s, const char* lines, int p) {
    return InputGroup<A>::Dot::part(s.template digits<Step>(lines), p);
  }
};

template <class A>
struct Unpacked {
  static constexpr int kParts = InputGroup<A>::Dot::kParts;
  static constexpr Index kGroupBytes = kGroupSteps * kParts * kLineBytes;

  static INLINE void fetch_ahead(uintptr_t address) { fetch(address); }

  template <int Step>
  static INLINE Bits part(const Scales<A>&, const char* lines, int p) {
    return read<Bits>(lines + (Step * kParts + p) * kLineBytes);
  }

  static void fill(const Scales<A>& __restrict s, const char* __restrict packed, Index num_groups,
                   char* __restrict lines) {
    for (Index g = 0; g < num_groups; ++g, packed += Packed<A>::kGroupBytes, lines += kGroupBytes) {
      for (Index byte = 0; byte < kLineBytes; byte += sizeof(Bits)) {
        repeat<kGroupSteps * kParts>([&](auto i) INLINED {
          write(lines + i.value * kLineBytes + byte,
                Packed<A>::template part<i.value / kParts>(s, packed + byte, i.value % kParts));
        });
      }
    }
  }
};

// The widest tile that divides a panel, and whose sums fit.
constexpr int block_tile_vecs(int rows) {
  int vecs = kPanelWidth / kLanes;
  while (rows * vecs > kBlockTileSums) vecs /= 2;
  return vecs;
}
constexpr Index num_passes(int rows) { return kPanelWidth / kLanes / block_tile_vecs(rows); }

// Adds one group to a tile of `totals`. The integer sums fill the registers, so totals stay out.
template <class A, class Source, int Rows>
INLINE void multiply_group(const InputGroup<A>* x, const char* lines, const Scales<A>& s,
                           const float* scales, const float* minimums, float* totals) {
  using Dot = typename InputGroup<A>::Dot;
  constexpr int kSteps = kGroupSteps / A::kGroupScales;
  repeat<A::kGroupScales>([&](auto i) INLINED {
    Tile<Rows, block_tile_vecs(Rows), Bits> tile;
    if (A::digits.zero) {
      tile.each([&](int r, int v) INLINED {
        tile.sums[r][v] += broadcast(&x[r * kSliceGroups].starts[i.value]);
      });
    }
    repeat<kSteps * Dot::kParts>([&](auto j) INLINED {
      constexpr int kStep = decltype(i)::value * kSteps + j.value / Dot::kParts;
      constexpr int kPart = j.value % Dot::kParts;
      auto input = [=](int r)
                       INLINED { return Dot::input(x[r * kSliceGroups].words[kPart], kStep); };
      auto digits = [=](int v) INLINED {
        return Source::template part<kStep>(s, lines + v * sizeof(Bits), kPart);
      };
      tile.add(input, digits,
               [](Bits a, Bits b, Bits c) INLINED { return Dot::template add<kStep>(a, b, c); });
    });
    tile.each([&](int r, int v) INLINED {
      const InputGroup<A>& input = x[r * kSliceGroups];
      float* total = totals + r * kPanelWidth + v * kLanes;
      Vec scale = load(scales + i.value * kPanelWidth + v * kLanes);
      Vec y =
          fma_once(to_float(Dot::total(tile.sums[r][v])) * scale, splat(input.scale), load(total));
      if constexpr (A::kIsAffine) {
        Vec minimum = load(minimums + i.value * kPanelWidth + v * kLanes);
        y = fma_once(minimum, splat(input.negated_sums[i.value]), y);
      }
      store(total, y);
    });
  });
}

// Adds one slice of a panel to `totals`, which is [Rows, kPanelWidth].
template <class A, class Source, int Rows>
NOINLINE void multiply_groups(const InputGroup<A>* __restrict x, const char* __restrict lines,
                              const Scales<A>& __restrict s, Index num_groups, Lookahead ahead,
                              float* __restrict totals) {
  for (Index column = 0; column < kPanelWidth; column += block_tile_vecs(Rows) * kLanes) {
    for (Index g = 0; g < num_groups; ++g, ahead.address += ahead.stride) {
      for (Index byte = 0; byte < ahead.stride; byte += kCacheLineBytes) {
        Source::fetch_ahead(ahead.address + byte);
      }
      multiply_group<A, Source, Rows>(x + g, lines + g * Source::kGroupBytes + column * 4, s,
                                      s.scales[g * A::kGroupScales] + column,
                                      s.minimums[A::kIsAffine ? g * A::kGroupScales : 0] + column,
                                      totals + column);
      asm("" ::: "memory");  // or GCC would hold the totals in registers, and spill the sums
    }
  }
}

// Two or more full tiles unpack each slice once, and share it. Any other tile reads it as it lies.
template <class B>
NOINLINE void multiply_blocks(const Matmul& p, const Band& band, Index panel, float* totals) {
  using A = typename B::A;
  constexpr Index kGroupBytes = slice_bytes(B::coding, 1), kRows = kBlockTileRows;
  auto* x = static_cast<const InputGroup<A>*>(band.operand);
  const char* slice = p.weight.data + panel * p.weight.panel_bytes;
  Index num_rows = band.num_rows, num_sharing = num_rows < 2 * kRows ? 0 : num_rows / kRows * kRows;
  // The sharing tiles take turns to fetch the next slice, so memory streams at an even pace.
  Index num_turns = max(num_sharing / kRows, 1) * num_passes(min(num_rows, kRows));
  Index stride = (kGroupBytes + num_turns - 1) / num_turns;
  for (Index i = 0; i < num_rows * kPanelWidth; i += kLanes) store(totals + i, Vec{});

  Scales<A> s(p.weight);
  for (Index k = 0; k < p.weight.in_features; k += kSliceDepth) {
    Index num_groups = min(kSliceDepth, p.weight.in_features - k) / kGroupDepth;
    for (Index column = 0; column < kPanelWidth; column += kLanes) {
      read_scales<B, true>(slice, num_groups, column, s);
    }
    const char* lines = slice + scale_bytes(B::coding, num_groups);
    uintptr_t address = reinterpret_cast<uintptr_t>(slice);
    if (num_sharing) {
      alignas(64) char unpacked[kSliceGroups * Unpacked<A>::kGroupBytes];
      Unpacked<A>::fill(s, lines, num_groups, unpacked);
      Lookahead ahead = {address + kSliceGroups * kGroupBytes, stride};
      for (Index r = 0; r < num_sharing; r += kRows) {
        if (k == 0) fetch_results(p, band.first_row + r, kRows, panel);
        multiply_groups<A, Unpacked<A>, kRows>(x + r * kSliceGroups, unpacked, s, num_groups, ahead,
                                               totals + r * kPanelWidth);
        ahead.address += num_passes(kRows) * num_groups * stride;
      }
    }
    for (Index r = num_sharing; r < num_rows; r += kRows) {
      Lookahead ahead = {address + kLookaheadBytes, r == 0 ? stride : 0};
      with_tile_rows<kRows>(num_rows - r, [&](auto rows) INLINED {
        multiply_groups<A, Packed<A>, rows.value>(x + r * kSliceGroups, lines, s, num_groups, ahead,
                                                  totals + r * kPanelWidth);
      });
    }
    x += num_rows * kSliceGroups;
    slice += num_groups * kGroupBytes;
  }
}

// The same matmul without rounding the input: each slice becomes float32 weights.
template <class B>
NOINLINE void multiply_dequantized(const Matmul& p, const Band& band, Index panel, float* totals) {
  const char* slice = p.weight.data + panel * p.weight.panel_bytes;
  for (Index k = 0; k < p.weight.in_features; k += kSliceDepth) {
    Index depth = min(kSliceDepth, p.weight.in_features - k);
    alignas(64) float weights[kSliceDepth * kPanelWidth];
    for (Index column = 0; column < kPanelWidth; column += kLanes) {
      dequantize<B>(p.weight, slice, depth / kGroupDepth, column, weights);
    }
    slice += slice_bytes(B::coding, depth / kGroupDepth);
    multiply_rows<Dot<float>>(p, band, panel, k, weights, slice, totals);
  }
}

// With few rows, FP8 becomes floats on its way to the tile. The bits are `multiply_dequantized`'s.
template <class B, int Rows>
NOINLINE void multiply_float8(const Matmul& p, const Band& band, Index panel, float* totals) {
  constexpr int kVecs = min(tile_vecs(Rows), kPanelWidth / kLanes);
  const char* slice = p.weight.data + panel * p.weight.panel_bytes;
  Scales<typename B::A> s(p.weight);
  for (Index k = 0; k < p.weight.in_features; k += kSliceDepth) {
    Index num_groups = min(kSliceDepth, p.weight.in_features - k) / kGroupDepth;
    for (Index column = 0; column < kPanelWidth; column += kVecs * kLanes) {
      for (int v = 0; v < kVecs; ++v) read_scales<B, false>(slice, num_groups, column + v * kLanes, s);
      const float* x = static_cast<const float*>(band.operand) + k * Rows;
      const char* line = slice + scale_bytes(B::coding, num_groups) + column;
      Tile<Rows, kVecs> tile;
      for (Index g = 0; g < num_groups; ++g) {
        Vec scales[kVecs];
        for (int v = 0; v < kVecs; ++v) scales[v] = load(s.scales[g] + column + v * kLanes);
        for (Index i = 0; i < kGroupDepth; ++i, ++x, line += kPanelWidth) {
          if (i % 2 == 0) fetch_stream(reinterpret_cast<uintptr_t>(line) + kLookaheadBytes);
          tile.add(x, kSliceDepth, [&](int v) { return load_float8(line + v * kLanes) * scales[v]; });
        }
      }
      tile.each([&](int r, int v) {
        float* total = totals + r * kPanelWidth + column + v * kLanes;
        store(total, k ? load(total) + tile.sums[r][v] : tile.sums[r][v]);
      });
    }
    slice += slice_bytes(B::coding, num_groups);
  }
}

template <class B>
void multiply_quantized(const Matmul& p, const Band& band, Index panel, float* totals) {
  if constexpr (B::kIsFloat8) {
    if (band.num_rows <= kFloat8Rows) {
      return with_tile_rows<kFloat8Rows>(band.num_rows, [&](auto rows) {
        multiply_float8<B, rows.value>(p, band, panel, totals);
      });
    }
  } else if (p.quantizes_input) {
    return multiply_blocks<B>(p, band, panel, totals);
  }
  multiply_dequantized<B>(p, band, panel, totals);
}

template <class B>
void prepare_quantized(const Matmul& p, const Band& band, Index r) {
  if constexpr (!B::kIsFloat8) {
    if (p.quantizes_input) return prepare_blocks<typename B::A>(p, band, r);
  }
  prepare_dense<Dot<float>>(p, band, r);
}

template <class B>
NOINLINE void embed_blocks(const Panels& table, Index token_id, float* output) {
  const char* slice = table.data + token_id / kPanelWidth * table.panel_bytes;
  Index column = token_id % kPanelWidth;
  for (Index k = 0; k < table.in_features; k += kSliceDepth) {
    Index depth = min(kSliceDepth, table.in_features - k);
    alignas(64) float weights[kSliceDepth * kPanelWidth];
    dequantize<B>(table, slice, depth / kGroupDepth, column / kLanes * kLanes, weights);
    for (Index i = 0; i < depth; ++i) output[k + i] = weights[i * kPanelWidth + column];
    slice += slice_bytes(B::coding, depth / kGroupDepth);
  }
}

}  // namespace ferrule::FERRULE_ISA
