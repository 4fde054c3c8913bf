// Rounding a matmul's input to signed bytes, with a scale for each group of 32.
#pragma once

#include "blocks.h"
#include "integer_dot.h"

namespace ferrule::FERRULE_ISA {

template <class A>
struct InputGroup {
  using Dot = IntegerDot<A::digits.table_bits ? A::digits.table_bits : A::digits.bits>;

  uint32_t words[Dot::kParts][kGroupSteps];
  float scale;
  float negated_sums[A::kIsAffine ? A::kGroupScales : 1];  // of the rounded inputs, for minimums
  uint32_t starts[2];  // of the integer sums under each of the weights' scales

  // An input that is not finite makes the scale so too, and with it every output of its row.
  INLINE void quantize(const float* x) {
    constexpr int kVecs = kGroupDepth / kLanes, kScaleVecs = kVecs / A::kGroupScales;
    auto larger = [](auto a, auto b) INLINED { return a > b ? a : b; };
    Ints sizes = Ints(abs(load(x)));
    UNROLLED
    for (int v = 1; v < kVecs; ++v) sizes = larger(sizes, Ints(abs(load(x + v * kLanes))));
    int32_t bits = reduce(sizes, larger);
    float largest = read<float>(&bits), inverse = largest > 1e-36f ? 127 / largest : 0;
    scale = largest * (1.f / 127);

    constexpr float kRounder = 0x1.8p23f;  // leaves the nearest integer in the low bits
    alignas(64) uint32_t levels[kGroupDepth];
    UNROLLED
    for (int i = 0; i < A::kGroupScales; ++i) {
      Bits sums = {};
      UNROLLED
      for (int v = i * kScaleVecs; v < (i + 1) * kScaleVecs; ++v) {
        Bits level = Bits(load(x + v * kLanes) * inverse + kRounder) - Bits(splat(kRounder));
        write(levels + v * kLanes, level);
        sums += level;
      }
      auto quad = fold(sums, [](auto a, auto b) INLINED { return a + b; });
      starts[i] = Dot::start(A::digits.zero, quad[0] + quad[1], quad[2] + quad[3]);
      if constexpr (A::kIsAffine) {
        negated_sums[i] = float(int32_t(quad[0] + quad[1] + quad[2] + quad[3])) * -scale;
      }
    }

    auto* bytes = reinterpret_cast<uint8_t*>(words[0]);
    for (Index i = 0; i < kGroupDepth; ++i) bytes[i] = uint8_t(levels[i]);
    if constexpr (Dot::kParts == 2) {
      typedef int16_t Pairs __attribute__((vector_size(16)));
      typedef uint16_t PairBits __attribute__((vector_size(16)));
      UNROLLED
      for (int step = 0; step < kGroupSteps; step += 4) {
        PairBits pairs = read<PairBits>(bytes + 4 * step);
        write(words[0] + step, Pairs(pairs << 8) >> 8);
        write(words[1] + step, Pairs(pairs) >> 8);
      }
    }
  }
};

}  // namespace ferrule::FERRULE_ISA
