// The `fast` product of bf16 inputs with a bf16 panel, by vdpbf16ps. That instruction is two FMAs,
// of a pair's second input and then of its first, so `multiply_tile` in that order has its bits.
#pragma once

#include "panel.h"

namespace jaxllm {
namespace {

#if defined(__AVX512VNNI__)

#define WITH_BF16 __attribute__((target("avx512bf16")))

bool has_bf16_pairs() { return __builtin_cpu_supports("avx512bf16"); }

WITH_BF16 INLINE Floats add_pairs(Floats sums, Words a, Words b) {
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}

#else  // The same in plain steps. Only the portable set takes them, so that any CPU tests the tile.

#define WITH_BF16

bool has_bf16_pairs() { return kPortable; }

INLINE Floats add_pairs(Floats sums, Words a, Words b) {
  sums = fma((Floats)(a & 0xffff0000), (Floats)(b & 0xffff0000), sums);
  return fma((Floats)(a << 16), (Floats)(b << 16), sums);
}

#endif

// The depth is even, and is also the distance between the rows of x.
template <int Rows>
WITH_BF16 void multiply_pairs(const BF16* x, const BF16* panel, int64_t depth, float* out,
                              Prefetch prefetch) {
  for (int column = 0; column < kPanel; column += 2 * kLanes) {
    Floats sums[Rows][2] = {};
    for (int64_t k = 0; k < depth; k += 2) {
      __builtin_prefetch((const void*)prefetch.address);
      __builtin_prefetch((const void*)(prefetch.address + prefetch.stride));
      prefetch.address += 2 * prefetch.stride;
      // A word holds two outputs' weights for one input, and must hold one's for two inputs.
      const Words first = read<Words>(panel + k * kPanel + column);
      const Words second = read<Words>(panel + (k + 1) * kPanel + column);
      const Words even = (first & 0xffff) | second << 16, odd = first >> 16 | (second & 0xffff0000);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Words inputs = Words{} + read<uint32_t>(x + r * depth + k);
        sums[r][0] = add_pairs(sums[r][0], even, inputs);
        sums[r][1] = add_pairs(sums[r][1], odd, inputs);
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) store_pair<BF16>(out + r * kPanel + column, sums[r]);
  }
}

}  // namespace
}  // namespace jaxllm
