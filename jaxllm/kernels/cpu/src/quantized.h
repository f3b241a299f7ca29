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
  int32_t excess[2];  // for each group, what a dot product gains from the weights' zero point
  float scale, negated_sum;
};

template <class F>
void round_block(const float* x, Block& block) {
  const float peak = largest_magnitude(x, kBlock), inverse = peak > 1e-30f ? 127.f / peak : 0.f;
  block.scale = peak / 127.f;
  int32_t codes[kBlock];
  for (int i = 0; i < kBlock; i += kLanes) {
    const Ints rounded = nearest(load(x + i) * inverse);
    std::memcpy(codes + i, &rounded, sizeof rounded);
  }
  for (int i = 0; i < kBlock; ++i) block.codes[i] = static_cast<int8_t>(codes[i]);
  int32_t whole = 0;
  for (int group = 0; group < F::kGroups; ++group) {
    int32_t total = 0;
    for (int i = 0; i < F::kGroup; ++i) total += block.codes[F::kGroup * group + i];
    block.excess[group] = (F::kZero + Dot<F::kBits>::kExcess) * total;
    whole += total;
  }
  block.negated_sum = -block.scale * whole;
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

INLINE void prefetch(const void* address, int bytes_ahead) {
  __builtin_prefetch((const void*)((uintptr_t)address + bytes_ahead));
}

// Adds one group of a block to two vectors of outputs in each row and panel.
// `first` counts blocks from the start of the planes, and a panel has `blocks` of them.
template <class F, int Rows, int Panels>
INLINE void add_group(const Block* x, const Planes& w, uint64_t first, uint64_t blocks, int group,
                      int column, Floats (&sums)[Rows][Panels][kPanel / kLanes]) {
  Dot<F::kBits> dots[Rows][Panels][2];
  UNROLL for (int step = 0; step < F::kGroup / 4; ++step) {
    // Both halves of a word in turn, so that it is loaded once.
    const int j = F::kGroups > 1 || F::kBits == 8 ? group * 4 + step : step / 2 + step % 2 * 4;
    UNROLL for (int p = 0; p < Panels; ++p) {
      const uint64_t at = (first + p * blocks) * kPanel;
      const auto* low = static_cast<const uint32_t*>(w.low) + at * F::kLowWords + column;
      const uint32_t* high = F::kHighWords ? w.high + at * F::kHighWords + column : low;
      if (j < F::kLowWords) prefetch(low + j * kPanel, 1024);
      if (j < F::kHighWords) prefetch(high + j * kPanel, 512);
      UNROLL for (int v = 0; v < 2; ++v) {
        const Words codes = load_codes<F>(low + v * kLanes, high + v * kLanes, j);
        UNROLL for (int r = 0; r < Rows; ++r)
          dots[r][p][v].add(step, codes, x[r * blocks].codes + 4 * j);
      }
    }
  }
  UNROLL for (int p = 0; p < Panels; ++p) {
    const uint64_t at = first + p * blocks;
    const uint64_t factor = at / F::kBlocksPerFactor * kPanel + column;
    const uint64_t scale = (at * F::kGroups + group) * kPanel + column;
    prefetch(w.d + factor, 256);
    if constexpr (F::kHasScales) prefetch(w.scales + scale, 256);
    if constexpr (F::kHasMins) prefetch(w.mins + scale, 256), prefetch(w.dmin + factor, 128);
    UNROLL for (int v = 0; v < 2; ++v) {
      const int lane = v * kLanes;
      Floats step = load(reinterpret_cast<const F16*>(w.d) + factor + lane), offset = {};
      if constexpr (F::kHasScales) step *= load(w.scales + scale + lane);
      if constexpr (F::kHasMins)
        offset = load(reinterpret_cast<const F16*>(w.dmin) + factor + lane) *
                 load(w.mins + scale + lane);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Block& block = x[r * blocks];
        Ints dot = dots[r][p][v].total();
        if constexpr (F::kZero + Dot<F::kBits>::kExcess != 0) dot -= block.excess[group];
        Floats& sum = sums[r][p][column / kLanes + v];
        sum = fma(to_floats(dot), step * block.scale, sum);
        if constexpr (F::kHasMins) sum = fma(offset, splat(block.negated_sum), sum);
      }
    }
  }
}

template <class F, int Rows, int Panels>
void multiply_quantized(const Block* x, const Planes& planes, int64_t panel, int64_t blocks,
                        float* out, int64_t out_stride) {
  const Planes w = planes;
  Floats sums[Rows][Panels][kPanel / kLanes] = {};
  for (int64_t b = 0; b < blocks; ++b)
    _Pragma("GCC unroll 1") for (int column = 0; column < kPanel; column += 2 * kLanes) {
      // Hides that the inputs stay the same, or the compiler would copy them all to the stack.
      const Block* block = x + b;
      asm volatile("" : "+r"(block));
      UNROLL for (int group = 0; group < F::kGroups; ++group)
        add_group<F, Rows, Panels>(block, w, panel * blocks + b, blocks, group, column, sums);
    }
  for (int r = 0; r < Rows; ++r) std::memcpy(out + r * out_stride, sums[r], sizeof sums[r]);
}

}  // namespace
}  // namespace jaxllm
