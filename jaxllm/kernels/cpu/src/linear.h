// Matrix products with weights packed in panels.
#pragma once

#include <vector>

#include "bf16_pairs.h"
#include "fp8.h"
#include "inputs.h"
#include "panel.h"
#include "quantized.h"
#include "read_ahead.h"
#include "threads.h"

namespace jaxllm {
namespace {

using Sums = float (*)[kPanel];  // [panels][rows]

// A task takes every `tasks`-th panel of a product, so the next task's follow its own in memory.
template <class Multiply>
INLINE void run_task(const Product& product, const float* residual, int64_t matrix, int64_t task,
                     int64_t tasks, int64_t first, int64_t rows, const Multiply& multiply) {
  const int64_t panels = ceil_div(product.outputs, kPanel);
  const int count = static_cast<int>(ceil_div(panels - task, tasks));
  const auto sums = (Sums)scratch(Purpose::task, count * rows * kPanel * sizeof(float));
  multiply(product.weights, Panels{matrix * panels + task, tasks, count}, first, rows, sums);
  for (int p = 0; p < count; ++p) {
    const int64_t column = (task + p * tasks) * kPanel;
    const int64_t width = std::min<int64_t>(kPanel, product.outputs - column);  // less if padded
    for (int64_t r = 0; r < rows; ++r)
      for_vectors(width, [&](int64_t i, int n) INLINE_LAMBDA {
        const int64_t at = (first + r) * product.outputs + column + i;
        // Rows lie pages apart, which is further than the hardware looks ahead.
        if (r + 8 < rows) __builtin_prefetch(product.out + at + 8 * product.outputs, 1);
        const Floats y = load(sums[p * rows + r] + i);
        store(product.out + at, residual ? load(residual + at, n) + y : y, n);
      });
  }
}

// What a call will read if it waits for memory, unless that depends on the choice of experts.
Reads reads_of(const Linear& op, int few, int streams) {
  Reads reads{};
  if (op.matrices > 1 || op.bounds[1] > few) return reads;
  std::copy_n(op.panel_bytes, kPlanes, reads.panel_bytes);
  for (int i = 0; i < op.count; ++i) {
    auto& product = reads.products[i];
    std::memcpy(product.planes, &op.products[i].weights, sizeof product.planes);
    product.panels = ceil_div(op.products[i].outputs, kPanel);
    product.tasks = ceil_div(product.panels, streams);
  }
  return reads;
}

// Calls multiply(weights, panels, first row, rows, sums), and puts the sums in their places.
// Up to `few` rows wait for memory, which serves several `streams` of panels faster than one.
template <class Multiply>
void for_panels(const Linear& op, int few, int streams, const Multiply& multiply) {
  // The tasks of all the matrices that have rows form one job, as an expert's alone are too few.
  struct Part {
    const Product& product;
    int64_t matrix, first, rows, start, tasks;
  };
  std::vector<Part> parts;
  int64_t tasks = 0;
  for (int64_t matrix = 0; matrix < op.matrices; ++matrix) {
    const int64_t first = op.bounds[matrix], rows = op.bounds[matrix + 1] - first;
    for (int i = 0; i < op.count && rows > 0; ++i) {
      const int64_t own = ceil_div(op.products[i].outputs, kPanel * (rows <= few ? streams : 1));
      parts.push_back({op.products[i], matrix, first, rows, tasks, own});
      tasks += own;
    }
  }
  const auto run = [&](int64_t task) {
    const Part* part = parts.data();
    while (task >= part->start + part->tasks) ++part;
    run_task(part->product, op.residual, part->matrix, task - part->start, part->tasks, part->first,
             part->rows, multiply);
  };
  const Reads next = note_and_predict(op.products[0].weights.low, reads_of(op, few, streams));
  parallel_for(tasks, run, &next);
}

// `narrow` is the same inputs as bf16, if `Fast`.
template <class T, bool Fast = false>
void dense_linear(const Linear& op, const float* inputs, const BF16* narrow = nullptr) {
  constexpr int64_t kStep = kPanel * sizeof(T), kAhead = kLanes == 8 ? 512 : 256;
  const int64_t size = op.inputs * kPanel;
  const auto multiply = [&](const Planes& w, Panels panels, int64_t first, int64_t rows,
                            Sums sums) {
    const T* weights = static_cast<const T*>(w.low) + panels.first * size;
    const float* x = inputs + first * op.inputs;
    if (rows == 1)
      return with_constant<kStreams>(panels.count, [&](auto streams) {
        const Prefetch prefetch{(uintptr_t)weights + kAhead, kStep};
        multiply_tile<1, streams, Fast>(x, 0, weights, op.inputs, sums[0], 0, prefetch,
                                        panels.stride * size);
      });
    // The passes over this panel share the fetching of the next.
    const int64_t passes = rows == 2 ? 1 : std::max(1, kPanel / (2 * kLanes));
    Prefetch prefetch{(uintptr_t)(weights + size),
                      ceil_div(kStep, passes * ceil_div(rows, kTileRows))};
    for_tiles<kTileRows>(rows, [&](int64_t row, auto height) {
      if (Fast && has_bf16_pairs())
        multiply_pairs<height>(narrow + (first + row) * op.inputs, (const BF16*)weights, op.inputs,
                               sums[row], prefetch);
      else
        multiply_tile<height, 1, Fast>(x + row * op.inputs, op.inputs, weights, op.inputs,
                                       sums[row], kPanel, prefetch);
      prefetch.address += passes * op.inputs * prefetch.stride;
    });
  };
  for_panels(op, 1, kStreams, multiply);
}

void bf16_linear(const Linear& op) {
  if (!op.fast || op.inputs % 2) return dense_linear<BF16>(op, float_inputs(op));
  const RoundedInputs x(op);
  dense_linear<BF16, true>(op, x.wide, x.narrow);
}

void fp8_linear(const Linear& op) {
  constexpr int kFew = 4;
  const int64_t size = op.inputs * kPanel;
  const float* inputs = float_inputs(op);
  for_panels(op, 0, 1, [&](const Planes& w, Panels panels, int64_t first, int64_t rows, Sums sums) {
    const Fp8Panel panel{static_cast<const E4M3*>(w.low) + panels.first * size,
                         static_cast<const float*>(w.d) + panels.first * size / op.block,
                         op.inputs, op.block};
    const float* x = inputs + first * op.inputs;
    if (rows <= kFew)
      return with_constant<kFew>(rows, [&](auto height) { panel.multiply<height>(x, sums); });
    const auto wide = static_cast<float*>(scratch(Purpose::shared, size * sizeof(float)));
    panel.widen(wide);
    for_tiles<kTileRows>(rows, [&](int64_t row, auto height) {
      multiply_tile<height>(x + row * op.inputs, op.inputs, wide, op.inputs, sums[row], kPanel,
                            NoPrefetch{});
    });
  });
}

// Up to `Few` rows have code of their own for this format, which takes time to compile.
template <class F, int Few = 2>
void quantized_linear(const Linear& op) {
  constexpr int kFew = kPortable ? 1 : Few;
  const int64_t blocks = op.inputs / kBlock, all_rows = op.bounds[op.matrices];
  using Block = InputBlock<typename F::Sums>;
  const size_t bytes = all_rows * ceil_div(blocks, kChunk) * kChunk * sizeof(Block);
  const Inputs<typename F::Sums> x{static_cast<Block*>(scratch(Purpose::shared, bytes)), all_rows};
  for_input_rows(op, [&](int64_t row, const float* inputs) {
    for (int64_t b = 0; b < blocks; ++b)
      round_block(inputs + b * kBlock, F::kExcess, *x.at(row, b));
  });
  const auto multiply = [&](const Planes& planes, Panels panels, int64_t first, int64_t rows,
                            Sums sums) {
    Packed w{planes, __builtin_ctzll(op.block / kBlock)};
    for (int i = 0; i < 16 * F::kHasTable; ++i) w.table[i] = op.table[i] + F::kRaised;
    std::fill_n(sums[0], panels.count * rows * kPanel, 0.f);
    if (rows > kFew) return multiply_unpacked<F>(x, first, rows, w, panels.first, blocks, sums);
    with_constant<kFew>(rows, [&](auto height) {
      multiply_packed<F, height>(x, first, w, panels, blocks, sums);
    });
  };
  for_panels(op, kFew, kPackedStreams, multiply);
}

template <int Bits, int TableBits, int Block, int Group, Scales S, Factor D>
using Table = Format<Bits, 0, Block, Group, S, Offsets::none, D, TableBits>;

void linear(const Linear& op) {
  constexpr auto none = Scales::none, int8 = Scales::int8, e4m3 = Scales::e4m3;
  constexpr auto mins = Offsets::mins, zeros = Offsets::zeros;
  constexpr auto f16 = Factor::f16, f32 = Factor::f32;
  switch (op.type) {
    case Type::f32: return dense_linear<float>(op, float_inputs(op));
    case Type::f16: return dense_linear<F16>(op, float_inputs(op));
    case Type::bf16: return bf16_linear(op);
    case Type::fp8: return fp8_linear(op);
    case Type::q8_0: return quantized_linear<Format<8, 0, 32>, 4>(op);
    case Type::q4_0: return quantized_linear<Format<4, 8, 32>, 4>(op);
    case Type::q5_0: return quantized_linear<Format<5, 16, 32>, 4>(op);
    case Type::q4_k: return quantized_linear<Format<4, 0, 256, 32, int8, mins>, 4>(op);
    case Type::q5_k: return quantized_linear<Format<5, 0, 256, 32, int8, mins>, 4>(op);
    case Type::q6_k: return quantized_linear<Format<6, 32, 256, 16, int8>, 4>(op);
    case Type::q4_1: return quantized_linear<Format<4, 0, 32, 32, none, mins>>(op);
    case Type::q5_1: return quantized_linear<Format<5, 0, 32, 32, none, mins>>(op);
    case Type::q2_k: return quantized_linear<Format<2, 0, 256, 16, Scales::nibbles, mins>>(op);
    case Type::q3_k: return quantized_linear<Format<3, 4, 256, 16, int8>>(op);
    case Type::int4: return quantized_linear<Format<4, 8, 0, 32, none, Offsets::none, f32>>(op);
    case Type::uint4: return quantized_linear<Format<4, 0, 0, 32, none, zeros, f32>>(op);
    case Type::int8: return quantized_linear<Format<8, 0, 0, 32, none, zeros, f32>>(op);
    case Type::iq1:
    case Type::iq2: return quantized_linear<Table<3, 7, 256, 16, int8, f32>>(op);
    case Type::iq3_xxs: return quantized_linear<Table<4, 8, 256, 32, int8, f32>>(op);
    case Type::iq3_s: return quantized_linear<Table<4, 5, 256, 32, int8, f16>>(op);
    case Type::iq4_nl: return quantized_linear<Table<4, 8, 32, 32, none, f16>>(op);
    case Type::iq4_xs: return quantized_linear<Table<4, 8, 256, 32, int8, f16>>(op);
    case Type::mxfp4: return quantized_linear<Table<4, 5, 32, 32, none, Factor::e8m0>>(op);
    case Type::nvfp4: return quantized_linear<Table<4, 5, 0, 16, e4m3, f32>>(op);
    case Type::nvfp4div: return quantized_linear<Table<4, 5, 0, 16, e4m3, Factor::divisor>>(op);
  }
}

}  // namespace
}  // namespace jaxllm
