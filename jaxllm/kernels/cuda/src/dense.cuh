// The tiles of products with plain weights: in the CPU's order, or on tensor cores.
#pragma once

#include "linear.cuh"

// A slice of one output's weights is 128 bytes. Piece i of row r lies at place i ^ (r % 8), so that
// the same piece of 8 rows falls in different banks. Tensor cores expect just that.
template <int Rows>
struct Swizzled {
  Piece pieces[Rows][8];
  DEVICE const Piece& at(int row, int piece) const { return pieces[row][piece ^ row % 8]; }
  DEVICE Piece& at(int row, int piece) { return pieces[row][piece ^ row % 8]; }
};

template <class T, int Rows, int Panels, int Slices>
struct DenseTile {
  static constexpr int kRows = Rows, kPanels = Panels, kSlices = Slices, kSlice = 128 / sizeof(T);
  struct Weights { Swizzled<Panels * kPanel> slices[Slices]; };
  struct Shared {};

  static DEVICE void fetch(Barrier& filled, Weights& to, int panel, const Matrix& matrix,
                           Size first, int count) {
    constexpr int kBytes = sizeof(Swizzled<kPanel>);
    const int run = Panels == 1 ? count : 1;  // slices that lie together here too
    for (int s = 0; s < count; s += run)
      filled.copy(to.slices[s].pieces[panel * kPanel], matrix.low + (first + s) * kBytes,
                  run * kBytes);
  }
};

// Each output is one chain of FMAs. A lane has one output of each panel, for its warp's rows.
template <class T, int Rows, int Panels, int Slices, int Warps>
struct ChainTile : DenseTile<T, Rows, Panels, Slices> {
  using Base = DenseTile<T, Rows, Panels, Slices>;
  static constexpr int kThreads = 32 * Warps, kLag = 0, kAlignment = 128;
  static constexpr int kOwn = Rows / Warps, kEach = 16 / sizeof(T);
  struct Inputs { Pack<float, 4> values[Rows][Slices * Base::kSlice / 4]; };
  float sums[kOwn][Panels];

  static DEVICE void put(Inputs* to, int row, int at, const Pack<float, 8>& values) {
    if (to) write(&to->values[row][at / 4], values);
  }

  DEVICE void add(const Inputs& x, const typename Base::Weights& weights, int count, int rows,
                  typename Base::Shared&) {
    if (warp() * kOwn >= rows) return;
    const auto add_piece = [&](int slice, int piece) {
      Piece w[Panels];
      UNROLL for (int p = 0; p < Panels; ++p)
        w[p] = weights.slices[slice].at(p * kPanel + lane(), piece);
      UNROLL for (int four = 0; four < kEach; four += 4)
        UNROLL for (int r = 0; r < kOwn; ++r) {
          const auto inputs = x.values[warp() * kOwn + r][((slice * 8 + piece) * kEach + four) / 4];
          UNROLL for (int i = 0; i < 4; ++i)
            UNROLL for (int p = 0; p < Panels; ++p)
              sums[r][p] = fmaf(inputs[i], number<T>(w[p], four + i), sums[r][p]);
        }
    };
    // A lone chain must have its loads far ahead. Many chains would overflow the code cache.
    if constexpr (kOwn * Panels <= 2) {
      up_to<Slices>(count, [&](int slice) {
        UNROLL for (int i = 0; i < 8; ++i) add_piece(slice, i);
      });
    } else {
      _Pragma("unroll 2") for (int i = 0; i < 8 * count; ++i) add_piece(i / 8, i % 8);
    }
  }

  DEVICE void finish(const Sink& sink) {
    UNROLL for (int r = 0; r < kOwn; ++r)
      UNROLL for (int p = 0; p < Panels; ++p)
        sink.put(warp() * kOwn + r, p * kPanel + lane(), sums[r][p]);
  }
};

// Inputs are rounded to the weights' type, and each output is one chain of tensor-core steps, 16
// inputs deep, whatever the tile's size. A warp has 16 rows and all the outputs.
template <class T, int Rows, int Panels, int Slices>
struct TensorTile : DenseTile<T, Rows, Panels, Slices> {
  using Base = DenseTile<T, Rows, Panels, Slices>;
  static constexpr bool kBf16 = kSame<T, BF16>;
  static constexpr int kThreads = 2 * greater(Rows, 64), kColumns = Panels * kPanel;
  static constexpr int kLag = __CUDA_ARCH__ == 900, kAlignment = 1024;
  struct Inputs { Swizzled<Rows> slices[Slices]; };
  float sums[kColumns / 2];

  // A short tile reads on into the stage's weights, for rows whose sums are thrown away.
  static_assert(Rows >= 64 || sizeof(typename Base::Weights) >= (64 - Rows) * 128);

  static DEVICE void put(Inputs* to, int row, int at, const Pack<float, 8>& values) {
    if (to) to->slices[at / 64].at(row, at % 64 / 8) = round_piece<T>(values);
  }

  DEVICE void add(const Inputs& x, const typename Base::Weights& weights, int count, int rows,
                  typename Base::Shared&) {
#if __CUDA_ARCH__ == 900
    int s = 0;
    do {
      const Piece* inputs = x.slices[s].pieces[0] + warp() / 4 * 64 * 8;
      open_group_products();
      UNROLL for (int piece = 0; piece < 8; piece += 2)
        start_group_product<kBf16, kColumns>(sums, inputs + piece,
                                              weights.slices[s].pieces[0] + piece);
      close_group_products();
      await_group_products<1>(sums);
    } while (Slices > 1 && ++s < count);
#else
    if (16 * warp() >= rows) return;
    for (int s = 0; s < count; ++s)
      UNROLL for (int piece = 0; piece < 8; piece += 2) {
        unsigned a[4], b[4];
        load_matrices(a, &x.slices[s].at((16 * warp() + lane() % 16) % Rows, piece + lane() / 16));
        UNROLL for (int column = 0; column < kColumns; column += 16) {
          const int output = column + lane() / 16 * 8 + lane() % 8;
          load_matrices(b, &weights.slices[s].at(output, piece + lane() / 8 % 2));
          multiply_halves<kBf16>(sums + column / 2, a, b[0], b[1]);
          multiply_halves<kBf16>(sums + column / 2 + 4, a, b[2], b[3]);
        }
      }
#endif
  }

  DEVICE void finish(const Sink& sink) {
#if __CUDA_ARCH__ == 900
    await_group_products<0>(sums);
#endif
    UNROLL for (int half = 0; half < 2; ++half)
      sink.put_pairs<kColumns / 8>(16 * warp() + 8 * half + lane() / 4, lane() % 4 * 2,
                                   sums + 2 * half);
  }
};
