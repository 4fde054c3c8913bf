// Reading the slices that `blocks.h` describes.
#pragma once

#include "blocks.h"
#include "bytes.h"
#include "tile.h"

namespace ferrule::FERRULE_ISA {

// One step of a group, for the vector of outputs whose first line is at `lines`.
template <int NumBits, int Step, int Bit = 0>
INLINE Bits digits_of(const char* lines) {
  constexpr Piece piece = piece_of(NumBits, Step, Bit);
  Bits digits = read<Bits>(lines + piece.line * kLineBytes) >> piece.shift & piece.mask;
  if constexpr (piece.next_bit < NumBits) digits |= digits_of<NumBits, Step, piece.next_bit>(lines);
  return digits;
}

// A slice's scales as floats, and the table that its digits go through.
template <class A>
struct Scales {
  alignas(64) float scales[kSliceGroups * A::kGroupScales][kPanelWidth];
  alignas(64) float minimums[A::kIsAffine ? kSliceGroups * A::kGroupScales : 1][kPanelWidth];
  Bits table;

  INLINE explicit Scales(const Panels& weight) {
    if constexpr (A::digits.table_bits > 0) {
      uint8_t entries[sizeof table];
      for (size_t i = 0; i < sizeof table; ++i) {
        entries[i] = uint8_t(weight.table[i % kTableSize] + A::digits.zero);
      }
      table = read<Bits>(entries);
    }
  }

  template <int Step>
  INLINE Bits digits(const char* lines) const {
    Bits own = digits_of<A::digits.bits, Step>(lines);
    if constexpr (A::digits.table_bits > 0) own = look_up(table, own);
    return own;
  }
};

// Fills one vector of columns. `Centred` minimums go with digits that have lost their zero.
template <class B, bool Centred>
INLINE void read_scales(const char* slice, Index num_groups, Index column,
                        Scales<typename B::A>& s) {
  using A = typename B::A;
  constexpr Scaling kScaling = B::coding.scaling;
  constexpr int kRuns = kSliceGroups * A::kGroupScales;
  // Each takes the field that starts so many bytes into a block's fields.
  auto bytes = [=](Index at) { return slice + at * kPanelWidth + column; };
  auto half = [=](Index at) { return from_float16(read<Shorts>(bytes(at) + column)); };
  auto word = [=](Index at) { return read<Bits>(bytes(at) + 3 * column); };
  auto set = [&](Index i, Vec scale, Vec minimum = Vec{}) INLINED {
    store(s.scales[i] + column, scale);
    if constexpr (A::kIsAffine) {
      if (Centred && A::digits.zero) minimum -= scale * float(A::digits.zero);
      store(s.minimums[i] + column, minimum);
    }
  };

  if constexpr (kScaling == Scaling::plain) {
    for (Index i = 0; i < num_groups * A::kGroupScales; ++i) set(i, half(i / A::kGroupScales * 2));
  } else if constexpr (kScaling == Scaling::affine) {
    Vec scale = half(0), minimum = half(2);
    Bits firsts[2] = {word(4), word(8)}, last = word(12);
    auto level = [&](int i, int g) INLINED {
      Bits second = (last >> 4 * i & 0x0F0F0F0F) | (firsts[i] >> 2 & 0x30303030);
      return to_float(Ints((g < 4 ? firsts[i] : second) >> g % 4 * 8 & 63));
    };
    UNROLLED
    for (int g = 0; g < kRuns; ++g) set(g, scale * level(0, g), minimum * level(1, g));
  } else if constexpr (kScaling == Scaling::halves || kScaling == Scaling::bytes) {
    constexpr Index kStart = kScaling == Scaling::halves ? 2 : 4;
    Vec factor = kStart == 2 ? half(0) : Vec(word(0));
    UNROLLED
    for (int i = 0; i < kRuns; ++i) {
      set(i, factor * to_float(Ints(word(kStart + i / 4 * 4) << (24 - i % 4 * 8)) >> 24));
    }
  } else if constexpr (kScaling == Scaling::sixes) {
    Vec factor = half(0);
    UNROLLED
    for (int i = 0; i < kRuns; ++i) {
      Bits low = word(2 + i / 4 % 2 * 4) >> i / 8 * 4 & 0x0F0F0F0F;
      Bits levels = low | (word(10) >> i / 4 * 2 & 0x03030303) << 4;
      set(i, factor * to_float(Ints(levels >> i % 4 * 8 & 63) - 32));
    }
  } else if constexpr (kScaling == Scaling::nibbles) {
    Vec scale = half(0), minimum = half(2);
    UNROLLED
    for (int i = 0; i < kRuns; ++i) {
      Bits levels = word(4 + i / 4 * 4) >> i % 4 * 8;
      set(i, scale * to_float(Ints(levels & 15)), minimum * to_float(Ints(levels >> 4 & 15)));
    }
  } else if constexpr (kScaling == Scaling::word) {
    for (Index g = 0; g < num_groups; g += B::kBlockGroups) {
      Bits both = word(g / B::kBlockGroups * 4);
      Vec scale = B::kIsFloat8 ? Vec(both) * kFloat8Unit : Vec(both & ~255u);
      Vec minimum = scale * to_float(Ints(both & 255));
      for (Index i = 0; i < B::kBlockGroups; ++i) set(g + i, scale, minimum);
    }
  } else if constexpr (kScaling == Scaling::exponent) {  // halved, as FP4's table is doubled
    for (Index g = 0; g < num_groups; ++g) {
      set(g, Vec((extend(load_bytes(bytes(g))) & 255) << 23) * 0.5f);
    }
  } else {
    for (Index i = 0; i < num_groups * A::kGroupScales; ++i) {
      Vec level = load_float8(bytes(i / 4 * 8 + 4 + i % 4)) * (kFloat8Unit / 2);
      set(i, level * Vec(word(i / 4 * 8)));
    }
  }
}

// Writes one vector of columns of `weights`, which is [kSliceDepth, kPanelWidth].
template <class B>
NOINLINE void dequantize(const Panels& weight, const char* slice, Index num_groups, Index column,
                         float* weights) {
  using A = typename B::A;
  Scales<A> s(weight);
  read_scales<B, false>(slice, num_groups, column, s);
  const char* lines = slice + scale_bytes(B::coding, num_groups);
  for (Index g = 0; g < num_groups; ++g, lines += A::digits.bits * kLineBytes) {
    float* group = weights + g * kGroupDepth * kPanelWidth + column;
    if constexpr (B::kIsFloat8) {
      Vec scale = load(s.scales[g] + column);
      for (Index at = 0; at < kGroupDepth * kPanelWidth; at += kPanelWidth) {
        store(group + at, load_float8(lines + at + column) * scale);
      }
    } else {
      Bits steps[kGroupSteps];
      repeat<kGroupSteps>([&](auto step) INLINED {
        steps[step.value] = s.template digits<step.value>(lines + column * 4);
      });
      for (Index i = 0; i < kGroupDepth; ++i) {
        Index run = (g * kGroupDepth + i) * A::kGroupScales / kGroupDepth;
        Ints digit = Ints(steps[i / 4] >> i % 4 * 8 & 255);
        Vec scale = load(s.scales[run] + column);
        store(group + i * kPanelWidth,
              A::kIsAffine ? scale * to_float(digit) - load(s.minimums[run] + column)
                           : scale * to_float(digit - A::digits.zero));
      }
    }
  }
}

}  // namespace ferrule::FERRULE_ISA
