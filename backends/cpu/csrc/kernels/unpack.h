// Reading the slices that `blocks.h` describes.
#pragma once

#include "blocks.h"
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

// A slice's scales as floats. Each is exact.
template <class B>
struct Scales {
  alignas(64) float scales[kSliceGroups * B::kGroupScales][kPanelWidth];
  alignas(64) float minimums[B::kIsAffine ? kSliceGroups : 1][kPanelWidth];

  INLINE void read_columns(const char* slice, Index num_groups, Index column) {
    auto factors = [=](Index line) {
      return from_float16(read<Shorts>(slice + line * kHalfLineBytes + column * 2));
    };
    auto words = [=](Index first_byte, Index line) {
      return read<Bits>(slice + first_byte + line * kLineBytes + column * 4);
    };
    if constexpr (B::coding.scaling == Scaling::plain) {
      for (Index g = 0; g < num_groups; ++g) store(scales[g] + column, factors(g));
    } else if constexpr (B::kIsAffine) {
      Bits last = words(2 * kHalfLineBytes, 2);
      UNROLLED
      for (int i = 0; i < 2; ++i) {
        Bits first = words(2 * kHalfLineBytes, i);
        Bits second = (last >> 4 * i & 0x0F0F0F0F) | (first >> 2 & 0x30303030);
        Vec factor = factors(i);
        UNROLLED
        for (int g = 0; g < kSliceGroups; ++g) {
          Ints level = Ints((g < 4 ? first : second) >> g % 4 * 8 & 63);
          store((i ? minimums : scales)[g] + column, factor * to_float(level));
        }
      }
    } else {
      Vec factor = factors(0);
      UNROLLED
      for (int i = 0; i < 2 * kSliceGroups; ++i) {
        Ints level = Ints(words(kHalfLineBytes, i / 4) << (24 - i % 4 * 8)) >> 24;
        store(scales[i] + column, factor * to_float(level));
      }
    }
  }
};

// Writes one vector of columns of `weights`, which is [kSliceDepth, kPanelWidth].
template <class B>
void dequantize(const char* slice, Index num_groups, Index column, float* weights) {
  Scales<B> s;
  s.read_columns(slice, num_groups, column);
  const char* lines = slice + scale_bytes(B::coding, num_groups) + column * 4;
  for (Index g = 0; g < num_groups; ++g, lines += B::coding.bits * kLineBytes) {
    Bits steps[kGroupSteps];
    repeat<kGroupSteps>([&](auto step) INLINED {
      steps[step.value] = digits_of<B::coding.bits, step.value>(lines);
    });
    for (Index i = 0; i < kGroupDepth; ++i) {
      Index k = g * kGroupDepth + i;
      Ints digit = Ints(steps[i / 4] >> i % 4 * 8 & 255);
      Vec scale = load(s.scales[k * B::kGroupScales / kGroupDepth] + column);
      store(weights + k * kPanelWidth + column,
            B::kIsAffine ? scale * to_float(digit) - load(s.minimums[g] + column)
                         : scale * to_float(digit - B::coding.zero));
    }
  }
}

}  // namespace ferrule::FERRULE_ISA
