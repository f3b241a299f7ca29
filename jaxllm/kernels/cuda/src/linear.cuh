// Matrix products, as two kernels. `Prepare` puts the inputs in the form and order in which they
// are multiplied, and `Product` streams them and the weights through shared memory.
//
// The arithmetic is a `Tile`, which sums kRows tokens by kPanels panels along the whole depth, so
// no sum is ever split. A step of the depth is kSlices slices of kSlice inputs. A Tile has:
//   Inputs, Weights   one step's operands, as they lie in shared memory
//   put               stores 8 neighbouring inputs of a row
//   fetch             starts the copies of one panel's weights for a step
//   add, finish       the work of its kThreads threads, for each step and at the end
#pragma once

#include "rows.cuh"

constexpr int kPanel = 32;  // outputs

// Each plane is [matrices][panels] runs; see quantized.py and layout.py.
struct Matrix {
  const char *low, *d, *high, *scales, *dmin, *mins;
  float* out;  // [rows][outputs]
  int outputs;
};

// Up to three products of one input. Matrix m multiplies rows bounds[m] to bounds[m + 1].
struct Linear {
  Matrix first, second, third;
  const int* bounds;
  const float* residual;  // added to the first product
  int matrices, inputs;
};

// Where a block's sums go, by their row and column in its tile.
struct Sink {
  float* out;
  const float* residual;
  int stride, begin, end, columns;

  DEVICE void put(int row, int column, float sum) const {
    if (row < begin || row >= end || column >= columns) return;
    const Size at = Size(row) * stride + column;
    out[at] = residual ? residual[at] + sum : sum;
  }
  // Pairs at columns 8i and 8i + 1 from `column`, as a tensor core leaves them in sums[4i].
  template <int Pairs>
  DEVICE void put_pairs(int row, int column, const float* sums) const {
    if (row < begin || row >= end) return;
    if (stride % 2 || column + 8 * Pairs - 6 > columns) {
      UNROLL for (int i = 0; i < 2 * Pairs; ++i)
        put(row, column + i / 2 * 8 + i % 2, sums[i / 2 * 4 + i % 2]);
      return;
    }
    using Pair = Pack<float, 2>;
    constexpr int kAtOnce = lesser(Pairs, 8);  // loads in flight
    const Size at = Size(row) * stride + column;
    UNROLL for (int first = 0; first < Pairs; first += kAtOnce) {
      Pair old[kAtOnce];
      UNROLL for (int i = 0; i < kAtOnce; ++i)
        if (residual) old[i] = read<Pair>(residual + at + 8 * (first + i));
      UNROLL for (int i = 0; i < kAtOnce; ++i) {
        const float a = sums[4 * (first + i)], b = sums[4 * (first + i) + 1];
        write(out + at + 8 * (first + i),
              residual ? Pair{old[i][0] + a, old[i][1] + b} : Pair{a, b});
      }
    }
  }
};

// Block (row, part) takes x, or its norm, or F(x) * factor. It also clears the rows of padding.
template <class Tile, int InputBytes, int Threads, Function F, bool Normed>
struct Prepare : Linear, Launched<Threads> {
  static_assert(sizeof(typename Tile::Inputs) == InputBytes);
  struct Shared { OrderedSum<Normed ? Threads : 64> sum; };
  const float *x, *factor;
  NormWeights norm;
  typename Tile::Inputs* prepared;  // [tiles of rows][steps]

  DEVICE Pack<float, 8> load(const float* row, int first) const {
    if (inputs % 4 == 0 && first + 8 <= inputs) return read<Pack<float, 8>>(row + first);
    Pack<float, 8> values;
    UNROLL for (int i = 0; i < 8; ++i) values[i] = first + i < inputs ? row[first + i] : 0.f;
    return values;
  }

  DEVICE void clear(const Matrix& matrix, const float* kept) const {
    const Size start = Size(blockIdx.x) * matrix.outputs;
    for (int i = blockIdx.y * Threads + threadIdx.x; i < matrix.outputs; i += gridDim.y * Threads)
      matrix.out[start + i] = kept ? kept[start + i] : 0.f;
  }

  DEVICE void run(Shared& shared) const {
    constexpr int kDepth = Tile::kSlices * Tile::kSlice;
    const int row = blockIdx.x, steps = ceil_div(inputs, kDepth);
    if (row < bounds[0] || row >= bounds[matrices])
      return clear(first, residual), clear(second, nullptr), clear(third, nullptr);
    const Size start = Size(row) * inputs;
    NormWeights::Moments moments{};
    if constexpr (Normed) moments = norm.measure(x + start, inputs, shared.sum);

    // Whole warps go on together, as rounding a block takes several lanes.
    for (int at = 8 * (blockIdx.y * Threads + threadIdx.x); at - 8 * lane() < inputs;
         at += 8 * gridDim.y * Threads) {
      Pack<float, 8> values = load(x + start, at), factors{}, offsets{};
      if (factor) factors = load(factor + start, at);
      if (Normed) factors = load(norm.weight, at);
      if (norm.bias) offsets = load(norm.bias, at);
      UNROLL for (int i = 0; i < 8; ++i) {
        float y = apply<F>(values[i]);
        if (factor) y *= factors[i];
        if (Normed) y = norm.normalize(y, moments, factors[i], offsets[i]);
        values[i] = at + i < inputs ? y : -0.f;  // adding -0 changes no sum, not even -0
      }
      auto* step = prepared + Size(row / Tile::kRows) * steps + at / kDepth;
      Tile::put(at / kDepth < steps ? step : nullptr, row % Tile::kRows, at % kDepth, values);
    }
  }
};

// Block (visit, group of panels). Two more warps fetch the weights and the inputs, into a ring.
template <class Tile, int Stages, int Resident>
struct Product : Linear, Launched<Tile::kThreads + 64, Resident> {
  struct alignas(Tile::kAlignment) Stage {
    typename Tile::Inputs inputs;
    typename Tile::Weights weights;
  };
  struct Shared {
    Stage stages[Stages];
    typename Tile::Shared own;
    Barrier filled[Stages], emptied[Stages];
  };
  const typename Tile::Inputs* prepared;
  int by_row;  // there are fewer rows than pairs of a tile and a matrix

  // The rows of one tile that one matrix multiplies.
  struct Visit { int tile, matrix, begin, end; };

  // Going down the rows, the sum of tile and matrix only grows, so it numbers the visits.
  DEVICE Visit find_visit() const {
    const int index = blockIdx.x;
    int matrix = 0;
    for (int high = matrices; high - matrix > 1;) {
      const int middle = (matrix + high) / 2;
      const int key = by_row ? bounds[middle] : bounds[middle] / Tile::kRows + middle;
      if (key <= index) matrix = middle; else high = middle;
    }
    const int tile = by_row ? index / Tile::kRows : index - matrix;
    const int begin = greater(bounds[matrix], tile * Tile::kRows);
    const int end = lesser(bounds[matrix + 1], (tile + 1) * Tile::kRows);
    return {tile, matrix, begin, by_row && begin != index ? begin : end};
  }

  DEVICE void run(Shared& shared) const {
    constexpr int kWarps = Tile::kThreads / 32, kColumns = Tile::kPanels * kPanel;
    const Visit visit = find_visit();
    if (visit.begin >= visit.end) return;
    Matrix matrix = first;
    int group = blockIdx.y;
    if (second.out && group >= ceil_div(first.outputs, kColumns)) {
      matrix = second, group -= ceil_div(first.outputs, kColumns);
      if (third.out && group >= ceil_div(second.outputs, kColumns))
        matrix = third, group -= ceil_div(second.outputs, kColumns);
    }
    if (threadIdx.x < Stages)
      shared.filled[threadIdx.x].init(64), shared.emptied[threadIdx.x].init(kWarps);
    __syncthreads();

    const int slices = ceil_div(inputs, Tile::kSlice), steps = ceil_div(slices, Tile::kSlices);
    const auto count = [&](int step) {
      return lesser(slices - step * Tile::kSlices, Tile::kSlices);
    };
    const auto produce = [&](const auto& fill) {
      for (int step = 0; step < steps; ++step) {
        if (step >= Stages) shared.emptied[step % Stages].wait((step / Stages - 1) % 2);
        fill(step, shared.stages[step % Stages], shared.filled[step % Stages]);
        shared.filled[step % Stages].arrive();
      }
      await_copies();  // before Hopper they are this thread's own, and must not outlive it
    };

    if (warp() == kWarps) {  // the weights need not wait for Prepare
      const int panels = ceil_div(matrix.outputs, kPanel);
      produce([&](int step, Stage& stage, Barrier& filled) {
        UNROLL for (int p = 0; p < Tile::kPanels; ++p) {
          const int panel = lesser(group * Tile::kPanels + p, panels - 1);
          const Size slice = (Size(visit.matrix) * panels + panel) * slices + step * Tile::kSlices;
          Tile::fetch(filled, stage.weights, p, matrix, slice, count(step));
        }
      });
    } else if (warp() == kWarps + 1) {
      await_previous_kernel();
      produce([&](int step, Stage& stage, Barrier& filled) {
        filled.copy(&stage.inputs, prepared + Size(visit.tile) * steps + step, sizeof stage.inputs);
      });
    } else {
      Tile tile{};
      const int top = visit.tile * Tile::kRows;
      int step = 0;
      do {  // were there a way round the loop, the assembler would not let products overlap
        const Stage& stage = shared.stages[step % Stages];
        shared.filled[step % Stages].wait(step / Stages % 2);
        tile.add(stage.inputs, stage.weights, count(step), visit.end - top, shared.own);
        if (!Tile::kLag) fence_copies();
        __syncwarp();
        // A tile with a lag is still reading this stage, and has just let go of the one before.
        if (lane() == 0 && step >= Tile::kLag)
          shared.emptied[(step - Tile::kLag) % Stages].arrive();
      } while (++step < steps);
      const Size corner = Size(top) * matrix.outputs + group * kColumns;
      tile.finish({matrix.out + corner, residual ? residual + corner : nullptr, matrix.outputs,
                   visit.begin - top, visit.end - top, matrix.outputs - group * kColumns});
    }
  }
};
