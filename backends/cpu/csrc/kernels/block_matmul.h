// Matmuls with weights in blocks. An output adds up its groups in order, each an exact integer
// times its scales, so a row gets the same bits from every tile.
#pragma once

#include "dense_matmul.h"
#include "quantize.h"
#include "unpack.h"

namespace ferrule::FERRULE_ISA {

constexpr Index kLookaheadBytes = 3072;  // of a tile that reads packed weights

// The operand is [num_slices, num_rows, kSliceGroups].
template <class B>
void prepare_blocks(const Matmul& p, const Band& band, Index r) {
  static_assert(sizeof(InputGroup<B>) <= kGroupDepth * sizeof(float));
  auto* row = static_cast<InputGroup<B>*>(band.operand) + r * kSliceGroups;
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
template <class B>
struct Packed {
  static constexpr Index kGroupBytes = B::coding.bits * kLineBytes;

  static INLINE void fetch_ahead(uintptr_t address) { fetch_stream(address); }

  template <int Step>
  static INLINE Bits part(const char* lines, int p) {
    return InputGroup<B>::Dot::part(digits_of<B::coding.bits, Step>(lines), p);
  }
};

template <class B>
struct Unpacked {
  static constexpr int kParts = InputGroup<B>::Dot::kParts;
  static constexpr Index kGroupBytes = kGroupSteps * kParts * kLineBytes;

  static INLINE void fetch_ahead(uintptr_t address) { fetch(address); }

  template <int Step>
  static INLINE Bits part(const char* lines, int p) {
    return read<Bits>(lines + (Step * kParts + p) * kLineBytes);
  }

  static void fill(const char* __restrict packed, Index num_groups, char* __restrict lines) {
    for (Index g = 0; g < num_groups; ++g, packed += Packed<B>::kGroupBytes, lines += kGroupBytes) {
      for (Index byte = 0; byte < kLineBytes; byte += sizeof(Bits)) {
        repeat<kGroupSteps * kParts>([&](auto i) INLINED {
          write(lines + i.value * kLineBytes + byte,
                Packed<B>::template part<i.value / kParts>(packed + byte, i.value % kParts));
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
template <class B, class Source, int Rows>
INLINE void multiply_group(const InputGroup<B>* x, const char* lines, const float* scales,
                           const float* minimums, float* totals) {
  using Dot = typename InputGroup<B>::Dot;
  constexpr int kSteps = kGroupSteps / B::kGroupScales;
  repeat<B::kGroupScales>([&](auto i) INLINED {
    Tile<Rows, block_tile_vecs(Rows), Bits> tile;
    if (B::coding.zero) {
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
        return Source::template part<kStep>(lines + v * sizeof(Bits), kPart);
      };
      tile.add(input, digits,
               [](Bits a, Bits b, Bits c) INLINED { return Dot::template add<kStep>(a, b, c); });
    });
    tile.each([&](int r, int v) INLINED {
      const InputGroup<B>& input = x[r * kSliceGroups];
      float* total = totals + r * kPanelWidth + v * kLanes;
      Vec scale = load(scales + i.value * kPanelWidth + v * kLanes);
      Vec y =
          fma_once(to_float(Dot::total(tile.sums[r][v])) * scale, splat(input.scale), load(total));
      if (B::kIsAffine) y = fma_once(load(minimums + v * kLanes), splat(input.negated_sum), y);
      store(total, y);
    });
  });
}

// Adds one slice of a panel to `totals`, which is [Rows, kPanelWidth].
template <class B, class Source, int Rows>
NOINLINE void multiply_groups(const InputGroup<B>* __restrict x, const char* __restrict lines,
                              const Scales<B>& __restrict s, Index num_groups, Lookahead ahead,
                              float* __restrict totals) {
  for (Index column = 0; column < kPanelWidth; column += block_tile_vecs(Rows) * kLanes) {
    for (Index g = 0; g < num_groups; ++g, ahead.address += ahead.stride) {
      for (Index byte = 0; byte < ahead.stride; byte += kCacheLineBytes) {
        Source::fetch_ahead(ahead.address + byte);
      }
      multiply_group<B, Source, Rows>(x + g, lines + g * Source::kGroupBytes + column * 4,
                                      s.scales[g * B::kGroupScales] + column,
                                      s.minimums[B::kIsAffine ? g : 0] + column, totals + column);
      asm("" ::: "memory");  // or GCC would hold the totals in registers, and spill the sums
    }
  }
}

// Two or more full tiles unpack each slice once, and share it. Any other tile reads it as it lies.
template <class B>
NOINLINE void multiply_blocks(const Matmul& p, const Band& band, Index panel, float* totals) {
  constexpr Index kGroupBytes = slice_bytes(B::coding, 1), kRows = kBlockTileRows;
  auto* x = static_cast<const InputGroup<B>*>(band.operand);
  const char* slice = p.weight.data + panel * p.weight.panel_bytes;
  Index num_rows = band.num_rows, num_sharing = num_rows < 2 * kRows ? 0 : num_rows / kRows * kRows;
  // The sharing tiles take turns to fetch the next slice, so memory streams at an even pace.
  Index num_turns = max(num_sharing / kRows, 1) * num_passes(min(num_rows, kRows));
  Index stride = (kGroupBytes + num_turns - 1) / num_turns;
  for (Index i = 0; i < num_rows * kPanelWidth; i += kLanes) store(totals + i, Vec{});

  for (Index k = 0; k < p.weight.in_features; k += kSliceDepth) {
    Index num_groups = min(kSliceDepth, p.weight.in_features - k) / kGroupDepth;
    Scales<B> s;
    for (Index column = 0; column < kPanelWidth; column += kLanes) {
      s.read_columns(slice, num_groups, column);
      for (Index g = 0; B::kIsAffine && B::coding.zero && g < kSliceGroups; ++g) {
        Vec centre = load(s.scales[g] + column) * float(B::coding.zero);
        store(s.minimums[g] + column, load(s.minimums[g] + column) - centre);
      }
    }
    const char* lines = slice + scale_bytes(B::coding, num_groups);
    uintptr_t address = reinterpret_cast<uintptr_t>(slice);
    if (num_sharing) {
      alignas(64) char unpacked[kSliceGroups * Unpacked<B>::kGroupBytes];
      Unpacked<B>::fill(lines, num_groups, unpacked);
      Lookahead ahead = {address + kSliceGroups * kGroupBytes, stride};
      for (Index r = 0; r < num_sharing; r += kRows) {
        if (k == 0) fetch_results(p, band.first_row + r, kRows, panel);
        multiply_groups<B, Unpacked<B>, kRows>(x + r * kSliceGroups, unpacked, s, num_groups, ahead,
                                               totals + r * kPanelWidth);
        ahead.address += num_passes(kRows) * num_groups * stride;
      }
    }
    for (Index r = num_sharing; r < num_rows; r += kRows) {
      Lookahead ahead = {address + kLookaheadBytes, r == 0 ? stride : 0};
      with_tile_rows<kRows>(num_rows - r, [&](auto rows) INLINED {
        multiply_groups<B, Packed<B>, rows.value>(x + r * kSliceGroups, lines, s, num_groups, ahead,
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
      dequantize<B>(slice, depth / kGroupDepth, column, weights);
    }
    slice += slice_bytes(B::coding, depth / kGroupDepth);
    multiply_rows<Dot<float>>(p, band, panel, k, weights, slice, totals);
  }
}

template <class B>
NOINLINE void embed_blocks(const Panels& table, Index token_id, float* output) {
  const char* slice = table.data + token_id / kPanelWidth * table.panel_bytes;
  Index column = token_id % kPanelWidth;
  for (Index k = 0; k < table.in_features; k += kSliceDepth) {
    Index depth = min(kSliceDepth, table.in_features - k);
    alignas(64) float weights[kSliceDepth * kPanelWidth];
    dequantize<B>(slice, depth / kGroupDepth, column / kLanes * kLanes, weights);
    for (Index i = 0; i < depth; ++i) output[k + i] = weights[i * kPanelWidth + column];
    slice += slice_bytes(B::coding, depth / kGroupDepth);
  }
}

}  // namespace ferrule::FERRULE_ISA
