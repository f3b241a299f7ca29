// The steps of attention on one block of keys. Blocks are counted from the start of the row and
// joined by an online softmax. One that a query cannot see leaves its sums as they were, so a
// query's result does not depend on the queries beside it.
#pragma once

#include "cells.h"
#include "panel.h"

namespace jaxllm {
namespace {

constexpr int kKeys = 2 * kPanel;  // in a block

// One key head along one sequence's row of cells, up to the entry `last`.
template <class T>
struct RowHead {
  RowHead(const Attention& op, int64_t seq, int64_t kv_head, int64_t last, int together)
      : op(op), cells(op.cells + seq * op.context), pos(op.pos + seq * op.context), last(last),
        size(stored_size<T>(op.head_dim)), offset(kv_head * size), stride(op.kv_heads * size),
        width(ceil_div(op.head_dim, kPanel) * kPanel), together(together),
        turn(kv_head % together) {}

  INLINE const T* at(const void* pool, int64_t index) const {
    return static_cast<const T*>(pool) + cells[index] * stride + offset;
  }

  // Starts to fetch one head of the next block. One who takes `together` heads of each block in
  // turn thereby fetches them in the order of memory.
  INLINE void fetch_ahead(const void* pool, int64_t start, uint32_t key) const {
    const uint32_t piece = turn * kKeys + key;
    const int64_t index = std::min(start + kKeys + piece / together, last);
    const T* head = at(pool, index) + (int64_t(piece % together) - turn) * size;
    for (int64_t i = 0; i < size; i += 64 / sizeof(T)) __builtin_prefetch(head + i, 0, 2);
  }

  int count(int64_t start) const { return std::min<int64_t>(kKeys, last + 1 - start); }

  // Rotates a block's keys, and lays them out as panels of 32 keys. `panels` has 8 spare rows.
  void unpack_keys(int64_t start, float* panels) const {
    float* rotated = panels + kKeys * width;
    for (int first = 0, keys = count(start); first < keys; first += 8) {
      for (int key = first; key < std::min(first + 8, keys); ++key) {
        fetch_ahead(op.keys, start, key);
        rotate(op, at(op.keys, start + key), pos[start + key], rotated + key % 8 * width);
      }
      float* panel = panels + first / kPanel * width * kPanel + first % kPanel;
      for (int64_t i = 0; i < op.head_dim; i += 8)
        transpose_8x8(rotated + i, width, panel + i * kPanel, kPanel);
    }
  }

  // The products of some queries, `width` apart, with those panels: [Rows][kKeys].
  template <int Rows>
  void multiply_keys(const float* queries, const float* panels, int64_t start, float* out) const {
    for (int key = 0; key < count(start); key += kPanel)
      multiply_tile<Rows>(queries, width, panels + key * width, op.head_dim, out + key, kKeys,
                          {(uintptr_t)out});
  }

  const Attention op;
  const int32_t *cells, *pos;
  const int64_t last, size, offset, stride, width;
  const uint32_t together, turn;
};

INLINE int64_t oldest_seen(const Attention& op, int64_t newest) {
  return op.window ? std::max<int64_t>(0, newest - op.window + 1) : 0;
}

// Turns a query's products into scores, of which it sees `from` to `to`, and returns the highest.
INLINE float finish_scores(const Attention& op, float* scores, int32_t from, int32_t to) {
  const bool partial = from > 0 || to < kKeys - 1;
  Floats peaks = splat(-INFINITY);
  for (int key = 0; key < kKeys; key += kLanes) {
    Floats score = load(scores + key) * op.scale;
    if (op.cap) score = tanh(score / op.cap) * op.cap;
    const Ints keys = lane_numbers() + key;
    if (partial) score = (keys >= from) & (keys <= to) ? score : splat(-INFINITY);
    peaks = larger(peaks, score);
    store(scores + key, score);
  }
  return largest_lane(peaks);
}

// Turns scores into weights, and returns their sum. `peak` is the query's highest score so far.
INLINE float weigh(float* scores, float peak) {
  return sum(kKeys, [&](int64_t key, int) INLINE_LAMBDA {
    const Floats weight = exp(load(scores + key) - peak);
    return store(scores + key, weight), weight;
  });
}

// The factor by which a query's past sums shrink when its highest score rises.
INLINE float decay(float old_peak, float peak) {
  return peak == old_peak ? 1.f : exp(splat(old_peak - peak))[0];
}

INLINE void add_block(float* sums, float decay, const float* products, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes)
    store(sums + i, fma(load(sums + i), splat(decay), load(products + i)));
}

// `query` counts the heads of all tokens. Its sink joins the softmax last.
INLINE void store_mean(const Attention& op, int64_t query, const float* sums, float total,
                       float peak) {
  if (op.sinks) total += exp(splat(op.sinks[query % op.heads] - peak))[0];
  float* out = op.out + query * op.head_dim;
  for_vectors(op.head_dim, [&](int64_t i, int n) { store(out + i, load(sums + i) / total, n); });
}

}  // namespace
}  // namespace jaxllm
