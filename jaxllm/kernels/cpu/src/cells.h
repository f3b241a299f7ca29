// How a pool stores the heads of a cell: as floats of some width, or as 8-bit codes.
#pragma once

#include "functions.h"
#include "kernels.h"

namespace jaxllm {
namespace {

// A head of int8_t is its codes, then a float16 scale for each kScaled of them, as in cells.py.
constexpr int kScaled = 32;

template <class T>
constexpr int64_t stored_size(int64_t head_dim) {
  return head_dim + (std::is_same_v<T, int8_t> ? 2 * ceil_div(head_dim, kScaled) : 0);
}

// `n` values of a head from `i`, a multiple of kLanes.
template <class T>
INLINE Floats load_head(const T* head, int64_t head_dim, int64_t i, int n) {
  if constexpr (std::is_same_v<T, int8_t>) {
    return load(head + i, n) * splat(read<F16>(head + head_dim + 2 * (uint64_t(i) / kScaled)));
  } else {
    return load(head + i, n);
  }
}

template <class T>
void store_head(T* head, const float* x, int64_t head_dim) {
  for_vectors(head_dim, [&](int64_t i, int n) INLINE_LAMBDA {
    store(head + i, load(x + i, n), n);
  });
}

inline void store_head(int8_t* head, const float* x, int64_t head_dim) {
  for (int64_t first = 0; first < head_dim; first += kScaled) {
    const int64_t size = std::min<int64_t>(kScaled, head_dim - first);
    F16 stored[kLanes];
    store(stored, splat(largest_magnitude(x + first, size) * (1.f / 127)));
    std::memcpy(head + head_dim + 2 * (first / kScaled), stored, sizeof(F16));
    const Floats scale = load(stored);
    for_vectors(size, [&](int64_t i, int n) INLINE_LAMBDA {
      const Floats ratio = scale > 0.f ? load(x + first + i, n) / scale : Floats{};
      const Ints codes = nearest(-larger(-larger(ratio, splat(-127.f)), splat(-127.f)));
      for (int lane = 0; lane < n; ++lane) head[first + i + lane] = codes[lane];
    });
  }
}

// Widens one head and rotates it to `position`.
template <class T>
INLINE void rotate(const Attention& op, const T* head, int64_t position, float* out) {
  if constexpr (std::is_same_v<T, int8_t>) {
    for_vectors(op.head_dim, [&](int64_t i, int n) INLINE_LAMBDA {
      store(out + i, load_head(head, op.head_dim, i, n), n);
    });
    return rotate(op, out, position, out);
  }
  const int64_t half = op.rope_dims / 2;
  const float* angles = op.rope + position * op.rope_dims;
  for_vectors(half, [&](int64_t i, int n) INLINE_LAMBDA {
    const Floats a = load(head + i, n), b = load(head + half + i, n);
    const Floats cos = load(angles + i, n), sin = load(angles + half + i, n);
    store(out + i, fma(a, cos, -(b * sin)), n);
    store(out + half + i, fma(b, cos, a * sin), n);
  });
  for_vectors(op.head_dim - 2 * half, [&](int64_t i, int n) INLINE_LAMBDA {
    store(out + 2 * half + i, load(head + 2 * half + i, n), n);
  });
}

}  // namespace
}  // namespace jaxllm
