// The ways that instruction sets multiply unsigned digits by signed bytes. All give exact sums.
//
// A lane belongs to one output and takes a word of four inputs at a time, in `kParts` parts. Sums
// open with `start`, which takes away what the digits' zero will add. They may wrap on the way.
#pragma once

#include "vec.h"

namespace ferrule::FERRULE_ISA {

// Without this, GCC puts a chain's additions off until the end, and spills their terms.
INLINE Bits settled(Bits x) {
#if defined(__SSE2__)
  asm volatile("" : : "v"(x));
#elif defined(__aarch64__)
  asm volatile("" : : "w"(x));
#endif
  return x;
}

// In each lane, the dot product of two signed 16-bit pairs.
INLINE Bits dot_pairs(Bits a, Bits b) {
#if defined(__AVX512F__)
  return Bits(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Bits(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
  return Bits(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  return Bits(Ints(a << 16) >> 16) * Bits(Ints(b << 16) >> 16) +
         Bits(Ints(a) >> 16) * Bits(Ints(b) >> 16);
#endif
}

// Both sides are widened to 16 bits: a word's even bytes, then its odd bytes.
struct WideDot {
  static constexpr int kParts = 2;

  static INLINE Bits part(Bits digits, int p) {
    return p ? Bits(Halves(digits) >> 8) : digits & 0x00FF00FF;
  }
  static INLINE Bits input(const uint32_t* words, int step) { return broadcast(words + step); }
  // `low` and `high` are the sums of the inputs in the words' low and high halves.
  static INLINE uint32_t start(uint32_t zero, uint32_t low, uint32_t high) {
    return -zero * (low + high);
  }
  template <int Step>
  static INLINE Bits add(Bits x, Bits w, Bits sums) {
    return settled(sums + dot_pairs(w, x));
  }
  static INLINE Ints total(Bits sums) { return Ints(sums); }
};

#if defined(__AVX512VNNI__)

template <int NumBits>
struct IntegerDot : WideDot {
  static constexpr int kParts = 1;

  static INLINE Bits part(Bits digits, int) { return digits; }
  template <int Step>
  static INLINE Bits add(Bits x, Bits w, Bits sums) {
    return Bits(_mm512_dpbusd_epi32(__m512i(sums), __m512i(w), __m512i(x)));
  }
};

#elif defined(__ARM_FEATURE_DOTPROD)

// Both sides are signed, so digits that fill their bytes lose their zero before the product.
template <int NumBits>
struct IntegerDot : WideDot {
  static constexpr int kParts = 1;

  static INLINE Bits part(Bits digits, int) { return NumBits == 8 ? digits ^ 0x80808080 : digits; }
  static INLINE Bits input(const uint32_t* words, int step) {
    return read<Bits>(words + step / 4 * 4);
  }
  static INLINE uint32_t start(uint32_t zero, uint32_t low, uint32_t high) {
    return NumBits == 8 ? 0 : WideDot::start(zero, low, high);
  }
  template <int Step>
  static INLINE Bits add(Bits x, Bits w, Bits sums) {
    return settled(Bits(vdotq_laneq_s32(int32x4_t(sums), int8x16_t(w), int8x16_t(x), Step % 4)));
  }
};

#elif defined(__AVX2__)

// Each half of a lane keeps a 16-bit sum, at twice the rate of `WideDot`. One scale covers at most
// 16 terms of 16 * 127, or 8 terms of 32 * 127, so the sums fit once their zero is taken away.
template <int NumBits>
struct IntegerDot : WideDot {
  static constexpr int kParts = 1;

  static INLINE Bits part(Bits digits, int) { return digits; }
  static INLINE uint32_t start(uint32_t zero, uint32_t low, uint32_t high) {
    return (-zero * low & 0xFFFF) | -zero * high << 16;
  }
  template <int Step>
  static INLINE Bits add(Bits x, Bits w, Bits sums) {
#if defined(__AVX512F__)
    Halves terms = Halves(_mm512_maddubs_epi16(__m512i(w), __m512i(x)));
#else
    Halves terms = Halves(_mm256_maddubs_epi16(__m256i(w), __m256i(x)));
#endif
    return settled(Bits(Halves(sums) + terms));
  }
  static INLINE Ints total(Bits sums) { return Ints(dot_pairs(sums, Bits{} + 0x00010001)); }
};

// Two products of whole bytes would saturate 16 bits.
template <>
struct IntegerDot<8> : WideDot {};

#else

template <int NumBits>
struct IntegerDot : WideDot {};

#endif

}  // namespace ferrule::FERRULE_ISA
