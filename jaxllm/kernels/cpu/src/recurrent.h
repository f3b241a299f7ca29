// The short convolution, and the recurrence that the gated delta rule and Mamba-2 share.
#pragma once

#include <numeric>
#include <vector>

#include "functions.h"
#include "kernels.h"
#include "threads.h"

namespace jaxllm {
namespace {

constexpr int64_t kChannels = 512;  // in one task of a convolution

void convolve(const Convolution& op) {
  const int64_t earlier = op.width - 1, stride = op.channels;
  const auto run = [&](int64_t task) {
    const int64_t first = task * kChannels, count = std::min(kChannels, stride - first);
    for (int64_t t = 0; t < op.tokens; ++t) {
      float* tail = op.tails + op.seq[t] * earlier * stride + first;
      if (op.column[t] == 0)
        for (int64_t d = 0; d < earlier; ++d) std::fill_n(tail + d * stride, count, 0.f);
      const float *x = op.x + t * stride + first, *weight = op.weight + first;
      const float* bias = op.bias ? op.bias + first : nullptr;
      float* out = op.out + t * stride + first;
      const bool activated = op.silu;
      for_vectors(count, [=](int64_t i, int n) INLINE_LAMBDA {
        Floats y = bias ? load(bias + i, n) : Floats{};
        for (int64_t d = 0; d <= earlier; ++d) {
          const Floats input = load(d < earlier ? tail + d * stride + i : x + i, n);
          y = fma(load(weight + d * stride + i, n), input, y);
          if (d > 0) store(tail + (d - 1) * stride + i, input, n);
        }
        store(out + i, activated ? silu(y) : y, n);
      });
    }
  };
  parallel_for(ceil_div(op.channels, kChannels), run);
}

// A token's scalars for one head. With them both rules take this form, on q and k as they are:
//   change = write * (v - erase * k S)
//   y = read * (decay * q S + overlap * change) + skip * v
//   S = decay * S + outer(k, change)
struct Rates {
  float decay, erase, write, overlap, read, skip;
};

INLINE Rates rates_of(const Recurrence& op, int64_t t, int64_t head) {
  const int64_t own = t * op.heads + head, at = (t * op.key_heads + op.key_head[head]) * op.key_dim;
  const auto dot = [&](const float* a, const float* b) {
    return sum(op.key_dim, [&](int64_t i, int) { return load(a + at + i) * load(b + at + i); });
  };
  const float step = std::clamp(softplus(splat(op.step[own] + op.step_bias[head]))[0],
                                op.least_step, op.most_step);
  const float decay = exp(splat(-op.rate[head] * step))[0], overlap = dot(op.q, op.k);
  if (!op.beta) return {decay, 0.f, step, overlap, op.scale, op.skip[head]};
  const auto unit = [&](const float* x) { return 1.f / std::sqrt(dot(x, x) + 1e-6f); };
  const float key = unit(op.k), beta = sigmoid(splat(op.beta[own]))[0];
  return {decay, decay * key, beta * key, overlap, op.scale * unit(op.q), 0.f};
}

constexpr int kParts = 4;  // a sum over the keys is four chains, to give a GPU four lanes for it
constexpr int kAcross = kPanel / kLanes;

// Advances one panel of a head's matrix by one token. The panel stays in the first-level cache.
template <bool Delta>
INLINE void advance(float* __restrict panel, int64_t key_dim, const float* q, const float* k,
                    const float* v, const Rates rates, float* out) {
  Floats by_key[kParts][kAcross], by_query[kParts][kAcross];
  const int64_t rows = key_dim / kParts;
  for (int part = 0; part < kParts; ++part) {
    Floats keyed[kAcross] = {}, queried[kAcross] = {};
    for (int64_t row = part * rows; row < (part + 1) * rows; ++row)
      UNROLL for (int c = 0; c < kAcross; ++c) {
        const Floats old = load(panel + row * kPanel + c * kLanes);
        if (Delta) keyed[c] = fma(old, splat(k[row]), keyed[c]);
        queried[c] = fma(old, splat(q[row]), queried[c]);
      }
    UNROLL for (int c = 0; c < kAcross; ++c)
      by_key[part][c] = keyed[c], by_query[part][c] = queried[c];
  }
  Floats change[kAcross];
  UNROLL for (int c = 0; c < kAcross; ++c) {
    const auto total = [&](const auto& x) { return (x[0][c] + x[2][c]) + (x[1][c] + x[3][c]); };
    const Floats value = load(v + c * kLanes);
    change[c] = rates.write * (Delta ? fma(splat(-rates.erase), total(by_key), value) : value);
    const Floats y = fma(splat(rates.overlap), change[c], rates.decay * total(by_query));
    store(out + c * kLanes, fma(splat(rates.skip), value, rates.read * y));
  }
  for (int64_t row = 0; row < key_dim; ++row) {
    const Floats key = splat(k[row]);
    UNROLL for (int c = 0; c < kAcross; ++c) {
      float* at = panel + row * kPanel + c * kLanes;
      store(at, fma(key, change[c], rates.decay * load(at)));
    }
  }
}

// Takes one panel through all the tokens of one sequence.
template <bool Delta>
void walk(const Recurrence& op, const Rates* rates, const int32_t* tokens, int64_t count,
          int64_t index) {
  const int64_t panels = op.value_dim / kPanel, head = index / panels, size = op.key_dim * kPanel;
  float* panel = op.states + (op.seq[tokens[0]] * op.heads * panels + index) * size;
  if (op.column[tokens[0]] == 0) std::fill_n(panel, size, 0.f);
  const auto key = [&](int64_t t) { return (t * op.key_heads + op.key_head[head]) * op.key_dim; };
  const auto value = [&](int64_t t) { return t * op.heads * op.value_dim + index * kPanel; };
  const auto fetch = [](const float* x, int64_t n) {
    for (int64_t i = 0; i < n; i += 16) __builtin_prefetch(x + i);
  };
  for (int64_t i = 0; i < count; ++i) {
    // A head's tokens lie pages apart, which is further than the hardware looks ahead.
    const int64_t t = tokens[i], next = tokens[std::min(i + 1, count - 1)];
    fetch(op.q + key(next), op.key_dim), fetch(op.k + key(next), op.key_dim);
    fetch(op.v + value(next), kPanel), fetch(op.out + value(next), kPanel);
    advance<Delta>(panel, op.key_dim, op.q + key(t), op.k + key(t), op.v + value(t),
                   rates[head * op.tokens + t], op.out + value(t));
  }
}

void recurrence(const Recurrence& op) {
  auto* rates = static_cast<Rates*>(scratch(Purpose::shared, op.heads * op.tokens * sizeof(Rates)));
  parallel_for(op.tokens, [&](int64_t t) {
    for (int64_t head = 0; head < op.heads; ++head)
      rates[head * op.tokens + t] = rates_of(op, t, head);
  });

  std::vector<int32_t> order(op.tokens), starts;
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return op.seq[a] < op.seq[b]; });
  for (int32_t i = 0; i <= op.tokens; ++i)
    if (i == 0 || i == op.tokens || op.seq[order[i]] != op.seq[order[i - 1]]) starts.push_back(i);

  // Sequences take turns, so that every thread has its share of a long prompt.
  const int64_t sequences = starts.size() - 1, panels = op.heads * op.value_dim / kPanel;
  parallel_for(panels * sequences, [&](int64_t task) {
    const int32_t* start = &starts[task % sequences];
    (op.beta ? walk<true> : walk<false>)(op, rates, &order[*start], start[1] - *start,
                                         task / sequences);
  });
}

}  // namespace
}  // namespace jaxllm
