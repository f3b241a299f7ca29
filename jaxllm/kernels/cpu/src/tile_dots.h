// Arm's integer matrix instruction, which multiplies two rows by two outputs over eight inputs:
// twice the work of a dot product, and as exact.
#pragma once

#include "blocks.h"

namespace jaxllm {
namespace {

#if defined(__ARM_FEATURE_MATMUL_INT8)
constexpr bool kHasTileDots = true;
#else
constexpr bool kHasTileDots = false;
#endif

// Sets the dots of `Steps` words of levels, from word `first` on. Rows are `Apart` blocks apart.
template <int Steps, int Apart, class Dots, int Rows, int Vectors, class Input, class Weights>
INLINE void tile_dots(Dots (&dots)[Rows][Vectors], const Input* x, const Weights& weights,
                      int first, int column) {
#if defined(__ARM_FEATURE_MATMUL_INT8)
  // Each tile holds two outputs of one row, then those of the next. An odd row pairs with itself.
  int32x4_t tiles[(Rows + 1) / 2][Vectors][2] = {};
  UNROLL for (int j = first; j < first + Steps; j += 2)
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const int lane = column + v * kLanes;
      const uint32x4x2_t outputs = vzipq_u32(weights.levels(j, lane), weights.levels(j + 1, lane));
      UNROLL for (int r = 0; r < Rows; r += 2) {
        const int8_t *upper = x[r * Apart].codes, *lower = x[(r + (r + 1 < Rows)) * Apart].codes;
        const int8x16_t rows = vcombine_s8(vld1_s8(upper + 4 * j), vld1_s8(lower + 4 * j));
        UNROLL for (int half = 0; half < 2; ++half) {
          int32x4_t& tile = tiles[r / 2][v][half];
          tile = vmmlaq_s32(tile, rows, (int8x16_t)outputs.val[half]);
        }
      }
    }
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const int64x2_t left = (int64x2_t)tiles[r / 2][v][0], right = (int64x2_t)tiles[r / 2][v][1];
      dots[r][v].sums = (int32x4_t)(r % 2 ? vzip2q_s64(left, right) : vzip1q_s64(left, right));
    }
#endif
}

}  // namespace
}  // namespace jaxllm
