// Attention along a sequence's own row of cells, with an online softmax over blocks of keys.
// Blocks are counted from the start of the row, and one that a query cannot see leaves its sums
// as they were, so a query's result does not depend on the queries beside it.
#pragma once

#include "functions.h"
#include "panel.h"
#include "threads.h"

namespace jaxllm {
namespace {

constexpr int kKeys = 2 * kPanel;  // in a block
constexpr int kQueries = 192;      // that share the work of unpacking a block

// Widens one head and rotates it to `position`.
template <class T>
INLINE void rotate(const Attention& op, const T* head, int64_t position, float* out) {
  const int64_t half = op.rope_dims / 2;
  const float* angles = op.rope + position * op.rope_dims;
  for_vectors(half, [&](int64_t i, int n) INLINE_LAMBDA {
    const Floats a = load(head + i, n), b = load(head + half + i, n);
    const Floats cos = load(angles + i, n), sin = load(angles + half + i, n);
    store(out + i, fma(a, cos, -(b * sin)), n);
    store(out + half + i, fma(b, cos, a * sin), n);
  });
  for_vectors(op.head_dim - 2 * half, [&](int64_t i, int n) INLINE_LAMBDA {
    store(out + 2 * half + i, load(head + 2 * half + i, n), n);
  });
}

// The queries of some neighbouring tokens of one sequence, for one key head.
template <class T>
class QueryTile {
 public:
  QueryTile(const Attention& op, int64_t first_token, int64_t tokens, int64_t kv_head)
      : op_(op), first_token_(first_token), kv_head_(kv_head), group_(op.heads / op.kv_heads),
        rows_(tokens * group_), width_(ceil_div(op.head_dim, kPanel) * kPanel),
        cells_(op.cells + op.seq[first_token] * op.context),
        pos_(op.pos + op.seq[first_token] * op.context) {
    const int64_t floats = (2 * kKeys + 8 + kTileRows + 2 * rows_) * width_ + 2 * rows_;
    keys_ = static_cast<float*>(scratch(Purpose::task, floats * sizeof(float)));
    values_ = keys_ + kKeys * width_;
    rotated_ = values_ + kKeys * width_;
    products_ = rotated_ + 8 * width_;
    queries_ = products_ + kTileRows * width_;
    sums_ = queries_ + rows_ * width_;
    totals_ = sums_ + rows_ * width_;
    peaks_ = totals_ + rows_;
  }

  void run() {
    std::fill(sums_, peaks_, 0.f);
    std::fill_n(peaks_, rows_, -INFINITY);
    for (int64_t row = 0; row < rows_; ++row)
      rotate(op_, op_.q + offset(row), pos_[newest(row)], queries_ + row * width_);
    const int64_t end = newest(rows_ - 1) + 1;
    for (int64_t start = oldest(0) / kKeys * kKeys; start < end; start += kKeys) {
      const int count = static_cast<int>(std::min<int64_t>(kKeys, end - start));
      unpack(start, count, end);
      for_tiles<kTileRows>(rows_, [&](int64_t row, auto height) {
        if (newest(row + height - 1) >= start) attend<height>(row, start, count);
      });
    }
    for (int64_t row = 0; row < rows_; ++row)
      for_vectors(op_.head_dim, [&](int64_t i, int n) {
        store(op_.out + offset(row) + i, load(sums_ + row * width_ + i) / totals_[row], n);
      });
  }

 private:
  int64_t offset(int64_t row) const {
    const int64_t token = first_token_ + row / group_, head = kv_head_ * group_ + row % group_;
    return (token * op_.heads + head) * op_.head_dim;
  }
  int64_t newest(int64_t row) const { return op_.index[first_token_ + row / group_]; }
  int64_t oldest(int64_t row) const {
    return op_.window ? std::max<int64_t>(0, newest(row) - op_.window + 1) : 0;
  }
  const T* head(const void* pool, int64_t index) const {
    return static_cast<const T*>(pool) + (cells_[index] * op_.kv_heads + kv_head_) * op_.head_dim;
  }

  // Lays a block out as panels: of 32 keys for the scores, and of 32 dimensions for the values.
  void unpack(int64_t start, int count, int64_t end) {
    constexpr int kAhead = 12;
    for (int key = 0; key < count; ++key) {
      const int64_t index = start + key, ahead = std::min(index + kAhead, end - 1);
      for (int64_t i = 0; i < op_.head_dim; i += 64 / sizeof(T)) {
        __builtin_prefetch(head(op_.keys, ahead) + i);
        __builtin_prefetch(head(op_.values, ahead) + i);
      }
      rotate(op_, head(op_.keys, index), pos_[index], rotated_ + key % 8 * width_);
      const T* value = head(op_.values, index);
      for_vectors(op_.head_dim, [&](uint64_t i, int n) INLINE_LAMBDA {
        store(values_ + (i / kPanel * kKeys + key) * kPanel + i % kPanel, load(value + i, n));
      });
      if (key % 8 < 7 && key + 1 < count) continue;
      float* panel = keys_ + key / kPanel * width_ * kPanel + key % kPanel / 8 * 8;
      for (int64_t i = 0; i < op_.head_dim; i += 8)
        transpose_8x8(rotated_ + i, width_, panel + i * kPanel, kPanel);
    }
  }

  template <int Rows>
  void attend(int64_t row, int64_t start, int count) {
    alignas(64) float scores[Rows][kKeys] = {};
    for (int key = 0; key < count; key += kPanel)
      multiply_tile<Rows>(queries_ + row * width_, width_, keys_ + key * width_, op_.head_dim,
                          scores[0] + key, kKeys, {(uintptr_t)scores});
    float decay[Rows];
    for (int r = 0; r < Rows; ++r) decay[r] = weigh(row + r, start, scores[r]);
    for (int64_t i = 0; i < width_; i += kPanel)
      multiply_tile<Rows>(scores[0], kKeys, values_ + i * kKeys, count, products_ + i, width_,
                          {(uintptr_t)scores});
    for (int r = 0; r < Rows; ++r)
      for (int64_t i = 0; i < width_; i += kLanes) {
        float* sum = sums_ + (row + r) * width_ + i;
        store(sum, fma(load(sum), splat(decay[r]), load(products_ + r * width_ + i)));
      }
  }

  // Turns a query's scores into weights, and returns the factor by which its past sums shrink.
  INLINE float weigh(int64_t row, int64_t start, float* scores) {
    const int32_t from = oldest(row) - start, to = newest(row) - start;
    if (to < 0 || from >= kKeys) return std::fill_n(scores, kKeys, 0.f), 1.f;
    const bool partial = from > 0 || to < kKeys - 1;
    Floats peaks = splat(peaks_[row]);
    for (int key = 0; key < kKeys; key += kLanes) {
      Floats score = load(scores + key) * op_.scale;
      if (op_.cap) score = tanh(score / op_.cap) * op_.cap;
      const Ints keys = lane_numbers() + key;
      if (partial) score = (keys >= from) & (keys <= to) ? score : splat(-INFINITY);
      peaks = larger(peaks, score);
      store(scores + key, score);
    }
    const float peak = largest_lane(peaks);
    const float total = sum(kKeys, [&](int64_t key, int) INLINE_LAMBDA {
      const Floats weight = exp(load(scores + key) - peak);
      return store(scores + key, weight), weight;
    });
    const float decay = peak == peaks_[row] ? 1.f : exp(splat(peaks_[row] - peak))[0];
    totals_[row] = totals_[row] * decay + total;
    peaks_[row] = peak;
    return decay;
  }

  const Attention op_;
  const int64_t first_token_, kv_head_, group_, rows_, width_;
  const int32_t *cells_, *pos_;
  float *keys_, *values_, *rotated_, *products_, *queries_, *sums_, *totals_, *peaks_;
};

template <class T>
void write_and_attend(const Attention& op) {
  const int64_t size = op.kv_heads * op.head_dim;
  const int64_t longest = std::max<int64_t>(1, kQueries * op.kv_heads / op.heads);
  auto* starts = static_cast<int64_t*>(scratch(Purpose::shared, (op.tokens + 1) * sizeof(int64_t)));
  int64_t tiles = 0;
  for (int64_t t = 0; t < op.tokens; ++t) {
    const int64_t cell = op.cells[op.seq[t] * op.context + op.index[t]];
    for_vectors(size, [&](int64_t i, int n) INLINE_LAMBDA {
      store(static_cast<T*>(op.keys) + cell * size + i, load(op.k + t * size + i, n), n);
      store(static_cast<T*>(op.values) + cell * size + i, load(op.v + t * size + i, n), n);
    });
    if (t == 0 || op.seq[t] != op.seq[t - 1] || t - starts[tiles - 1] == longest)
      starts[tiles++] = t;
  }
  starts[tiles] = op.tokens;
  const auto run_tiles = [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t tile = tiles - 1 - task / op.kv_heads;  // later tokens have more to read
      QueryTile<T>(op, starts[tile], starts[tile + 1] - starts[tile], task % op.kv_heads).run();
    }
  };
  parallel_for(tiles * op.kv_heads, run_tiles, 1);
}

void attention(const Attention& op) {
  if (op.type == Type::f32) write_and_attend<float>(op);
  if (op.type == Type::f16) write_and_attend<F16>(op);
  if (op.type == Type::bf16) write_and_attend<BF16>(op);
}

}  // namespace
}  // namespace jaxllm
