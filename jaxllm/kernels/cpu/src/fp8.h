// Products with 8-bit floats. Each weight is widened and scaled to the float32 that it stands for,
// and the sums are those of a plain product.
#pragma once

#include "bytes.h"
#include "panel.h"

namespace jaxllm {
namespace {

struct Fp8Panel {
  const E4M3* codes;  // [depth][kPanel]
  const float* d;     // [depth / block][kPanel]
  int64_t depth, block;

  // Calls body(input, vector, weights) on `Vectors` from `column` on, in the order of the inputs.
  template <int Vectors, class Body>
  INLINE void read(int column, const Body& body) const {
    const float* factors = d + column;
    for (int64_t first = 0; first < depth; first += block, factors += kPanel) {
      __builtin_prefetch(factors + 2 * kPanel);
      Floats steps[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) steps[v] = load(factors + v * kLanes) * kE4M3Unit;
      _Pragma("GCC unroll 2") for (int64_t k = first; k < first + block; ++k) {
        __builtin_prefetch(codes + k * kPanel + 4096, 0, 2);
        UNROLL for (int v = 0; v < Vectors; ++v)
          body(k, v, load(codes + k * kPanel + column + v * kLanes) * steps[v]);
      }
    }
  }

  // A few rows widen the weights as they come.
  template <int Rows>
  void multiply(const float* x, float (*out)[kPanel]) const {
    constexpr int kVectors = std::min(Rows <= 2 ? 4 : 2, kPanel / kLanes);
    for (int column = 0; column < kPanel; column += kVectors * kLanes) {
      Floats sums[Rows][kVectors] = {};
      read<kVectors>(column, [&](int64_t k, int v, Floats weights) INLINE_LAMBDA {
        UNROLL for (int r = 0; r < Rows; ++r)
          sums[r][v] = fma(splat(x[r * depth + k]), weights, sums[r][v]);
      });
      UNROLL for (int r = 0; r < Rows; ++r)
        UNROLL for (int v = 0; v < kVectors; ++v) store(out[r] + column + v * kLanes, sums[r][v]);
    }
  }

  void widen(float* panel) const {
    read<kPanel / kLanes>(0, [&](int64_t k, int v, Floats weights) INLINE_LAMBDA {
      store(panel + k * kPanel + v * kLanes, weights);
    });
  }
};

}  // namespace
}  // namespace jaxllm
