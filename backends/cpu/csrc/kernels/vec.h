// The vector type, and all that differs between instruction sets. The compiler's vector
// extension supplies the operators, so a new instruction set needs only a few lines here.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "api.h"

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))  // for a lambda
#define NOINLINE __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace ferrule::FERRULE_ISA {

// A tile of sums is kTileRows by two vectors, which leaves registers for its operands.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileRows = 8;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileRows = 6;
#else
constexpr int kLanes = 4, kTileRows = 6;
#endif

// A tile of integer sums, which needs more registers beside it.
#if defined(__AVX512F__)
constexpr int kBlockTileRows = 8, kBlockTileSums = 16;
#elif defined(__aarch64__)
constexpr int kBlockTileRows = 4, kBlockTileSums = 16;
#elif defined(__AVX2__)
constexpr int kBlockTileRows = 3, kBlockTileSums = 12;
#else
constexpr int kBlockTileRows = 4, kBlockTileSums = 8;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

constexpr float kInfinity = __builtin_inff();

INLINE constexpr Index min(Index a, Index b) { return a < b ? a : b; }
INLINE constexpr Index max(Index a, Index b) { return a > b ? a : b; }
INLINE constexpr Index round_up(Index size, Index unit) { return (size + unit - 1) / unit * unit; }

template <class T>
INLINE T read(const void* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
INLINE void write(void* target, T value) {
  __builtin_memcpy(target, &value, sizeof value);
}

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec abs(Vec x) { return Vec(Bits(x) & 0x7FFFFFFF); }
INLINE Vec to_float(Ints x) { return __builtin_convertvector(x, Vec); }

INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(numbers);
}

#if defined(__AVX512F__)

INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE bool any_at_least(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
// The masked forms compile to the plain instructions, without GCC 12's false warnings.
INLINE Bits extend(Shorts x) { return Bits(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(x))); }
INLINE Vec from_float16(Shorts x) { return _mm512_maskz_cvtph_ps(0xFFFF, __m256i(x)); }
INLINE Shorts to_float16(Vec x) { return Shorts(_mm512_maskz_cvtps_ph(0xFFFF, x, 0)); }

#elif defined(__AVX2__)

// With the intrinsic, GCC moves a tile's sums from register to register, and runs out of them.
INLINE Vec fma(Vec a, Vec b, Vec c) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
  return c;
}
INLINE bool any_at_least(Vec a, Vec b) { return _mm256_movemask_ps(Vec(a >= b)); }
INLINE Bits extend(Shorts x) { return Bits(_mm256_cvtepu16_epi32(__m128i(x))); }
INLINE Vec from_float16(Shorts x) { return _mm256_cvtph_ps(__m128i(x)); }
INLINE Shorts to_float16(Vec x) { return Shorts(_mm256_cvtps_ph(x, 0)); }

#else

INLINE bool any_at_least(Vec a, Vec b) {
  Ints holds = a >= b;
  return holds[0] | holds[1] | holds[2] | holds[3];
}
INLINE Bits extend(Shorts x) { return __builtin_convertvector(x, Bits); }

#if defined(__aarch64__)

INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
INLINE Vec from_float16(Shorts x) { return vcvt_f32_f16(float16x4_t(x)); }
INLINE Shorts to_float16(Vec x) { return Shorts(vcvt_f16_f32(x)); }

#else

INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

INLINE Vec from_float16(Shorts x) {
  Ints size = Ints(extend(x) & 0x7FFF), normal = (size << 13) + (112 << 23);
  Ints finite = size < 0x400 ? Ints(to_float(size) * 0x1p-24f) : normal;
  return Vec(Bits(size < 0x7C00 ? finite : normal | 0x7F800000) | (extend(x) & 0x8000) << 16);
}

INLINE Shorts to_float16(Vec x) {
  Vec size = abs(x);
  Bits normal = (Bits(size) - (112 << 23) + 0xFFF + (Bits(size) >> 13 & 1)) >> 13;
  Bits tiny = Bits(size + 0.5f) & 0x7FF;  // the sum's last place is float16's smallest step
  Bits special = size == size ? Bits{} + 0x7C00 : Bits{} + 0x7E00;
  Bits bits = size < 0x1p-14f ? tiny : size < 0x1p16f ? normal : special;
  return __builtin_convertvector(bits | (Bits(x) >> 16 & 0x8000), Shorts);
}

#endif
#endif

// The same arithmetic as `fma`, for a sum that does not stay in a register.
INLINE Vec fma_once(Vec a, Vec b, Vec c) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return fma(a, b, c);
#endif
}

// As a float, because that broadcast takes no vector unit on any x86 core.
INLINE Bits broadcast(const uint32_t* word) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return Bits(_mm256_set1_ps(read<float>(word)));
#else
  return Bits{} + *word;
#endif
}

INLINE Shorts to_bfloat16(Vec x) {
#if defined(__AVX512BF16__)
  return Shorts(_mm512_cvtneps_pbh(x));
#else
  Bits rounded = (Bits(x) + 0x7FFF + (Bits(x) >> 16 & 1)) >> 16;
  return __builtin_convertvector(x == x ? rounded : Bits{} + 0x7FC0, Shorts);
#endif
}

INLINE Vec load(const float* source) { return read<Vec>(source); }
INLINE Vec load(const Float16* source) { return from_float16(read<Shorts>(source)); }
INLINE Vec load(const BFloat16* source) { return Vec(extend(read<Shorts>(source)) << 16); }
INLINE Ints load(const int32_t* source) { return read<Ints>(source); }

INLINE void store(float* target, Vec x) { write(target, x); }
INLINE void store(Float16* target, Vec x) { write(target, to_float16(x)); }
INLINE void store(BFloat16* target, Vec x) { write(target, to_bfloat16(x)); }

// The last vector of a row, when only `count` values are left. Tails take the same arithmetic as
// whole vectors, so a value does not depend on where it lies.
template <class T>
INLINE auto load(const T* source, Index count, T fill = {}) {
  if (__builtin_expect(count >= kLanes, 1)) return load(source);
  T lanes[kLanes];
  for (Index i = 0; i < kLanes; ++i) lanes[i] = i < count ? source[i] : fill;
  return load(lanes);
}

template <class T>
INLINE void store(T* target, Vec x, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(target, x);
  T lanes[kLanes];
  store(lanes, x);
  for (Index i = 0; i < count; ++i) target[i] = lanes[i];
}

// The lanes of one half of `a` and of `b`, in turns.
template <int First, int... Lanes>
INLINE Vec zip(Vec a, Vec b) {
  if constexpr (sizeof...(Lanes) < kLanes) {
    return zip<First + 1, Lanes..., First, First + kLanes>(a, b);
  } else {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Lanes...);
#else
    return __builtin_shuffle(a, b, Ints{Lanes...});
#endif
  }
}

INLINE void transpose(Vec (&rows)[kLanes]) {
  UNROLLED
  for (int done = 1; done < kLanes; done *= 2) {
    Vec zipped[kLanes];
    UNROLLED
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2]);
      zipped[2 * i + 1] = zip<kLanes / 2>(rows[i], rows[i + kLanes / 2]);
    }
    UNROLLED
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

// Combines every fourth lane.
template <class V, class Combine>
INLINE auto fold(V x, Combine combine) {
  typedef decltype(+x[0]) Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  write(quads, x);
  UNROLLED
  for (int i = 1; i < kLanes / 4; ++i) quads[0] = combine(quads[0], quads[i]);
  return quads[0];
}

template <class V, class Combine>
INLINE auto reduce(V x, Combine combine) {
  auto quad = fold(x, combine);
  quad = combine(quad, decltype(quad){quad[2], quad[3], quad[0], quad[1]});
  return combine(quad, decltype(quad){quad[1], quad[0], quad[3], quad[2]})[0];
}

INLINE float sum_of(Vec x) {
  return reduce(x, [](auto a, auto b) { return a + b; });
}

INLINE float max_of(Vec x) {
  return reduce(x, [](auto a, auto b) { return a > b ? a : b; });
}

// Calls `body` with a value of the floating-point type that `format` names.
template <class Body>
INLINE void with_type(Format format, Body body) {
  if (format == Format::float32) return body(float{});
  if (format == Format::float16) return body(Float16{});
  if (format == Format::bfloat16) return body(BFloat16{});
}

}  // namespace ferrule::FERRULE_ISA
