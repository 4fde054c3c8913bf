// The vector operations on bytes that quantised weights need.
#pragma once

#include "vec.h"

namespace ferrule::FERRULE_ISA {

constexpr Index kTableSize = 16;

// Each byte of `indices` becomes that entry of `table`, which repeats every kTableSize bytes.
INLINE Bits look_up(Bits table, Bits indices) {
#if defined(__AVX512F__)
  return Bits(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
#elif defined(__AVX2__)
  return Bits(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
#elif defined(__aarch64__)
  return Bits(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
#else
  uint8_t entries[kTableSize], bytes[kTableSize];
  write(entries, table), write(bytes, indices);
  for (uint8_t& byte : bytes) byte = entries[byte];
  return read<Bits>(bytes);
#endif
}

// A signed byte for each lane.
INLINE Shorts load_bytes(const char* source) {
#if defined(__AVX512F__)
  return Shorts(_mm256_cvtepi8_epi16(read<__m128i>(source)));
#elif defined(__AVX2__)
  return Shorts(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<int64_t>(source))));
#else
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(read<Bytes>(source), Shorts);
#endif
}

// An e4m3's bits, moved into a float16's places, are that share of it, subnormals included.
constexpr float kFloat8Unit = 256;
INLINE Vec load_float8(const char* source) { return from_float16(load_bytes(source) << 7 & 0xBF80); }

}  // namespace ferrule::FERRULE_ISA
