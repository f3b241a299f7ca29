// The tiles of products with quantized weights, in the CPU's order: each group of weights gives an
// exact integer, and the groups are added in turn, one FMA each.
#pragma once

#include "blocks.cuh"

// What goes with a row's 32 codes. A dot product that begins at `start` is, read as a float,
// kRounder plus its value less the weights' zero point.
template <class F>
struct alignas(16) Factors {
  // Two groups with offsets have no zero point, which leaves room for the second one's sum.
  static constexpr bool kTwoSums = F::kGroups > 1 && F::kHasOffsets;
  static_assert(!kTwoSums || F::kZero == 0);
  int first_start, second;
  float scale, first_sum;

  DEVICE int start(int group) const { return group && !kTwoSums ? second : first_start; }
  DEVICE float negated_sum(int group) const { return group ? __uint_as_float(second) : first_sum; }
};
template <class F>
struct InputBlock {
  Piece codes[2];
  Factors<F> factors;
};

template <class F, int Rows, int Panels, int Blocks>
struct QuantizedTile : PackedTile<F, Rows, Panels, Blocks> {
  struct Inputs { InputBlock<F> blocks[Blocks][Rows]; };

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
    InputBlock<F>& block = to->blocks[at / 32][row];
    write(&block.codes[at % 32 / 16][at % 16 / 4], codes);
    if (at % 32) return;
    const int first = F::kGroups > 1 ? half : half + other;
    const int second = Factors<F>::kTwoSums ? __float_as_uint(-scale * float(other))
                                            : kRounderBits - F::kZero * other;
    block.factors = {kRounderBits - F::kZero * first, second, scale, -scale * float(first)};
  }
};

// For a few rows, which must keep up with memory: all warps work out the terms of different blocks,
// a lane for each output, and then one warp for each row adds them in order.
template <class F, int Rows, int Blocks, int Warps>
struct FewRowsTile : QuantizedTile<F, Rows, 1, Blocks> {
  using Base = QuantizedTile<F, Rows, 1, Blocks>;
  static_assert(Rows <= Warps && Blocks % Warps == 0);
  static constexpr int kThreads = 32 * Warps;
  // A block gives pairs to multiply: for each group its dot product's, then its offset's.
  static constexpr int kEach = F::kHasOffsets ? 4 : 2, kFactors = F::kGroups * kEach;
  static constexpr int kWidth = lesser(kFactors, 4), kPacks = kFactors / kWidth;
  using Terms = Pack<float, kWidth>;
  struct Shared { Terms terms[Rows][Blocks][kPacks][kPanel]; };
  float sum;

  DEVICE void add(const typename Base::Inputs& x, const typename Base::Weights& weights, int count,
                  int rows, Shared& shared) {
    const auto& w = weights.panels[0];
    Terms terms[Blocks / Warps][Rows][kPacks];
    UNROLL for (int i = 0; i < Blocks / Warps; ++i) {
      const int block = lesser(warp() * (Blocks / Warps) + i, count - 1);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const InputBlock<F> inputs = x.blocks[block][r];
        int dot = inputs.factors.start(0);
        UNROLL for (int half = 0; half < 2; ++half) {
          const int group = half % F::kGroups, at = group * kEach % kWidth;
          const Piece low = w.words(block, half, lane());
          if (group) dot = inputs.factors.start(1);
          UNROLL for (int j = 0; j < 4; ++j)
            dot = dot_bytes(w.levels(block, half, lane(), j, low[j]), inputs.codes[half][j], dot);
          Terms& own = terms[i][r][group * kEach / kWidth];
          own[at] = value_of(dot);
          own[at + 1] = w.step(block, group, lane()) * inputs.factors.scale;
          if constexpr (F::kHasOffsets)
            own[2] = w.offset(block, group, lane()), own[3] = inputs.factors.negated_sum(group);
        }
      }
    }
    sync_first(kThreads);  // the last step's terms have been added
    UNROLL for (int i = 0; i < Blocks / Warps; ++i)
      UNROLL for (int r = 0; r < Rows; ++r)
        UNROLL for (int p = 0; p < kPacks; ++p)
          shared.terms[r][warp() * (Blocks / Warps) + i][p][lane()] = terms[i][r][p];
    sync_first(kThreads);
    if (warp() >= rows) return;
    up_to<Blocks>(count, [&](int block) {
      UNROLL for (int p = 0; p < kPacks; ++p) {
        const Terms next = shared.terms[warp()][block][p][lane()];
        UNROLL for (int i = 0; i < kWidth; i += 2) sum = fmaf(next[i], next[i + 1], sum);
      }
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
      float steps[4][F::kGroups], offsets[4][F::kGroups];
      UNROLL for (int o = 0; o < 4; ++o) {
        const int output = 8 * o + g;
        UNROLL for (int half = 0; half < 2; ++half)
          codes[o / 2][2 * half + o % 2] =
              w.levels(block, half, output, q, w.word(block, half, output, q));
        UNROLL for (int i = 0; i < F::kGroups; ++i) {
          steps[o][i] = w.step(block, i, output);
          if constexpr (F::kHasOffsets) offsets[o][i] = w.offset(block, i, output);
        }
      }
      UNROLL for (int eight = 0; eight < Own / 8; ++eight) {
        const InputBlock<F>* inputs = &x.blocks[block][top + 8 * eight];
        const unsigned low = inputs[g].codes[0][q], high = inputs[g].codes[1][q];
        const Factors<F> factors[] = {inputs[2 * q].factors, inputs[2 * q + 1].factors};
        UNROLL for (int group = 0; group < F::kGroups; ++group)
          UNROLL for (int m = 0; m < 2; ++m) {
            int dots[4];
            UNROLL for (int i = 0; i < 4; ++i) dots[i] = factors[i % 2].start(group);
            multiply_bytes(dots, codes[m], group ? 0 : low, group + 1 < F::kGroups ? 0 : high);
            UNROLL for (int i = 0; i < 4; ++i) {
              const int o = 2 * m + i / 2;
              float& sum = sums[eight][o][i % 2];
              sum = fmaf(value_of(dots[i]), steps[o][group] * factors[i % 2].scale, sum);
              if constexpr (F::kHasOffsets)
                sum = fmaf(offsets[o][group], factors[i % 2].negated_sum(group), sum);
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
