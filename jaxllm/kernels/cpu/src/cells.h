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

// A head, and the row of the rotary table for its position.
template <class T>
struct Head {
  const T* values;
  const float* angles;
};

// Widens some heads and rotates them, into rows that are `stride` apart.
template <class T, int Count>
INLINE void rotate(const Head<T> (&heads)[Count], int64_t head_dim, int64_t rope_dims, float* out,
                   int64_t stride) {
  if constexpr (std::is_same_v<T, int8_t>) {
    Head<float> wide[Count];
    for (int h = 0; h < Count; ++h) {
      wide[h] = {out + h * stride, heads[h].angles};
      for_vectors(head_dim, [&](int64_t i, int n) INLINE_LAMBDA {
        store(out + h * stride + i, load_head(heads[h].values, head_dim, i, n), n);
      });
    }
    rotate(wide, head_dim, rope_dims, out, stride);
  } else {
    const int64_t half = rope_dims / 2;
    for_vectors(half, [&](int64_t i, int n) INLINE_LAMBDA {
      for (int h = 0; h < Count; ++h) {
        const auto [values, angles] = heads[h];
        const Floats a = load(values + i, n), b = load(values + half + i, n);
        const Floats cos = load(angles + i, n), sin = load(angles + half + i, n);
        store(out + h * stride + i, fma(a, cos, -(b * sin)), n);
        store(out + h * stride + half + i, fma(b, cos, a * sin), n);
      }
    });
    for_vectors(head_dim - 2 * half, [&](int64_t i, int n) INLINE_LAMBDA {
      for (int h = 0; h < Count; ++h)
        store(out + h * stride + 2 * half + i, load(heads[h].values + 2 * half + i, n), n);
    });
  }
}

// `query` counts the heads of all tokens.
void rotate_query(const Attention& op, int64_t query, int64_t position, float* out) {
  const Head<float> head[] = {{op.q + query * op.head_dim, op.rope + position * op.rope_dims}};
  rotate(head, op.head_dim, op.rope_dims, out, 0);
}

}  // namespace
}  // namespace jaxllm
