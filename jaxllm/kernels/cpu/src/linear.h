// Matrix products with weights packed in panels.
#pragma once

#include "panel.h"
#include "quantized.h"
#include "threads.h"

namespace jaxllm {
namespace {

// Calls body(panel, first row, rows, out, out stride) for each panel of each matrix that has rows.
template <class Body>
void for_panels(const Linear& op, const Body& body) {
  const int64_t panels = ceil_div(op.outputs, kPanel);
  for (int64_t matrix = 0; matrix < op.matrices; ++matrix) {
    const int64_t first = op.bounds[matrix], rows = op.bounds[matrix + 1] - first;
    if (rows <= 0) continue;
    parallel_for(panels, [&](int64_t begin, int64_t end) {
      for (int64_t p = begin; p < end; ++p) {
        float* out = op.out + first * op.outputs + p * kPanel;
        const int64_t width = std::min<int64_t>(kPanel, op.outputs - p * kPanel);
        if (width == kPanel) {
          body(matrix * panels + p, first, rows, out, op.outputs);
          continue;
        }
        auto* padded = static_cast<float*>(scratch(Purpose::task, rows * kPanel * sizeof(float)));
        body(matrix * panels + p, first, rows, padded, kPanel);
        for (int64_t r = 0; r < rows; ++r)
          std::memcpy(out + r * op.outputs, padded + r * kPanel, width * sizeof(float));
      }
    });
  }
}

template <class T>
void dense_linear(const Linear& op) {
  constexpr int64_t kStep = kPanel * sizeof(T), kAhead = 2048;
  for_panels(op, [&](int64_t p, int64_t first, int64_t rows, float* out, int64_t out_stride) {
    const T* panel = static_cast<const T*>(op.weights.low) + p * op.inputs * kPanel;
    // One pass runs just behind its prefetches. Several share the fetching of the next panel.
    const int64_t passes = rows <= 2 ? 1 : std::max(1, kPanel / (2 * kLanes));
    const int64_t all_passes = passes * ceil_div(rows, kTileRows);
    Prefetch prefetch{(uintptr_t)panel + (all_passes == 1 ? kAhead : op.inputs * kStep),
                      ceil_div(kStep, all_passes)};
    for_tiles<kTileRows>(rows, [&](int64_t row, auto height) {
      multiply_tile<height>(op.x + (first + row) * op.inputs, op.inputs, panel, op.inputs,
                            out + row * out_stride, out_stride, prefetch);
      prefetch.address += passes * op.inputs * prefetch.stride;
    });
  });
}

template <class Format>
void quantized_linear(const Linear& op) {
  const int64_t blocks = op.inputs / kBlock, all_rows = op.bounds[op.matrices];
  auto* x = static_cast<Block*>(scratch(Purpose::shared, all_rows * blocks * sizeof(Block)));
  parallel_for(all_rows, [&](int64_t begin, int64_t end) {
    for (int64_t b = begin * blocks; b < end * blocks; ++b) round_block(op.x + b * kBlock, x[b]);
  });
  for_panels(op, [&](int64_t p, int64_t first, int64_t rows, float* out, int64_t out_stride) {
    for_tiles<kQuantizedRows>(rows, [&](int64_t row, auto height) {
      multiply_quantized<Format, height>(x + (first + row) * blocks, op.weights, p, blocks,
                                         out + row * out_stride, out_stride);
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
