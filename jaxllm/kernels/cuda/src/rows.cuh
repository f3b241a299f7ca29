// Norms, sums along a row, and element-wise arithmetic.
#pragma once

#include "functions.cuh"

// A layer norm if there is a bias, else an RMS norm.
struct NormWeights {
  const float *weight, *bias;
  float eps;

  struct Moments { float mean, scale; };

  template <int Threads>
  DEVICE Moments measure(const float* x, int size, OrderedSum<Threads>& sum) const {
    const float mean = bias ? sum.of(size, [&](int i) { return x[i]; }) / size : 0.f;
    const float squares = sum.of(size, [&](int i) { return (x[i] - mean) * (x[i] - mean); });
    return {mean, 1.f / sqrtf(squares / size + eps)};
  }
  DEVICE float normalize(float x, Moments row, float factor, float offset) const {
    const float y = (x - row.mean) * row.scale * factor;
    return bias ? y + offset : y;
  }
};

// A block for each row. A token has `heads` rows.
template <int Threads>
struct Norm : Launched<Threads> {
  using Shared = OrderedSum<Threads>;
  NormWeights norm;
  const float* x;
  const int* count;
  float* out;
  int size, heads;

  DEVICE void run(Shared& sum) const {
    const Size start = Size(blockIdx.x) * size;
    if (int(blockIdx.x) / heads >= *count) {
      for (int i = threadIdx.x; i < size; i += Threads) out[start + i] = 0.f;
      return;
    }
    const auto row = norm.measure(x + start, size, sum);
    for (int i = threadIdx.x; i < size; i += Threads)
      out[start + i] =
          norm.normalize(x[start + i], row, norm.weight[i], norm.bias ? norm.bias[i] : 0.f);
  }
};

template <int Threads>
struct Total : Launched<Threads> {
  using Shared = OrderedSum<Threads>;
  const float* x;
  float* out;
  int size;

  DEVICE void run(Shared& sum) const {
    const float total = sum.of(size, [&](int i) { return x[Size(blockIdx.x) * size + i]; });
    if (threadIdx.x == 0) out[blockIdx.x] = total;
  }
};

template <int Threads>
struct LogSoftmax : Launched<Threads> {
  struct Shared {
    OrderedSum<Threads> sum;
    float peaks[32];
  };
  const float* x;
  float* out;
  int size;

  // Calls body(i, row[i]) across the row, with many loads in flight.
  template <class Body>
  DEVICE void across(const float* row, const Body& body) const {
    constexpr int kEach = 16;
    for (int first = threadIdx.x; first < size; first += kEach * Threads) {
      float own[kEach];
      UNROLL for (int i = 0; i < kEach; ++i) own[i] = row[lesser(first + i * Threads, size - 1)];
      UNROLL for (int i = 0; i < kEach; ++i)
        if (first + i * Threads < size) body(first + i * Threads, own[i]);
    }
  }

  DEVICE void run(Shared& shared) const {
    const Size start = Size(blockIdx.x) * size;
    float peak = -INF;
    across(x + start, [&](int, float value) { peak = fmaxf(peak, value); });
    peak = lanes_peak<32>(peak);
    if (lane() == 0) shared.peaks[warp()] = peak;
    __syncthreads();
    peak = lanes_peak<32>(shared.peaks[lane() % (Threads / 32)]);
    const float mass = shared.sum.of(size, [&](int i) { return exact_exp(x[start + i] - peak); });
    const float log_mass = exact_log(mass);
    across(x + start, [&](int i, float value) { out[start + i] = value - peak - log_mass; });
  }
};

// Block (token, part of its values): the token's rows of x times their shares, added in order.
template <int Terms>
struct WeightedSum : Launched<256> {
  const float *x, *shares;
  const int *rows, *count;
  float* out;
  int size;

  DEVICE void run(Shared&) const {
    const int token = blockIdx.x, i = blockIdx.y * kThreads + threadIdx.x;
    if (i >= size) return;
    float sum = 0.f;
    if (token < *count) {
      _Pragma("unroll 16") for (int term = 0; term < Terms; ++term) {
        const Size at = Size(token) * Terms + term;
        sum = fmaf(x[Size(rows[at]) * size + i], shares[at], sum);
      }
    }
    out[Size(token) * size + i] = sum;
  }
};

// An operand of element-wise work. Each of its values may serve `repeat` results in a row.
struct Operand {
  const float* values;
  Size repeat;
  DEVICE float operator[](Size i) const { return values[repeat ? i / repeat : i]; }
};

// F(x), then times `factor` and plus `addend`, fused, or over `divisor`, as far as they are given.
// With a `count`, tokens of `width` values from that one on give zeros.
template <Function F>
struct Elementwise : Launched<256> {
  Operand x, factor, addend, divisor;
  const int* count;
  float* out;
  Size size, width;

  DEVICE void run(Shared&) const {
    const Size i = Size(blockIdx.x) * kThreads + threadIdx.x;
    if (i >= size) return;
    float y = 0.f;
    if (!count || i < *count * width) {
      y = apply<F>(x[i]);
      if (factor.values) y = addend.values ? fmaf(y, factor[i], addend[i]) : y * factor[i];
      if (divisor.values) y /= divisor[i];
    }
    out[i] = y;
  }
};
