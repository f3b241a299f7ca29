// The tiles of products with quantized weights, in the CPU's order: each group of weights gives an
// exact integer, and the groups are added in turn, one FMA each. A slice is a block of 32 inputs.
#pragma once

#include "linear.cuh"

// The fields of Format in quantized.py.
template <int Bits, int Zero, int Block, int Group, bool HasMins>
struct Format {
  static constexpr int kBits = Bits, kZero = Zero, kSpan = Block / 32, kGroups = 32 / Group;
  static constexpr int kPieces = Bits == 8 ? 2 : 1, kHighWords = Bits == 8 ? 0 : Bits - 4;
  static constexpr bool kHasScales = Group < Block, kHasMins = HasMins;
};

// What goes with a row's 32 codes. A dot product that begins at `start` is, read as a float,
// kRounder plus its value less the weights' zero point.
struct alignas(16) Factors {
  int start[2];
  float scale, negated_sum;
};
struct InputBlock {
  Piece codes[2];
  Factors factors;
};
DEVICE float value_of(int dot) { return __uint_as_float(dot) - kRounder; }

// One panel's planes for `Blocks` blocks, one after another.
template <class F, int Blocks>
struct alignas(16) PackedPanel {
  static constexpr int kLow = 0, kHigh = kLow + Blocks * F::kPieces * kPanel * 16;
  static constexpr int kD = kHigh + Blocks * F::kHighWords * kPanel * 4;
  static constexpr int kScales = kD + Blocks / F::kSpan * kPanel * 2;
  static constexpr int kDmin = kScales + F::kHasScales * Blocks * F::kGroups * kPanel;
  static constexpr int kMins = kDmin + F::kHasMins * (kScales - kD);
  char bytes[kMins + F::kHasMins * Blocks * kPanel];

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
  // The words of `low` that hold the first or the second 16 codes.
  DEVICE const Piece& low(int block, int half, int output) const {
    return at<Piece>(kLow, block * F::kPieces + half % F::kPieces, output);
  }
  // Codes 16 * half + 4 * j onwards, a byte each, from word j of that piece.
  DEVICE unsigned codes(int block, int half, int output, int j, unsigned word) const {
    if constexpr (F::kBits == 8) return word;
    const unsigned nibbles = word >> 4 * half & 0x0f0f0f0f;
    if constexpr (F::kBits == 5)
      return nibbles | (at<unsigned>(kHigh, block, output) >> (4 * half + j) << 4 & 0x10101010);
    if constexpr (F::kBits == 6)
      return nibbles | (at<unsigned>(kHigh, 2 * block + half, output) >> 2 * j << 4 & 0x30303030);
    return nibbles;
  }
  DEVICE float step(int block, int group, int output) const {
    const float d = widen(at<F16>(kD, block / F::kSpan, output));
    if constexpr (!F::kHasScales) return d;
    const int scale = at<signed char>(kScales, block * F::kGroups + group, output);
    return d * value_of(kRounderBits + scale);
  }
  DEVICE float offset(int block, int output) const {
    return widen(at<F16>(kDmin, block / F::kSpan, output)) *
           value_of(kRounderBits + at<signed char>(kMins, block, output));
  }
};

template <class F, int Rows, int Panels, int Blocks>
struct QuantizedTile {
  static_assert(Blocks % F::kSpan == 0);
  static constexpr int kRows = Rows, kPanels = Panels, kSlices = Blocks, kSlice = 32;
  static constexpr int kLag = 0, kAlignment = 16;
  struct Inputs { InputBlock blocks[Blocks][Rows]; };
  struct Weights { PackedPanel<F, Blocks> panels[Panels]; };

  // Four lanes round a block to int8, as the CPU's blocks.h does.
  static DEVICE void put(Inputs* to, int row, int at, const Pack<float, 8>& values) {
    int largest = 0, total = 0;
    UNROLL for (int i = 0; i < 8; ++i) largest = greater(largest, magnitude_bits(values[i]));
    const float peak = lanes_largest_magnitude<4>(largest), scale = peak / 127.f;
    const float inverse = peak > 1e-30f ? 127.f / peak : 0.f;
    Pack<unsigned, 2> codes{};
    UNROLL for (int i = 0; i < 8; ++i) {
      const signed char code = nearest(values[i] * inverse);
      total += code, codes[i / 4] |= unsigned(code & 255) << i % 4 * 8;
    }
    const int half = lanes_sum<2>(total), other = __shfl_xor_sync(kWarp, half, 2);
    if (!to) return;
    InputBlock& block = to->blocks[at / 32][row];
    write(&block.codes[at % 32 / 16][at % 16 / 4], codes);
    if (at % 32) return;
    const int whole = half + other, first = F::kGroups > 1 ? half : whole;
    block.factors = {{kRounderBits - F::kZero * first, kRounderBits - F::kZero * other},
                     scale, -scale * float(whole)};
  }

  static DEVICE void fetch(Barrier& filled, Weights& to, int panel, const Matrix& matrix,
                           Size first, int count) {
    to.panels[panel].fetch(filled, matrix, first, count);
  }
};

// For a few rows, which must keep up with memory: all warps work out the terms of different blocks,
// a lane for each output, and then one warp for each row adds them in order.
template <class F, int Rows, int Blocks, int Warps>
struct FewRowsTile : QuantizedTile<F, Rows, 1, Blocks> {
  using Base = QuantizedTile<F, Rows, 1, Blocks>;
  static_assert(Rows <= Warps && Blocks % Warps == 0);
  static constexpr int kThreads = 32 * Warps, kFactors = F::kHasMins || F::kGroups > 1 ? 4 : 2;
  using Terms = Pack<float, kFactors>;  // pairs to multiply
  struct Shared { Terms terms[Rows][Blocks][kPanel]; };
  float sum;

  DEVICE void add(const typename Base::Inputs& x, const typename Base::Weights& weights, int count,
                  int rows, Shared& shared) {
    const auto& w = weights.panels[0];
    Terms terms[Blocks / Warps][Rows];
    UNROLL for (int i = 0; i < Blocks / Warps; ++i) {
      const int block = lesser(warp() * (Blocks / Warps) + i, count - 1);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const InputBlock inputs = x.blocks[block][r];
        int dot = inputs.factors.start[0];
        UNROLL for (int half = 0; half < 2; ++half) {
          const int group = half % F::kGroups;
          const Piece low = w.low(block, half, lane());
          if (group) dot = inputs.factors.start[1];
          UNROLL for (int j = 0; j < 4; ++j)
            dot = dot_bytes(w.codes(block, half, lane(), j, low[j]), inputs.codes[half][j], dot);
          terms[i][r][2 * group] = value_of(dot);
          terms[i][r][2 * group + 1] = w.step(block, group, lane()) * inputs.factors.scale;
        }
        if constexpr (F::kHasMins)
          terms[i][r][2] = w.offset(block, lane()), terms[i][r][3] = inputs.factors.negated_sum;
      }
    }
    sync_first(kThreads);  // the last step's terms have been added
    UNROLL for (int i = 0; i < Blocks / Warps; ++i)
      UNROLL for (int r = 0; r < Rows; ++r)
        shared.terms[r][warp() * (Blocks / Warps) + i][lane()] = terms[i][r];
    sync_first(kThreads);
    if (warp() >= rows) return;
    up_to<Blocks>(count, [&](int block) {
      const Terms next = shared.terms[warp()][block][lane()];
      UNROLL for (int i = 0; i < kFactors; i += 2) sum = fmaf(next[i], next[i + 1], sum);
    });
  }

  DEVICE void finish(const Sink& sink) { sink.put(warp(), lane(), sum); }
};

// For more rows, on integer tensor cores. A warp has one panel, and `Own` rows.
template <class F, int Rows, int Panels, int Blocks, int Own>
struct IntegerTile : QuantizedTile<F, Rows, Panels, Blocks> {
  using Base = QuantizedTile<F, Rows, Panels, Blocks>;
  static constexpr int kThreads = 32 * Panels * Rows / Own;
  struct Shared {};
  float sums[Own / 8][4][2];  // by 8 rows, then outputs 8 apart, then two neighbouring rows

  DEVICE void add(const typename Base::Inputs& x, const typename Base::Weights& weights, int count,
                  int rows, Shared&) {
    const int top = warp() / Panels * Own, g = lane() / 4, q = lane() % 4;
    if (top >= rows) return;
    const auto& w = weights.panels[warp() % Panels];
    _Pragma("unroll 2") for (int block = 0; block < count; ++block) {
      unsigned codes[2][4];
      float steps[4][F::kGroups], offsets[4];
      UNROLL for (int o = 0; o < 4; ++o) {
        const int output = 8 * o + g;
        UNROLL for (int half = 0; half < 2; ++half)
          codes[o / 2][2 * half + o % 2] =
              w.codes(block, half, output, q, w.low(block, half, output)[q]);
        UNROLL for (int i = 0; i < F::kGroups; ++i) steps[o][i] = w.step(block, i, output);
        if constexpr (F::kHasMins) offsets[o] = w.offset(block, output);
      }
      UNROLL for (int eight = 0; eight < Own / 8; ++eight) {
        const InputBlock* inputs = &x.blocks[block][top + 8 * eight];
        const unsigned low = inputs[g].codes[0][q], high = inputs[g].codes[1][q];
        const Factors factors[] = {inputs[2 * q].factors, inputs[2 * q + 1].factors};
        UNROLL for (int group = 0; group < F::kGroups; ++group)
          UNROLL for (int m = 0; m < 2; ++m) {
            int dots[4];
            UNROLL for (int i = 0; i < 4; ++i) dots[i] = factors[i % 2].start[group];
            multiply_bytes(dots, codes[m], group ? 0 : low, group + 1 < F::kGroups ? 0 : high);
            UNROLL for (int i = 0; i < 4; ++i) {
              const int o = 2 * m + i / 2;
              float& sum = sums[eight][o][i % 2];
              sum = fmaf(value_of(dots[i]), steps[o][group] * factors[i % 2].scale, sum);
              if constexpr (F::kHasMins) sum = fmaf(offsets[o], factors[i % 2].negated_sum, sum);
            }
          }
      }
    }
  }

  DEVICE void finish(const Sink& sink) {
    const int row = warp() / Panels * Own + lane() % 4 * 2;
    const int column = warp() % Panels * kPanel + lane() / 4;
    UNROLL for (int eight = 0; eight < Own / 8; ++eight)
      UNROLL for (int i = 0; i < 8; ++i)
        sink.put(row + 8 * eight + i % 2, column + i / 2 * 8, sums[eight][i / 2][i % 2]);
  }
};
