// The log-probabilities of given tokens, which need no row of results to be written.
#pragma once

#include "rows.h"
#include "threads.h"

namespace jaxllm {
namespace {

void score_row(const float* x, int32_t token, int64_t size, float& logprob, bool& best) {
  logprob = 0.f, best = false;
  if (token < 0 || token >= size) return;
  const float peak = largest(x, size);
  logprob = x[token] - peak - log_mass(x, peak, size)[0];
  best = x[token] == peak && std::find(x, x + token, peak) == x + token;
}

void score(const Score& op) {
  parallel_for(op.rows, [&](int64_t row) {
    score_row(op.logits + row * op.size, op.tokens[row], op.size, op.logprobs[row], op.best[row]);
  });
}

}  // namespace
}  // namespace jaxllm
