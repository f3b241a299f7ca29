// The tiles of products with 8-bit floats: in the CPU's order, or on tensor cores.
#pragma once

#include "blocks.cuh"

// Each weight is widened and scaled, and each output is one chain of FMAs. A lane has one output of
// each panel, for its warp's rows.
template <class F, int Rows, int Panels, int Blocks, int Warps>
struct Fp8ChainTile : PackedTile<F, Rows, Panels, Blocks> {
  using Base = PackedTile<F, Rows, Panels, Blocks>;
  static constexpr int kThreads = 32 * Warps, kOwn = Rows / Warps;
  struct Inputs { Pack<float, 4> values[Rows][Blocks * 8]; };
  struct Shared {};
  float sums[kOwn][Panels];

  static DEVICE void put(Inputs* to, int row, int at, const Pack<float, 8>& values) {
    if (to) write(&to->values[row][at / 4], values);
  }

  DEVICE void add(const Inputs& x, const typename Base::Weights& weights, int count, int rows,
                  Shared&) {
    constexpr int kAtOnce = kOwn * Panels == 1 ? 4 : 1;  // a lone chain needs its loads far ahead
    if (warp() * kOwn >= rows) return;
    _Pragma("unroll kAtOnce") for (int piece = 0; piece < 2 * count; ++piece) {
      Piece codes[Panels];
      float steps[Panels];
      UNROLL for (int p = 0; p < Panels; ++p) {
        codes[p] = weights.panels[p].words(piece / 2, piece % 2, lane());
        steps[p] = weights.panels[p].factor(piece / 2, lane()) * kE4M3Unit;
      }
      UNROLL for (int j = 0; j < 4; ++j) {
        float w[Panels][4];
        UNROLL for (int p = 0; p < Panels; ++p)
          UNROLL for (int i = 0; i < 4; ++i)
            w[p][i] = widen_f16(e4m3_pair(codes[p][j], i % 2) >> i / 2 * 16) * steps[p];
        UNROLL for (int r = 0; r < kOwn; ++r) {
          const auto inputs = x.values[warp() * kOwn + r][4 * piece + j];
          UNROLL for (int i = 0; i < 4; ++i)
            UNROLL for (int p = 0; p < Panels; ++p)
              sums[r][p] = fmaf(inputs[i], w[p][i], sums[r][p]);
        }
      }
    }
  }

  DEVICE void finish(const Sink& sink) {
    UNROLL for (int r = 0; r < kOwn; ++r)
      UNROLL for (int p = 0; p < Panels; ++p)
        sink.put(warp() * kOwn + r, p * kPanel + lane(), sums[r][p]);
  }
};

// Inputs are rounded to float16, each block relative to its largest, so none can overflow. A block
// takes two tensor-core steps, and the blocks are added in turn. A warp has `Own` rows and `Width`
// outputs.
template <class F, int Rows, int Panels, int Blocks, int Own, int Width>
struct Fp8TensorTile : PackedTile<F, Rows, Panels, Blocks> {
  using Base = PackedTile<F, Rows, Panels, Blocks>;
  static constexpr int kAcross = Panels * kPanel / Width, kThreads = 32 * kAcross * Rows / Own;
  // Piece q has what meets word q of each 16 codes, in pairs as `e4m3_pair` makes them.
  struct Inputs {
    Piece halves[Blocks][Rows][4];
    Pack<float, 2> peaks[Blocks][Rows / 2];
  };
  struct Shared {};
  float sums[Own / 8][Width / 16][4];

  static DEVICE void put(Inputs* to, int row, int at, const Pack<float, 8>& values) {
    int largest = 0;
    UNROLL for (int i = 0; i < 8; ++i) largest = greater(largest, magnitude_bits(values[i]));
    const float peak = lanes_largest_magnitude<4>(largest);
    const float inverse = peak > 1e-30f ? kE4M3Unit / peak : 0.f;
    if (!to) return;
    UNROLL for (int i = 0; i < 4; ++i) {
      const int first = i / 2 * 4 + i % 2;
      to->halves[at / 32][row][at % 16 / 4 + i / 2][at % 32 / 16 * 2 + i % 2] =
          round_to_f16(values[first] * inverse, values[first + 2] * inverse);
    }
    if (at % 32 == 0) to->peaks[at / 32][row / 2][row % 2] = peak;
  }

  DEVICE void add(const Inputs& x, const typename Base::Weights& weights, int count, int rows,
                  Shared&) {
    constexpr int kAtOnce = Own * Width <= 256 ? 4 : 1;
    const int top = warp() / kAcross * Own, left = warp() % kAcross * Width;
    const int g = lane() / 4, q = lane() % 4;
    if (top >= rows) return;
    const auto& w = weights.panels[left / kPanel];
    _Pragma("unroll kAtOnce") for (int block = 0; block < count; ++block) {
      unsigned a[Width / 16][2][4];
      float steps[Width / 8];
      UNROLL for (int o = 0; o < Width / 8; ++o) {
        const int output = left % kPanel + 8 * o + g;
        steps[o] = w.factor(block, output);
        UNROLL for (int i = 0; i < 4; ++i)
          a[o / 2][i / 2][i % 2 * 2 + o % 2] = e4m3_pair(w.word(block, i / 2, output, q), i % 2);
      }
      UNROLL for (int eight = 0; eight < Own / 8; ++eight) {
        const Piece b = x.halves[block][top + 8 * eight + g][q];
        const auto peaks = x.peaks[block][top / 2 + 4 * eight + q];
        UNROLL for (int m = 0; m < Width / 16; ++m) {
          float dots[4] = {};
          multiply_halves<false>(dots, a[m][0], b[0], b[1]);
          multiply_halves<false>(dots, a[m][1], b[2], b[3]);
          UNROLL for (int i = 0; i < 4; ++i) {
            float& sum = sums[eight][m][i];
            sum = fmaf(dots[i], steps[2 * m + i / 2] * peaks[i % 2], sum);
          }
        }
      }
    }
  }

  DEVICE void finish(const Sink& sink) {
    const int row = warp() / kAcross * Own + lane() % 4 * 2;
    const int column = warp() % kAcross * Width + lane() / 4;
    UNROLL for (int eight = 0; eight < Own / 8; ++eight)
      UNROLL for (int i = 0; i < Width / 4; ++i)
        sink.put(row + 8 * eight + i % 2, column + i / 2 * 8, sums[eight][i / 4][i % 4]);
  }
};
