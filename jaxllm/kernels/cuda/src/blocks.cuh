// Quantized weights as they lie in shared memory, 32 inputs at a time. The CPU's are in blocks.h.
#pragma once

#include "linear.cuh"

enum class Scales { none, int8, e4m3, nibbles };
enum class Offsets { none, mins, zeros };
enum class Factor { f16, f32, e8m0, divisor };

// The fields of Format in quantized.py, and the 16 levels of its table, if it has one.
template <int Bits, int Zero, int Block, int Group, Scales S, Offsets O, Factor D, unsigned T0 = 0,
          unsigned T1 = 0, unsigned T2 = 0, unsigned T3 = 0>
struct Format {
  static constexpr int kLowBits = Bits == 8 ? 8 : Bits >= 4 ? 4 : 2, kHighBits = Bits - kLowBits;
  static constexpr int kZero = Zero, kSpan = Block / 32, kGroups = 32 / Group;
  static constexpr Scales kScales = S;
  static constexpr Offsets kOffsets = O;
  static constexpr Factor kFactor = D;
  static constexpr bool kHasTable = T0 != 0, kHasOffsets = O != Offsets::none;

  // The levels of a word's low nibbles, or of its high ones. A permutation picks four of eight
  // bytes, by the low three bits of four nibbles. Both halves share all but the last step.
  static DEVICE unsigned look_up(unsigned word, int half) {
    const auto four = [](unsigned nibbles) {
      const unsigned first = __byte_perm(T0, T1, nibbles), second = __byte_perm(T2, T3, nibbles);
      return Bits < 4 ? first : __byte_perm(first, second, 0x3210 | (nibbles >> 1 & 0x4444));
    };
    return __byte_perm(four(word), four(word >> 16), half ? 0x7531 : 0x6420);
  }
};

DEVICE float value_of(int rounded) { return __uint_as_float(rounded) - kRounder; }
DEVICE float to_float(int small) { return value_of(kRounderBits + small); }

// Bytes 0 and 2 of a word of 8-bit floats, or 1 and 3, as float16s that are this much smaller.
constexpr float kE4M3Unit = 256.f;
DEVICE unsigned e4m3_pair(unsigned word, int odd) {
  const unsigned high = odd ? word : word << 8;
  return (high & 0x80008000) | (high >> 1 & 0x3f803f80);
}

// One panel's planes for `Blocks` blocks, one after another.
template <class F, int Blocks>
struct alignas(16) PackedPanel {
  static_assert(Blocks % F::kSpan == 0);
  static constexpr int kFactors = Blocks / F::kSpan * kPanel;
  static constexpr int kGroups = Blocks * F::kGroups * kPanel;
  static constexpr bool kHasDmin = F::kOffsets == Offsets::mins;
  static constexpr int kLow = 0, kHigh = kLow + Blocks * F::kLowBits * kPanel * 4;
  static constexpr int kD = kHigh + Blocks * F::kHighBits * kPanel * 4;
  static constexpr int kScales =
      kD + kFactors * (F::kFactor == Factor::e8m0 ? 1 : F::kFactor == Factor::f16 ? 2 : 4);
  static constexpr int kDmin = kScales + (F::kScales != Scales::none) * kGroups;
  static constexpr int kMins = kDmin + kHasDmin * kFactors * 2;
  char bytes[kMins + (F::kOffsets == Offsets::zeros) * kFactors +
             (kHasDmin && F::kScales == Scales::int8) * kGroups];

  DEVICE void fetch(Barrier& filled, const Matrix& matrix, Size first, int count) {
    const auto copy = [&](int begin, int end, const char* plane) {
      const int each = (end - begin) / Blocks;
      if (each) filled.copy(bytes + begin, plane + first * each, count * each);
    };
    copy(kLow, kHigh, matrix.low), copy(kHigh, kD, matrix.high), copy(kD, kScales, matrix.d);
    copy(kScales, kDmin, matrix.scales), copy(kDmin, kMins, matrix.dmin);
    copy(kMins, sizeof bytes, matrix.mins);
  }

  template <class T>
  DEVICE const T& at(int plane, int index, int output) const {
    return reinterpret_cast<const T*>(bytes + plane)[index * kPanel + output];
  }
  // The word of `low` that holds codes 16 * half + 4 * j onwards, and all four of a half.
  DEVICE unsigned word(int block, int half, int output, int j) const {
    if constexpr (F::kLowBits == 2) return at<unsigned>(kLow, 2 * block + half, output);
    return at<Piece>(kLow, F::kLowBits == 8 ? 2 * block + half : block, output)[j];
  }
  DEVICE Piece words(int block, int half, int output) const {
    if constexpr (F::kLowBits > 2)
      return at<Piece>(kLow, F::kLowBits == 8 ? 2 * block + half : block, output);
    const unsigned same = word(block, half, output, 0);
    return {same, same, same, same};
  }
  // The levels of those four codes, a byte each, from that word.
  DEVICE unsigned levels(int block, int half, int output, int j, unsigned word) const {
    if constexpr (F::kLowBits == 8) return word;
    if constexpr (F::kLowBits == 4 && F::kHasTable) return F::look_up(word, half);
    unsigned codes = F::kLowBits == 4 ? word >> 4 * half & 0x0f0f0f0f : word >> 2 * j & 0x03030303;
    if constexpr (F::kHighBits > 0) {
      constexpr unsigned kMask = 0x01010101 * ((1 << F::kHighBits) - 1) << F::kLowBits;
      const unsigned high = at<unsigned>(kHigh, (2 * block + half) * F::kHighBits / 2, output);
      const int bit = F::kHighBits == 2 ? 2 * j : 4 * half + j;
      codes |= high >> bit << F::kLowBits & kMask;
    }
    return F::kHasTable ? F::look_up(codes, 0) : codes;
  }

  DEVICE float factor(int block, int output) const {
    if constexpr (F::kFactor == Factor::f16) return widen(at<F16>(kD, block / F::kSpan, output));
    if constexpr (F::kFactor == Factor::e8m0)
      return __uint_as_float(at<unsigned char>(kD, block / F::kSpan, output) << 23) * 0.5f;
    return at<float>(kD, block / F::kSpan, output);
  }
  DEVICE float step(int block, int group, int output) const {
    const float d = factor(block, output);
    if constexpr (F::kScales == Scales::none) return d;
    const int scale = at<signed char>(kScales, block * F::kGroups + group, output);
    if constexpr (F::kScales == Scales::e4m3)
      return (F::kFactor == Factor::divisor ? kE4M3Unit / d : kE4M3Unit * d) *
             widen_f16(scale << 7 & 0xbf80);
    return d * to_float(F::kScales == Scales::nibbles ? scale & 15 : scale);
  }
  DEVICE float offset(int block, int group, int output) const {
    if constexpr (F::kOffsets == Offsets::zeros)
      return factor(block, output) * to_float(at<signed char>(kMins, block / F::kSpan, output));
    const float dmin = widen(at<F16>(kDmin, block / F::kSpan, output));
    const int own = block * F::kGroups + group;
    if constexpr (F::kScales == Scales::none) return dmin;
    if constexpr (F::kScales == Scales::nibbles)
      return dmin * to_float(at<unsigned char>(kScales, own, output) >> 4);
    return dmin * to_float(at<signed char>(kMins, own, output));
  }
};

// What every tile of such weights has. A slice is a block of 32 inputs.
template <class F, int Rows, int Panels, int Blocks>
struct PackedTile {
  static constexpr int kRows = Rows, kPanels = Panels, kSlices = Blocks, kSlice = 32;
  static constexpr int kLag = 0, kAlignment = 16;
  struct Weights { PackedPanel<F, Blocks> panels[Panels]; };

  static DEVICE void fetch(Barrier& filled, Weights& to, int panel, const Matrix& matrix,
                           Size first, int count) {
    to.panels[panel].fetch(filled, matrix, first, count);
  }
};
