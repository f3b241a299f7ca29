// Norms and element-wise functions.
#pragma once

#include "functions.h"
#include "kernels.h"
#include "threads.h"

namespace jaxllm {
namespace {

constexpr int64_t kGrain = 8192;  // fewer values than this are not worth another thread

void norm_row(const float* x, const float* weight, const float* bias, float eps, float* out,
              int64_t size) {
  const auto value = [&](int64_t i, int n) { return load(x + i, n); };
  const float mean = bias ? sum(size, value) / size : 0.f;
  const auto square = [&](int64_t i, int n) { return (value(i, n) - mean) * (value(i, n) - mean); };
  const float scale = 1.f / std::sqrt(sum(size, square) / size + eps);
  for_vectors(size, [&](int64_t i, int n) {
    const Floats y = (value(i, n) - mean) * scale * load(weight + i, n);
    store(out + i, bias ? y + load(bias + i, n) : y, n);
  });
}

void norm(const Norm& op) {
  const int64_t step = ceil_div(kGrain, op.size);
  parallel_for(ceil_div(op.rows, step), [&](int64_t task) {
    for (int64_t row = task * step; row < std::min((task + 1) * step, op.rows); ++row)
      norm_row(op.x + row * op.size, op.weight, op.bias, op.eps, op.out + row * op.size, op.size);
  });
}

// A sampler has often filtered out most logits already.
INLINE Floats sparse_exp(Floats x) { return any(x != -INFINITY) ? exp(x) : Floats{}; }

template <Floats (*function)(Floats)>
void apply_function(const float* x, const float* factor, float* out, int64_t size) {
  for_vectors(size, [&](int64_t i, int n) INLINE_LAMBDA {
    const Floats y = function(load(x + i, n));
    store(out + i, factor ? y * load(factor + i, n) : y, n);
  });
}

void apply_run(Function function, const float* x, const float* factor, float* out, int64_t size) {
  switch (function) {
    case Function::exp: return apply_function<sparse_exp>(x, factor, out, size);
    case Function::log: return apply_function<log>(x, factor, out, size);
    case Function::tanh: return apply_function<tanh>(x, factor, out, size);
    case Function::silu: return apply_function<silu>(x, factor, out, size);
    case Function::gelu_tanh: return apply_function<gelu_tanh>(x, factor, out, size);
    case Function::sigmoid: return apply_function<sigmoid>(x, factor, out, size);
    case Function::softplus: return apply_function<softplus>(x, factor, out, size);
    case Function::relu2: return apply_function<relu2>(x, factor, out, size);
    case Function::gelu: return apply_function<gelu>(x, factor, out, size);
    case Function::quick_gelu: return apply_function<quick_gelu>(x, factor, out, size);
  }
}

void apply(Function function, const float* x, const float* factor, float* out, int64_t size) {
  parallel_for(ceil_div(size, kGrain), [&](int64_t task) {
    const int64_t first = task * kGrain, count = std::min(kGrain, size - first);
    apply_run(function, x + first, factor ? factor + first : nullptr, out + first, count);
  });
}

void multiply_add(const float* a, const float* b, const float* c, float* out, int64_t size) {
  for_vectors(size, [&](int64_t i, int n) {
    store(out + i, fma(load(a + i, n), load(b + i, n), load(c + i, n)), n);
  });
}

void weighted_sum(const WeightedSum& op) {
  const int64_t step = ceil_div(4 * kGrain, op.terms * op.size);
  parallel_for(ceil_div(op.tokens, step), [&](int64_t task) {
    for (int64_t token = task * step; token < std::min((task + 1) * step, op.tokens); ++token)
      for_vectors(op.size, [&](int64_t i, int n) INLINE_LAMBDA {
        Floats sum = {};
        for (int64_t term = token * op.terms; term < (token + 1) * op.terms; ++term)
          sum = fma(load(op.x + op.rows[term] * op.size + i, n), splat(op.shares[term]), sum);
        store(op.out + token * op.size + i, sum, n);
      });
  });
}

float total(const float* x, int64_t size) {
  return sum(size, [&](int64_t i, int n) { return load(x + i, n); });
}

Floats log_mass(const float* x, float peak, int64_t size) {
  const auto p = [&](int64_t i, int n) INLINE_LAMBDA { return sparse_exp(load(x + i, n) - peak); };
  return log(splat(sum(size, p)));
}

void log_softmax(const float* x, float* out, int64_t size) {
  const float peak = largest(x, size);
  const Floats shift = log_mass(x, peak, size);
  for_vectors(size, [&](int64_t i, int n) { store(out + i, load(x + i, n) - peak - shift, n); });
}

}  // namespace
}  // namespace jaxllm
