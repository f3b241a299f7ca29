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
  static constexpr int kLine = 64 / sizeof(T);  // values in a cache line

  RowHead(const Attention& op, int64_t seq, int64_t kv_head, int64_t last, int together)
      : op(op), cells(op.cells + seq * op.context), pos(op.pos + seq * op.context), last(last),
        size(stored_size<T>(op.head_dim)), offset(kv_head * size), stride(op.kv_heads * size),
        width(ceil_div(op.head_dim, kPanel) * kPanel), together(together),
        turn(kv_head % together) {}

  INLINE const T* at(const void* pool, int64_t index) const {
    return static_cast<const T*>(pool) + cells[index] * stride + offset;
  }

  // The heads to fetch for a block. One who takes `together` heads of each block in turn gets a
  // share of its cells at each, whole, and so fetches them in the order of memory.
  INLINE void to_fetch(const void* pool, int64_t start, const T* (&heads)[kKeys]) const {
    int64_t index = start + turn * kKeys / together, head = turn * kKeys % together;
    for (int key = 0; key < kKeys; ++key) {
      heads[key] = at(pool, std::min(index, last)) + (head - turn) * size;
      if (++head == together) head = 0, ++index;
    }
  }

  INLINE void fetch(const T* head) const {
    for (int64_t i = 0; i < size; i += kLine) __builtin_prefetch(head + i, 0, 2);
  }

  void fetch_block(const void* pool, int64_t start) const {
    for (int key = 0; key < count(start); ++key) fetch(at(pool, start + key));
  }

  int count(int64_t start) const { return std::min<int64_t>(kKeys, last + 1 - start); }

  // Rotates a block's keys, and lays them out as panels of 32 keys. `panels` has 8 spare rows.
  void unpack_keys(int64_t start, float* __restrict panels) const {
    float* rotated = panels + kKeys * width;
    const int64_t width = this->width, head_dim = op.head_dim;
    const T* ahead[kKeys];
    to_fetch(op.keys, start + kKeys, ahead);
    for (int first = 0, keys = count(start); first < keys; first += 8) {
      Head<T> heads[8];
      UNROLL for (int key = 0; key < 8; ++key) {
        const int64_t index = std::min(start + first + key, last);
        heads[key] = {at(op.keys, index), op.rope + pos[index] * op.rope_dims};
      }
      rotate(heads, head_dim, op.rope_dims, rotated, width);
      float* panel = panels + first / kPanel * width * kPanel + first % kPanel;
      for (int64_t i = 0; i < head_dim; i += 8) {
        if (i < 64) fetch(ahead[first + i / 8]);  // one at a time, as a burst would stall
        transpose_8x8(rotated + i, width, panel + i * kPanel, kPanel);
      }
    }
  }

  // The products of some queries, `width` apart, with the first `keys` of those: [Rows][kKeys].
  template <int Rows>
  void multiply_keys(const float* queries, const float* panels, int keys, float* out) const {
    for (int key = 0; key < keys; key += kPanel)
      multiply_tile<Rows>(queries, width, panels + key * width, op.head_dim, out + key, kKeys,
                          NoPrefetch{});
  }

  // The products of a few rows of weights, [rows][kKeys], with a block's values: [rows][width].
  // So few read the values straight from their cells.
  void multiply_values(const float* weights, int64_t rows, int64_t start, float* out) const {
    const T *values[kKeys], *ahead[kKeys];
    to_fetch(op.values, start + kKeys, ahead);
    const int keys = count(start);
    for (int key = 0; key < keys; ++key) values[key] = at(op.values, start + key);
    for_tiles<4>(rows, [&](int64_t row, auto height) {
      constexpr int kVectors = height < 4 && kLanes < 16 ? 4 : 2, kRun = kVectors * kLanes;
      const float* own = weights + row * kKeys;
      int64_t i = 0;
      for (; i + kRun <= op.head_dim; i += kRun)
        mix<height, kVectors>(own, values, ahead, keys, i, kLanes, out + row * width);
      for (; i < op.head_dim; i += kLanes)
        mix<height, 1>(own, values, ahead, keys, i, std::min<int64_t>(kLanes, op.head_dim - i),
                       out + row * width);
    });
  }

  const Attention op;
  const int32_t *cells, *pos;
  const int64_t last, size, offset, stride, width;
  const uint32_t together, turn;

 private:
  // Dimensions from `i` on, `lanes` of each vector. The same ones of `ahead` are fetched.
  template <int Rows, int Vectors>
  INLINE void mix(const float* weights, const T* const* values, const T* const* ahead, int keys,
                  int64_t i, int lanes, float* out) const {
    Floats sums[Rows][Vectors] = {};
    for (int key = 0; key < keys; ++key)
      UNROLL for (int v = 0; v < Vectors; ++v) {
        if (v * kLanes % kLine == 0) __builtin_prefetch(ahead[key] + i + v * kLanes, 0, 2);
        const Floats value = load_head(values[key], op.head_dim, i + v * kLanes, lanes);
        UNROLL for (int r = 0; r < Rows; ++r)
          sums[r][v] = fma(splat(weights[r * kKeys + key]), value, sums[r][v]);
      }
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < Vectors; ++v) store(out + r * width + i + v * kLanes, sums[r][v]);
  }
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
