// The two sides of a quantized product, 32 inputs at a time: weights of a panel, and inputs
// rounded to int8.
#pragma once

#include "bytes.h"
#include "dot.h"
#include "functions.h"
#include "kernels.h"

namespace jaxllm {
namespace {

// All that a product depends on once the weights are unpacked. Formats that agree share its code.
template <int Bits, int Group, bool HasExcess, bool HasOffsets>
struct Arithmetic {
  static constexpr int kBits = Bits, kGroup = Group, kGroups = kBlock / Group;
  static constexpr bool kHasExcess = HasExcess, kHasOffsets = HasOffsets;
};

enum class Scales { none, int8, e4m3, nibbles };
enum class Offsets { none, mins, zeros };
enum class Factor { f16, f32, e8m0, divisor };

// The fields of Format in quantized.py. A Block of 0 is given at run time. If there is a table,
// its levels fit in TableBits, with their sign.
template <int Bits, int Zero, int Block, int Group = 32, Scales S = Scales::none,
          Offsets O = Offsets::none, Factor D = Factor::f16, int TableBits = 0>
struct Format {
  static constexpr int kLowBits = Bits == 8 ? 8 : Bits >= 4 ? 4 : 2, kHighBits = Bits - kLowBits;
  static constexpr int kSpan = Block / kBlock;
  static constexpr Scales kScales = S;
  static constexpr Offsets kOffsets = O;
  static constexpr Factor kFactor = D;
  static constexpr bool kHasTable = TableBits > 0;
  // Unsigned levels multiply faster on x86, so those of a narrow table are raised.
  static constexpr int kRaised = kHasTable && TableBits < 8 ? (1 << TableBits) / 2 : 0;
  // A Dot of 4 bits widens its sums only after 32 inputs.
  static constexpr int kDotBits = std::max(kHasTable ? TableBits : Bits, Group == 32 ? 4 : 5);
  static constexpr int kExcess = Zero + kRaised + Dot<kDotBits>::kExcess;
  static constexpr bool kHasExcess = kExcess != 0 || takes_magnitudes(kDotBits);
  using Sums = Arithmetic<kDotBits, Group, kHasExcess, O != Offsets::none>;
};

template <class A>
struct InputBlock {
  int8_t codes[takes_magnitudes(A::kBits) ? 2 * kBlock : kBlock];
  int32_t excess[2];  // for each group, by how much a Dot's total is over
  float scale, negated_sums[2];
};

template <class A>
void round_block(const float* x, int excess, InputBlock<A>& block) {
  const float peak = largest_magnitude(x, kBlock), inverse = peak > 1e-30f ? 127.f / peak : 0.f;
  block.scale = peak / 127.f;
  int32_t codes[kBlock];
  for (int i = 0; i < kBlock; i += kLanes) {
    const Ints rounded = nearest(load(x + i) * inverse);
    std::memcpy(codes + i, &rounded, sizeof rounded);
  }
  for (int i = 0; i < kBlock; ++i) block.codes[i] = static_cast<int8_t>(codes[i]);
  for (int group = 0; group < A::kGroups; ++group) {
    const int8_t* own = block.codes + A::kGroup * group;
    int32_t total = 0, negative = 0;
    for (int i = 0; i < A::kGroup; ++i) total += own[i], negative += std::min<int8_t>(own[i], 0);
    block.excess[group] = excess * total + (takes_magnitudes(A::kBits) ? negative : 0);
    block.negated_sums[group] = -block.scale * total;
  }
  if constexpr (takes_magnitudes(A::kBits))
    for (int i = 0; i < kBlock; ++i)
      block.codes[kBlock + i] = -(block.codes[i] < 0), block.codes[i] = std::abs(block.codes[i]);
}

// What the blocks of a product's weights are read from.
struct Packed : Planes {
  int span_bits;  // one d covers 2^span_bits blocks
  int8_t table[16];
};

// A block of weights as it is stored. `at` counts blocks from the start of the planes.
// A weight is step * (level - zero) - offset; each method gives a vector of outputs.
template <class F>
struct PackedBlock {
  static constexpr bool kNibbles = F::kLowBits == 4;
  const Packed& w;
  uint64_t at;

  // The levels of codes 4j to 4j + 3.
  INLINE Words levels(int j, int column) const {
    Words codes = field<F::kLowBits, 0>(low() + column, j);
    if constexpr (F::kHighBits > 0) codes |= field<F::kHighBits, F::kLowBits>(high() + column, j);
    if constexpr (F::kHasTable) codes = look_up(w.table, codes);
    return Dot<F::kDotBits>::prepare(codes);
  }

  INLINE Floats step(int group, int column) const {
    const int8_t* scale = w.scales + groups() + group * kPanel + column;
    const Floats d = factor(column);
    if constexpr (F::kScales == Scales::int8) return d * load(scale);
    if constexpr (F::kScales == Scales::nibbles) return d * to_floats(load_ints(scale) & 15);
    if constexpr (F::kScales == Scales::e4m3)
      return (F::kFactor == Factor::divisor ? kE4M3Unit / d : kE4M3Unit * d) * load((E4M3*)scale);
    return d;
  }

  INLINE Floats offset(int group, int column) const {
    if constexpr (F::kOffsets == Offsets::zeros)
      return factor(column) * load(w.mins + factors() + column);
    const Floats dmin = load(reinterpret_cast<const F16*>(w.dmin) + factors() + column);
    const uint64_t own = groups() + group * kPanel + column;
    if constexpr (F::kScales == Scales::int8) return dmin * load(w.mins + own);
    if constexpr (F::kScales == Scales::nibbles)
      return dmin * to_floats(load_ints(w.scales + own) >> 4 & 15);
    return dmin;
  }

  // Into the first cache if `Near`, else the second. The block may lie past the planes' end.
  template <bool Near = false>
  INLINE void prefetch() const {
    const auto fetch = [](const void* p) INLINE_LAMBDA { __builtin_prefetch(p, 0, Near ? 3 : 2); };
    UNROLL for (int i = 0; i < F::kLowBits * kPanel; i += 16) fetch(low() + i);
    UNROLL for (int i = 0; i < F::kHighBits * kPanel; i += 16) fetch(high() + i);
    UNROLL for (int i = 0; i < kPanel; i += 64 / sizeof(D)) fetch(d() + i);
    if constexpr (F::kScales != Scales::none) fetch(w.scales + groups());
    if constexpr (F::kOffsets == Offsets::zeros) fetch(w.mins + factors());
    if constexpr (F::kOffsets == Offsets::mins) fetch(w.dmin + factors());
    if constexpr (F::kOffsets == Offsets::mins && F::kScales == Scales::int8)
      fetch(w.mins + groups());
  }

 private:
  using D = std::conditional_t<F::kFactor == Factor::f16, F16,
                               std::conditional_t<F::kFactor == Factor::e8m0, int8_t, float>>;

  // Those bits of codes 4j to 4j + 3 that a plane holds, moved to bit `To` of their bytes.
  template <int Bits, int To>
  static INLINE Words field(const uint32_t* plane, int j) {
    const int from = Bits == 4 ? j / 4 * 4 : j * Bits % 8;
    const Words word = read<Words>(plane + (Bits == 4 ? j % 4 : j * Bits / 8) * kPanel);
    const Words moved = from < To ? word << (To - from) : word >> (from - To);
    return moved & 0x01010101u * (((1 << Bits) - 1) << To);
  }

  INLINE Floats factor(int column) const {
    if constexpr (F::kFactor == Factor::e8m0)
      return (Floats)((load_ints(d() + column) & 255) << 23) * 0.5f;
    else
      return load(d() + column);
  }

  const uint32_t* low() const { return (const uint32_t*)w.low + at * F::kLowBits * kPanel; }
  const uint32_t* high() const { return w.high + at * F::kHighBits * kPanel; }
  const D* d() const { return static_cast<const D*>(w.d) + factors(); }
  uint64_t groups() const { return at * F::Sums::kGroups * kPanel; }
  uint64_t factors() const {
    return (F::kSpan ? at / std::max(F::kSpan, 1) : at >> w.span_bits) * kPanel;
  }
};

// The same with every level in a byte of its own, for many rows to share.
template <class A>
struct alignas(64) OpenBlock {
  static constexpr bool kNibbles = false;
  uint32_t words[kBlock / 4][kPanel];
  float steps[A::kGroups][kPanel], offsets[A::kHasOffsets ? A::kGroups : 1][kPanel];

  template <class F>
  INLINE void unpack(const PackedBlock<F>& block) {
    _Pragma("GCC unroll 1") for (int column = 0; column < kPanel; column += kLanes) {
      UNROLL for (int j = 0; j < kBlock / 4; ++j)
        store((float*)words[j] + column, (Floats)block.levels(j, column));
      UNROLL for (int g = 0; g < A::kGroups; ++g) {
        store(steps[g] + column, block.step(g, column));
        if constexpr (A::kHasOffsets) store(offsets[g] + column, block.offset(g, column));
      }
    }
  }

  INLINE Words levels(int j, int column) const { return read<Words>(words[j] + column); }
  INLINE Floats step(int group, int column) const { return load(steps[group] + column); }
  INLINE Floats offset(int group, int column) const { return load(offsets[group] + column); }
};

}  // namespace
}  // namespace jaxllm
