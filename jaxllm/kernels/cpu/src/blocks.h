// The two sides of a quantized product, 32 inputs at a time: weights of a panel, and inputs
// rounded to int8.
#pragma once

#include "dot.h"
#include "functions.h"
#include "kernels.h"

namespace jaxllm {
namespace {

constexpr int kBlock = 32;

// The fields of Format in quantized.py.
template <int Bits, int Zero, int Block, int Group, bool HasMins = false>
struct Format {
  static constexpr int kBits = Bits, kGroup = Group, kExcess = Zero + Dot<Bits>::kExcess;
  static constexpr int kBlocksPerFactor = Block / kBlock, kGroups = kBlock / Group;
  static constexpr int kLowWords = Bits == 8 ? 8 : 4, kHighWords = Bits == 8 ? 0 : Bits - 4;
  static constexpr bool kHasScales = Group < Block, kHasMins = HasMins;
};

struct InputBlock {
  int8_t codes[kBlock];
  int32_t excess[2];  // for each group, what a dot product gains from the weights' zero point
  float scale, negated_sum;
};

template <class F>
void round_block(const float* x, InputBlock& block) {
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
    block.excess[group] = F::kExcess * total;
    whole += total;
  }
  block.negated_sum = -block.scale * whole;
}

// A block of weights as it is stored. `at` counts blocks from the start of the planes.
// A weight is step * (code - zero) - offset; each method gives a vector of outputs.
template <class F>
struct PackedBlock {
  const Planes& w;
  uint64_t at;

  // Codes 4j to 4j + 3.
  INLINE Words codes(int j, int column) const {
    const Words word = read<Words>(low() + j % F::kLowWords * kPanel + column);
    if constexpr (F::kBits == 8) return Dot<8>::prepare(word);
    const Words nibbles = word >> (j / 4 * 4) & 0x0f0f0f0f;
    if constexpr (F::kBits == 4) return nibbles;
    const Words top = read<Words>(high() + (F::kBits == 6 ? j / 4 * kPanel : 0) + column);
    const int bit = F::kBits == 6 ? j % 4 * 2 : j;
    const Words moved = bit < 4 ? top << (4 - bit) : top >> (bit - 4);
    return nibbles | (moved & (F::kBits == 6 ? 0x30303030 : 0x10101010));
  }

  INLINE Floats step(int group, int column) const {
    const Floats factor = load(reinterpret_cast<const F16*>(w.d) + factors() + column);
    return F::kHasScales ? factor * load(w.scales + scales() + group * kPanel + column) : factor;
  }

  INLINE Floats offset(int column) const {
    return load(reinterpret_cast<const F16*>(w.dmin) + factors() + column) *
           load(w.mins + scales() + column);
  }

  // The block may lie past the planes' end, which a prefetch does not mind.
  INLINE void prefetch() const {
    UNROLL for (int i = 0; i < F::kLowWords * kPanel; i += 16) fetch(low() + i);
    UNROLL for (int i = 0; i < F::kHighWords * kPanel; i += 16) fetch(high() + i);
    fetch(w.d + factors());
    if constexpr (F::kHasScales) fetch(w.scales + scales());
    if constexpr (F::kHasMins) fetch(w.mins + scales()), fetch(w.dmin + factors());
  }

 private:
  // Into the second cache: on Zen 4, fetching into the first costs a third of the bandwidth.
  static INLINE void fetch(const void* address) { __builtin_prefetch(address, 0, 2); }
  const uint32_t* low() const { return (const uint32_t*)w.low + at * F::kLowWords * kPanel; }
  const uint32_t* high() const { return w.high + at * F::kHighWords * kPanel; }
  uint64_t factors() const { return at / F::kBlocksPerFactor * kPanel; }
  uint64_t scales() const { return at * F::kGroups * kPanel; }
};

// The same with every code in a byte of its own, for many rows to share.
template <class F>
struct alignas(64) OpenBlock {
  uint32_t words[kBlock / 4][kPanel];
  float steps[F::kGroups][kPanel], offsets[kPanel];

  INLINE void unpack(const PackedBlock<F>& block) {
    UNROLL for (int column = 0; column < kPanel; column += kLanes) {
      UNROLL for (int j = 0; j < kBlock / 4; ++j)
        store((float*)words[j] + column, (Floats)block.codes(j, column));
      UNROLL for (int g = 0; g < F::kGroups; ++g) store(steps[g] + column, block.step(g, column));
      if constexpr (F::kHasMins) store(offsets + column, block.offset(column));
    }
  }

  INLINE Words codes(int j, int column) const { return read<Words>(words[j] + column); }
  INLINE Floats step(int group, int column) const { return load(steps[group] + column); }
  INLINE Floats offset(int column) const { return load(offsets + column); }
};

}  // namespace
}  // namespace jaxllm
