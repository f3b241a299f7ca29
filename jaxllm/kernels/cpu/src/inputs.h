// What a product multiplies: x, or its norm or its activation, made while it is in the cache.
#pragma once

#include "rows.h"

namespace jaxllm {
namespace {

// Calls body(row, its inputs) for each row that is not padding.
template <class Body>
void for_input_rows(const Linear& op, const Body& body) {
  const Before& before = op.before;
  parallel_for(op.bounds[op.matrices], [&](int64_t row) {
    const auto room = static_cast<float*>(scratch(Purpose::task, op.inputs * sizeof(float)));
    const int64_t at = row * op.inputs;
    if (before.norm_weight)
      norm_row(op.x + at, before.norm_weight, before.norm_bias, before.eps, room, op.inputs);
    if (before.activated)
      apply_run(before.function, op.x + at, before.factor ? before.factor + at : nullptr, room,
                op.inputs);
    body(row, before.norm_weight || before.activated ? room : op.x + at);
  });
}

// All the rows, as [rows][inputs].
const float* float_inputs(const Linear& op) {
  if (!op.before.norm_weight && !op.before.activated) return op.x;
  const size_t bytes = op.bounds[op.matrices] * op.inputs * sizeof(float);
  const auto all = static_cast<float*>(scratch(Purpose::inputs, bytes));
  for_input_rows(op, [&](int64_t row, const float* x) {
    std::copy_n(x, op.inputs, all + row * op.inputs);
  });
  return all;
}

// The same rounded to bf16, both as they are then and widened again.
struct RoundedInputs {
  float* wide;
  BF16* narrow;

  explicit RoundedInputs(const Linear& op) {
    const int64_t size = op.bounds[op.matrices] * op.inputs;
    wide = static_cast<float*>(scratch(Purpose::inputs, size * (sizeof(float) + sizeof(BF16))));
    narrow = reinterpret_cast<BF16*>(wide + size);
    for_input_rows(op, [&](int64_t row, const float* x) {
      for_vectors(op.inputs, [&](int64_t i, int n) INLINE_LAMBDA {
        store(narrow + row * op.inputs + i, load(x + i, n), n);
        store(wide + row * op.inputs + i, load(narrow + row * op.inputs + i, n), n);
      });
    });
  }
};

}  // namespace
}  // namespace jaxllm
