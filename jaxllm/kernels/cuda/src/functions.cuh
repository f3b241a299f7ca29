// Functions and sums with the very steps of the CPU's functions.h.
#pragma once

#include "numbers.cuh"

constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
constexpr int kRounderBits = 0x4b400000;

DEVICE int nearest(float x) { return __float_as_uint(x + kRounder) - kRounderBits; }

DEVICE float exact_exp(float x) {
  const float shifted = fmaf(x, 0x1.715476p0f, kRounder), n = shifted - kRounder;
  const float r = fmaf(n, -kLn2Low, fmaf(n, -kLn2High, x));
  float series = fmaf(fmaf(fmaf(1.f / 5040, r, 1.f / 720), r, 1.f / 120), r, 1.f / 24);
  series = fmaf(fmaf(fmaf(fmaf(series, r, 1.f / 6), r, 1.f / 2), r, 1.f), r, 1.f);
  const float result = series * __uint_as_float((__float_as_uint(shifted) + 127) << 23);
  return x < -87.f ? 0.f : x > 88.f ? INF : result;
}

DEVICE float exact_log(float x) {
  const int exponent = int(__float_as_uint(x) - 0x3f3504f3) >> 23;
  const float m = __uint_as_float(__float_as_uint(x) - (unsigned(exponent) << 23)), n = exponent;
  const float s = (m - 1.f) / (m + 1.f), square = s * s;
  float series = fmaf(fmaf(2.f / 9, square, 2.f / 7), square, 2.f / 5);
  series = fmaf(fmaf(series, square, 2.f / 3), square, 2.f);
  const float result = fmaf(n, kLn2High, fmaf(n, kLn2Low, series * s));
  return x > 0.f ? result : x == 0.f ? -INF : NOT_A_NUMBER;
}

DEVICE float exact_tanh(float x) { return 1.f - 2.f / (exact_exp(x + x) + 1.f); }

DEVICE float magnitude(float x) { return __uint_as_float(__float_as_uint(x) & 0x7fffffff); }

DEVICE float exact_softplus(float x) {
  const float e = exact_exp(-magnitude(x)), s = e / (2.f + e), square = s * s;
  float series = fmaf(fmaf(fmaf(2.f / 13, square, 2.f / 11), square, 2.f / 9), square, 2.f / 7);
  series = fmaf(fmaf(fmaf(series, square, 2.f / 5), square, 2.f / 3), square, 2.f);
  return fmaf(series, s, x > 0.f ? x : 0.f);
}

DEVICE float exact_gelu(float x) {
  const float t = 1.f / fmaf(magnitude(x), 0.35f, 1.f);
  float fit = fmaf(fmaf(fmaf(-0.029552175f, t, 0.14589079f), t, -0.2595445f), t, 0.16337602f);
  fit = fmaf(fmaf(fmaf(fit, t, -0.025868922f), t, 0.1066133f), t, 0.1195703f);
  fit = fmaf(fmaf(fit, t, 0.13989554f), t, 0.13961962f);
  const float tail = fit * t * exact_exp(-0.5f * x * x);
  return x * (x < 0.f ? tail : 1.f - tail);
}

enum class Function {
  identity, exp, log, tanh, silu, gelu_tanh, sigmoid, softplus, relu2, gelu, quick_gelu, sqrt
};

template <Function F>
DEVICE float apply(float x) {
  if constexpr (F == Function::exp) return exact_exp(x);
  if constexpr (F == Function::log) return exact_log(x);
  if constexpr (F == Function::tanh) return exact_tanh(x);
  if constexpr (F == Function::silu) return x / (1.f + exact_exp(-x));
  if constexpr (F == Function::gelu_tanh)
    return x / (1.f + exact_exp(-1.5957691216f * x * fmaf(x * x, 0.044715f, 1.f)));
  if constexpr (F == Function::sigmoid) return 1.f / (1.f + exact_exp(-x));
  if constexpr (F == Function::softplus) return exact_softplus(x);
  if constexpr (F == Function::relu2) return x < 0.f ? 0.f : x * x;
  if constexpr (F == Function::gelu) return exact_gelu(x);
  if constexpr (F == Function::quick_gelu) return x / (1.f + exact_exp(-1.702f * x));
  if constexpr (F == Function::sqrt) return sqrtf(x);
  return x;
}

// Each of these combines the values of `Lanes` neighbouring lanes, the far halves first.
template <int Lanes, class T>
DEVICE T lanes_sum(T x) {
  UNROLL for (int half = Lanes / 2; half; half /= 2) x += __shfl_xor_sync(kWarp, x, half);
  return x;
}
template <int Lanes>
DEVICE float lanes_peak(float x) {
  UNROLL for (int half = Lanes / 2; half; half /= 2) x = fmaxf(x, __shfl_xor_sync(kWarp, x, half));
  return x;
}
// Of magnitudes, by their bits. NaN if any is not finite.
template <int Lanes>
DEVICE float lanes_largest_magnitude(int bits) {
  UNROLL for (int half = Lanes / 2; half; half /= 2)
    bits = greater(bits, __shfl_xor_sync(kWarp, bits, half));
  return bits < 0x7f800000 ? __uint_as_float(bits) : NOT_A_NUMBER;
}
DEVICE int magnitude_bits(float x) { return __float_as_uint(x) & 0x7fffffff; }

// A block's sum in the CPU's order: 16 running sums, folded in halves. That order is a chain, so
// the first warp does nothing but add, while the others work out the next terms.
template <int Threads>
struct OrderedSum {
  static constexpr int kEach = 8, kFillers = Threads - 32, kTerms = kEach * kFillers;
  float terms[2][kTerms], result;

  template <class Term>
  DEVICE float of(int size, const Term& term) {
    float sum = 0.f;
    for (int first = 0, turn = 0; first < size; first += kTerms, turn ^= 1) {
      if (warp() > 0) {
        float own[kEach];
        const int at = threadIdx.x - 32;
        UNROLL for (int i = 0; i < kEach; ++i)
          own[i] = term(lesser(first + at + i * kFillers, size - 1));
        UNROLL for (int i = 0; i < kEach; ++i)
          terms[turn][at + i * kFillers] = first + at + i * kFillers < size ? own[i] : 0.f;
      }
      __syncthreads();
      if (warp() == 0) {
        const int count = ceil_div(lesser(size - first, kTerms), 16);
        const float* column = terms[turn] + lane() % 16;
        _Pragma("unroll 32") for (int i = 0; i < count; ++i) sum += column[16 * i];
      }
    }
    if (warp() == 0) sum = lanes_sum<16>(sum);
    if (threadIdx.x == 0) result = sum;
    __syncthreads();
    return result;
  }
};
