// Matrix products with weights packed in panels.
#pragma once

#include "panel.h"
#include "quantized.h"
#include "threads.h"

namespace jaxllm {
namespace {

// Where one task's results go: some rows of the input, against neighbouring panels.
struct Piece {
  int64_t panel, first_row, rows;
  float* out;
  int64_t out_stride;
};

// Calls alone(piece, panels as a constant) for a matrix with one row, else several(piece).
template <class Alone, class Several>
void for_panels(const Linear& op, const Alone& alone, const Several& several) {
  const int64_t panels = ceil_div(op.outputs, kPanel), threads = thread_count();
  for (int64_t matrix = 0; matrix < op.matrices; ++matrix) {
    const int64_t first = op.bounds[matrix], rows = op.bounds[matrix + 1] - first;
    if (rows <= 0) continue;
    const int64_t even = ceil_div(panels, kStreams * threads) * threads;
    const int64_t tasks = rows == 1 ? std::min(panels, even) : panels;
    parallel_for(tasks, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t p = task * panels / tasks, count = (task + 1) * panels / tasks - p;
        const int64_t width = std::min(count * kPanel, op.outputs - p * kPanel);
        float* out = op.out + first * op.outputs + p * kPanel;
        Piece piece{matrix * panels + p, first, rows, out, op.outputs};
        if (width % kPanel) {  // the last panel is padded, and its result must not spill over
          piece.out_stride = count * kPanel;
          piece.out = (float*)scratch(Purpose::task, rows * piece.out_stride * sizeof(float));
        }
        if (rows > 1) several(piece);
        else with_constant<kStreams>(count, [&](auto streams) { alone(piece, streams); });
        for (int64_t r = 0; piece.out != out && r < rows; ++r)
          std::copy_n(piece.out + r * piece.out_stride, width, out + r * op.outputs);
      }
    });
  }
}

template <class T>
void dense_linear(const Linear& op) {
  constexpr int64_t kStep = kPanel * sizeof(T), kAhead = 512;
  const auto weights = [&](const Piece& piece) {
    return static_cast<const T*>(op.weights.low) + piece.panel * op.inputs * kPanel;
  };
  const auto alone = [&](const Piece& piece, auto streams) {
    multiply_tile<1, streams>(op.x + piece.first_row * op.inputs, 0, weights(piece), op.inputs,
                              piece.out, 0, {(uintptr_t)weights(piece) + kAhead, kStep});
  };
  for_panels(op, alone, [&](const Piece& piece) {
    // The passes over this panel share the fetching of the next.
    const int64_t passes = piece.rows == 2 ? 1 : std::max(1, kPanel / (2 * kLanes));
    Prefetch prefetch{(uintptr_t)weights(piece) + op.inputs * kStep,
                      ceil_div(kStep, passes * ceil_div(piece.rows, kTileRows))};
    for_tiles<kTileRows>(piece.rows, [&](int64_t row, auto height) {
      multiply_tile<height>(op.x + (piece.first_row + row) * op.inputs, op.inputs, weights(piece),
                            op.inputs, piece.out + row * piece.out_stride, piece.out_stride,
                            prefetch);
      prefetch.address += passes * op.inputs * prefetch.stride;
    });
  });
}

template <class Format>
void quantized_linear(const Linear& op) {
  const int64_t blocks = op.inputs / kBlock, all_rows = op.bounds[op.matrices];
  auto* x = static_cast<Block*>(scratch(Purpose::shared, all_rows * blocks * sizeof(Block)));
  parallel_for(all_rows, [&](int64_t begin, int64_t end) {
    for (int64_t b = begin * blocks; b < end * blocks; ++b)
      round_block<Format>(op.x + b * kBlock, x[b]);
  });
  const auto alone = [&](const Piece& piece, auto streams) {
    multiply_quantized<Format, 1, streams>(x + piece.first_row * blocks, op.weights, piece.panel,
                                           blocks, piece.out, 0);
  };
  for_panels(op, alone, [&](const Piece& piece) {
    for_tiles<kQuantizedRows>(piece.rows, [&](int64_t row, auto height) {
      multiply_quantized<Format, height, 1>(x + (piece.first_row + row) * blocks, op.weights,
                                            piece.panel, blocks,
                                            piece.out + row * piece.out_stride, piece.out_stride);
    });
  });
}

void linear(const Linear& op) {
  switch (op.type) {
    case Type::f32: return dense_linear<float>(op);
    case Type::f16: return dense_linear<F16>(op);
    case Type::bf16: return dense_linear<BF16>(op);
    case Type::q8_0: return quantized_linear<Format<8, 0, 32, 32>>(op);
    case Type::q4_0: return quantized_linear<Format<4, 8, 32, 32>>(op);
    case Type::q5_0: return quantized_linear<Format<5, 16, 32, 32>>(op);
    case Type::q4_k: return quantized_linear<Format<4, 0, 256, 32, true>>(op);
    case Type::q5_k: return quantized_linear<Format<5, 0, 256, 32, true>>(op);
    case Type::q6_k: return quantized_linear<Format<6, 32, 256, 16>>(op);
  }
}

}  // namespace
}  // namespace jaxllm
