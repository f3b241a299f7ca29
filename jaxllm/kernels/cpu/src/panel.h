// The product of some rows with one panel, [depth][kPanel].
// Lanes are outputs, and each output is one chain of FMAs along the depth, so neither the number
// of rows nor the width of a vector changes a bit.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace jaxllm {
namespace {

// Two accumulators each. Rows that lie a multiple of 4 KB apart share one set of the nearest cache,
// which has room for eight.
constexpr int kTileRows = std::min(kRegisters * 3 / 8, 8);
// Panels that a lone row reads at once. Zen 3, which runs the AVX2 code, is faster with three.
constexpr int kStreams = kLanes == 8 ? 3 : 2;

struct Panels {
  int64_t first, stride;
  int count;
};

// Memory to fetch while the arithmetic runs: `stride` bytes further at each step of the depth.
struct Prefetch {
  uintptr_t address = 0;
  int64_t stride = 0;
};

struct NoPrefetch {};  // for weights that are in the cache already

// Two vectors of weights. A shift and a mask widen bf16, but part even outputs from odd ones.
template <class T>
INLINE void load_pair(const T* p, Floats* pair) {
  if constexpr (std::is_same_v<T, BF16>) {
    const Words both = read<Words>(p);
    pair[0] = (Floats)(both << 16), pair[1] = (Floats)(both & 0xffff0000);
  } else {
    pair[0] = load(p), pair[1] = load(p + kLanes);
  }
}

template <class T>
INLINE void store_pair(float* out, const Floats* pair) {
  if constexpr (std::is_same_v<T, BF16>) {
    for (int i = 0; i < kLanes; ++i) out[2 * i] = pair[0][i], out[2 * i + 1] = pair[1][i];
  } else {
    store(out, pair[0]), store(out + kLanes, pair[1]);
  }
}

// Several panels lie `apart` in memory, and their outputs side by side. `Swapped` takes the second
// of each pair of inputs before the first.
template <int Rows, int Streams = 1, bool Swapped = false, class T, class Ahead>
void multiply_tile(const float* x, int64_t x_stride, const T* panel, int64_t depth, float* out,
                   int64_t out_stride, Ahead prefetch, int64_t apart = 0) {
  constexpr bool kFetches = std::is_same_v<Ahead, Prefetch>;
  constexpr int kVectors = std::min(Rows <= 2 ? 4 : 2, kPanel / kLanes);
  for (int column = 0; column < kPanel; column += kVectors * kLanes) {
    Floats sums[Streams][Rows][kVectors] = {};
    _Pragma("GCC unroll 2") for (int64_t step = 0; step < depth; ++step) {
      const int64_t k = step ^ Swapped;
      UNROLL for (int p = 0; p < Streams; ++p) {
        if constexpr (kFetches) __builtin_prefetch((const T*)prefetch.address + p * apart);
        Floats weights[kVectors];
        UNROLL for (int v = 0; v < kVectors; v += 2)
          load_pair(panel + p * apart + k * kPanel + column + v * kLanes, weights + v);
        UNROLL for (int r = 0; r < Rows; ++r)
          UNROLL for (int v = 0; v < kVectors; ++v)
            sums[p][r][v] = fma(splat(x[r * x_stride + k]), weights[v], sums[p][r][v]);
      }
      if constexpr (kFetches) prefetch.address += prefetch.stride;
    }
    UNROLL for (int p = 0; p < Streams; ++p)
      UNROLL for (int r = 0; r < Rows; ++r)
        UNROLL for (int v = 0; v < kVectors; v += 2)
          store_pair<T>(out + r * out_stride + p * kPanel + column + v * kLanes, sums[p][r] + v);
  }
}

// Calls body(first row, rows as a constant) on tiles of nearly equal height.
template <int Tallest, class Body>
INLINE void for_tiles(int64_t rows, const Body& body) {
  int64_t row = 0;
  for (int64_t left = ceil_div(rows, Tallest); left > 0; --left) {
    const int height = static_cast<int>(ceil_div(rows - row, left));
    with_constant<Tallest>(height, [&](auto constant) { body(row, constant); });
    row += height;
  }
}

}  // namespace
}  // namespace jaxllm
