// Functions and sums built from correctly rounded steps, because libm differs between machines.
#pragma once

#include "simd.h"

namespace jaxllm {
namespace {

constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

// Ties go to even. For magnitudes below 2^22.
INLINE Ints nearest(Floats x) { return (Ints)((Words)(x + kRounder) - (Words)splat(kRounder)); }

INLINE Floats exp(Floats x) {
  const Floats shifted = fma(x, splat(0x1.715476p0f), splat(kRounder)), n = shifted - kRounder;
  const Floats r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
  Floats series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f})
    series = fma(series, r, splat(term));
  const Floats result = series * (Floats)(((Words)shifted + 127) << 23);
  return x < -87.f ? Floats{} : x > 88.f ? splat(INFINITY) : result;
}

// For finite x that is not negative.
INLINE Floats log(Floats x) {
  const Ints exponent = (Ints)((Words)x - 0x3f3504f3) >> 23;  // so m is within sqrt(2) of 1
  const Floats m = (Floats)((Words)x - ((Words)exponent << 23)), n = to_floats(exponent);
  const Floats s = (m - 1.f) / (m + 1.f), square = s * s;
  Floats series = splat(2.f / 9);
  for (float term : {2.f / 7, 2.f / 5, 2.f / 3, 2.f}) series = fma(series, square, splat(term));
  const Floats result = fma(n, splat(kLn2High), fma(n, splat(kLn2Low), series * s));
  return x > 0.f ? result : x == 0.f ? splat(-INFINITY) : splat(NAN);
}

INLINE Floats tanh(Floats x) { return 1.f - 2.f / (exp(x + x) + 1.f); }
INLINE Floats silu(Floats x) { return x / (1.f + exp(-x)); }
INLINE Floats gelu_tanh(Floats x) {
  return x / (1.f + exp(-1.5957691216f * x * fma(x * x, splat(0.044715f), splat(1.f))));
}
INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exp(-x)); }
INLINE Floats quick_gelu(Floats x) { return x / (1.f + exp(-1.702f * x)); }
INLINE Floats relu2(Floats x) { return x < 0.f ? Floats{} : x * x; }
INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

// log(1 + e) is 2 atanh(e / (2 + e)), whose series keeps the digits of a small e.
INLINE Floats softplus(Floats x) {
  const Floats e = exp(-magnitude(x)), s = e / (2.f + e), square = s * s;
  Floats series = splat(2.f / 13);
  for (float term : {2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f})
    series = fma(series, square, splat(term));
  return fma(series, s, larger(x, Floats{}));
}

// The normal tail is exp(-x^2 / 2) times a smooth function of t, fitted here to within 5e-8.
INLINE Floats gelu(Floats x) {
  const Floats t = 1.f / fma(magnitude(x), splat(0.35f), splat(1.f));
  Floats fit = splat(-0.029552175f);
  for (float term : {0.14589079f, -0.2595445f, 0.16337602f, -0.025868922f, 0.1066133f, 0.1195703f,
                     0.13989554f, 0.13961962f})
    fit = fma(fit, t, splat(term));
  const Floats tail = fit * t * exp(-0.5f * x * x);
  return x * (x < 0.f ? tail : 1.f - tail);
}

// Folds the upper half of the lanes onto the lower until one is left.
template <class Combine>
INLINE float fold(Floats x, const Combine& combine) {
  typedef float Four __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  std::memcpy(parts, &x, sizeof x);
  UNROLL for (int half = kLanes / 8; half > 0; half /= 2)
    UNROLL for (int i = 0; i < half; ++i) parts[i] = combine(parts[i], parts[i + half]);
  return combine(combine(parts[0][0], parts[0][2]), combine(parts[0][1], parts[0][3]));
}

INLINE float largest_lane(Floats x) {
  return fold(x, [](auto a, auto b) { return a > b ? a : b; });
}

inline float largest(const float* x, int64_t size) {
  Floats peaks = splat(-INFINITY);
  for_vectors(size, [&](int64_t i, int n) INLINE_LAMBDA {
    peaks = larger(peaks, lane_numbers() < n ? load(x + i, n) : peaks);
  });
  return largest_lane(peaks);
}

// NaN if any value is not finite.
INLINE float largest_magnitude(const float* x, int64_t size) {
  Floats peaks = {}, poison = {};
  for_vectors(size, [&](int64_t i, int n) INLINE_LAMBDA {
    peaks = larger(peaks, magnitude(load(x + i, n)));
    poison += load(x + i, n) * 0.f;
  });
  return any(poison != poison) ? NAN : largest_lane(peaks);
}

// Sums term(offset, lanes in use) in one order for every width: 16 running sums, folded in halves.
template <class Term>
INLINE float sum(int64_t n, const Term& term) {
  constexpr int kVectors = 16 / kLanes;
  Floats sums[kVectors] = {};
  int64_t i = 0;
  for (; i + 16 <= n; i += 16)
    UNROLL for (int v = 0; v < kVectors; ++v) sums[v] += term(i + v * kLanes, kLanes);
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const int count = static_cast<int>(std::min<int64_t>(n - i - v * kLanes, kLanes));
    if (count > 0) sums[v] += lane_numbers() < count ? term(i + v * kLanes, count) : Floats{};
  }
  UNROLL for (int half = kVectors / 2; half > 0; half /= 2)
    UNROLL for (int v = 0; v < half; ++v) sums[v] += sums[v + half];
  return fold(sums[0], [](auto a, auto b) { return a + b; });
}

}  // namespace
}  // namespace jaxllm
