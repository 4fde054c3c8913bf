// Element-wise functions, good to a few parts in 1e7. All of them pass NaN on.
#pragma once

#include "vec.h"

namespace ferrule::FERRULE_ISA {

template <class... Rest>
INLINE Vec polynomial(Vec x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return (void)x, splat(constant);
  } else {
    return fma(polynomial(x, rest...), x, splat(constant));
  }
}

// For x <= 0. Exactly 1 at 0, and exactly 0 where the result would be subnormal.
INLINE Vec exp(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves a biased exponent in the low bits
  Vec shifted = fma(x, splat(1.44269504f), splat(kRounder)), n = shifted - kRounder;
  Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));  // x - n ln 2
  Vec series =
      polynomial(r, 1.f, 1.f, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
  return x < -86.f ? Vec{} : series * Vec(Bits(shifted) << 23);
}

INLINE Vec sigmoid(Vec x) {
  Vec e = exp(-abs(x));
  return (x < 0.f ? e : splat(1)) / (1.f + e);
}

INLINE Vec tanh(Vec x) {
  Vec e = exp(-2.f * abs(x)), far = (1.f - e) / (1.f + e);
  Vec near = x * polynomial(x * x, 1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835);
  return abs(x) < 0.25f ? near : x < 0.f ? -far : far;
}

// Abramowitz and Stegun's formula 7.1.26 for erfc.
INLINE Vec normal_cdf(Vec x) {
  Vec z = abs(x) * 0.707106781f, t = 1.f / fma(z, splat(0.3275911f), splat(1));
  Vec series =
      polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  Vec tail = 0.5f * t * series * exp(-z * z);
  return x < 0.f ? tail : 1.f - tail;
}

INLINE Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::none:
      break;
    case Activation::silu:
      return x * sigmoid(x);
    case Activation::gelu:
      return x * normal_cdf(x);
    case Activation::gelu_tanh:
      return x * sigmoid(1.595769122f * fma(0.044715f * x * x, x, x));
    case Activation::relu:
      return x < 0.f ? Vec{} : x;
    case Activation::relu2:
      return x < 0.f ? Vec{} : x * x;
    case Activation::sigmoid:
      return sigmoid(x);
  }
  return x;
}

}  // namespace ferrule::FERRULE_ISA
