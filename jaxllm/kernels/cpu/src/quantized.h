// The product of some rows with one quantized panel. Inputs are rounded to int8 in blocks; each
// group of weights gives an exact integer, and the groups are added in order, one FMA each.
#pragma once

#include "dot.h"
#include "functions.h"
#include "kernels.h"

namespace jaxllm {
namespace {

constexpr int kBlock = 32;
constexpr int kQuantizedRows = kRegisters / 4;

// The fields of Format in quantized.py.
template <int Bits, int Zero, int Block, int Group, bool HasMins = false>
struct Format {
  static constexpr int kBits = Bits, kZero = Zero, kGroup = Group;
  static constexpr int kBlocksPerFactor = Block / kBlock, kGroups = kBlock / Group;
  static constexpr int kLowWords = Bits == 8 ? 8 : 4, kHighWords = Bits == 8 ? 0 : Bits - 4;
  static constexpr bool kHasScales = Group < Block, kHasMins = HasMins;
};

struct Block {
  int8_t codes[kBlock];
  int32_t half_sums[2], sum;  // of the codes
  float scale;
};

inline void round_block(const float* x, Block& block) {
  Floats peaks = {}, poison = {};
  for (int i = 0; i < kBlock; i += kLanes) {
    peaks = larger(peaks, (Floats)((Words)load(x + i) & 0x7fffffff));
    poison += load(x + i) * 0.f;  // NaN if any input is not finite
  }
  const float peak = largest_lane(peaks), inverse = peak > 1e-30f ? 127.f / peak : 0.f;
  block.scale = any(poison != poison) ? NAN : peak / 127.f;
  int32_t codes[kBlock];
  for (int i = 0; i < kBlock; i += kLanes) {
    const Words rounded = (Words)(load(x + i) * inverse + kRounder) - (Words)splat(kRounder);
    std::memcpy(codes + i, &rounded, sizeof rounded);
  }
  for (int i = 0; i < kBlock; ++i) block.codes[i] = static_cast<int8_t>(codes[i]);
  for (int half = 0; half < 2; ++half) {
    int32_t total = 0;
    for (int i = 0; i < 16; ++i) total += block.codes[16 * half + i];
    block.half_sums[half] = total;
  }
  block.sum = block.half_sums[0] + block.half_sums[1];
}

// Codes 4j to 4j + 3 of a block, for a vector of outputs.
template <class F>
INLINE Words load_codes(const uint32_t* low, const uint32_t* high, int j) {
  if constexpr (F::kBits == 8) return read<Words>(low + j * kPanel);
  const Words nibbles = read<Words>(low + j % 4 * kPanel) >> (j / 4 * 4) & 0x0f0f0f0f;
  if constexpr (F::kBits == 4) return nibbles;
  const Words top = read<Words>(high + (F::kBits == 6 ? j / 4 * kPanel : 0));
  const int bit = F::kBits == 6 ? j % 4 * 2 : j;
  const Words moved = bit < 4 ? top << (4 - bit) : top >> (bit - 4);
  return nibbles | (moved & (F::kBits == 6 ? 0x30303030 : 0x10101010));
}

template <class T>
INLINE void prefetch_plane(const T* plane, int64_t at, int count, int blocks_ahead) {
  const uintptr_t address = (uintptr_t)(plane + at * count) + blocks_ahead * count * sizeof(T);
  UNROLL for (size_t byte = 0; byte < count * sizeof(T); byte += 64)
    __builtin_prefetch((const void*)(address + byte));
}

template <class F>
INLINE void prefetch_block(const Planes& w, int64_t at) {
  constexpr int kAhead = 32 / F::kBits;
  prefetch_plane(static_cast<const uint32_t*>(w.low), at, F::kLowWords * kPanel, kAhead);
  if constexpr (F::kHighWords > 0) prefetch_plane(w.high, at, F::kHighWords * kPanel, kAhead);
  if constexpr (F::kHasScales) prefetch_plane(w.scales, at, F::kGroups * kPanel, 16);
  if constexpr (F::kHasMins) prefetch_plane(w.mins, at, kPanel, 16);
  if constexpr (F::kHasMins) prefetch_plane(w.dmin, at / F::kBlocksPerFactor, kPanel, 4);
  prefetch_plane(w.d, at / F::kBlocksPerFactor, kPanel, 8);
}

// Adds one group of block `at` of the planes to two vectors of outputs in each row.
template <class F, int Rows>
INLINE void add_group(const Block* x, int64_t x_stride, const Planes& w, int64_t at, int group,
                      int column, Floats (&sums)[Rows][kPanel / kLanes]) {
  const auto* low = static_cast<const uint32_t*>(w.low) + at * F::kLowWords * kPanel + column;
  const uint32_t* high = F::kHighWords ? w.high + at * F::kHighWords * kPanel + column : nullptr;
  Dot<F::kBits> dots[Rows][2];
  UNROLL for (int step = 0; step < F::kGroup / 4; ++step) {
    const int j = group * 4 + step;
    UNROLL for (int v = 0; v < 2; ++v) {
      const Words codes = load_codes<F>(low + v * kLanes, high ? high + v * kLanes : high, j);
      UNROLL for (int r = 0; r < Rows; ++r) dots[r][v].add(step, codes, x[r * x_stride].codes + 4 * j);
    }
  }
  UNROLL for (int v = 0; v < 2; ++v) {
    const int lane = column + v * kLanes;
    const int64_t factor = at / F::kBlocksPerFactor * kPanel + lane;
    const int64_t scale = (at * F::kGroups + group) * kPanel + lane;
    Floats step = load(reinterpret_cast<const F16*>(w.d) + factor), offset = {};
    if constexpr (F::kHasScales) step *= load(w.scales + scale);
    if constexpr (F::kHasMins)
      offset = load(reinterpret_cast<const F16*>(w.dmin) + factor) * load(w.mins + scale);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Block& block = x[r * x_stride];
      const int32_t inputs = F::kGroups == 1 ? block.sum : block.half_sums[group];
      const Ints dot = dots[r][v].total() - (F::kZero + Dot<F::kBits>::kExcess) * inputs;
      Floats& sum = sums[r][lane / kLanes];
      sum = fma(to_floats(dot), step * block.scale, sum);
      if constexpr (F::kHasMins) sum = fma(offset, splat(-block.scale * inputs), sum);
    }
  }
}

template <class F, int Rows>
void multiply_quantized(const Block* x, const Planes& planes, int64_t panel, int64_t blocks,
                        float* out, int64_t out_stride) {
  const Planes w = planes;
  Floats sums[Rows][kPanel / kLanes] = {};
  for (int64_t b = 0; b < blocks; ++b) {
    const int64_t at = panel * blocks + b;
    prefetch_block<F>(w, at);
    _Pragma("GCC unroll 1") for (int column = 0; column < kPanel; column += 2 * kLanes)
      UNROLL for (int group = 0; group < F::kGroups; ++group)
        add_group<F, Rows>(x + b, blocks, w, at, group, column, sums);
  }
  for (int r = 0; r < Rows; ++r) std::memcpy(out + r * out_stride, sums[r], sizeof sums[r]);
}

}  // namespace
}  // namespace jaxllm
