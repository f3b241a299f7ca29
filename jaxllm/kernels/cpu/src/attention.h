// Attention along each sequence's own row of cells.
#pragma once

#include <vector>

#include "key_block.h"
#include "lone_query.h"
#include "threads.h"

namespace jaxllm {
namespace {

constexpr int kQueries = 384;        // that share the work of unpacking a block
constexpr int kFewQueries = 4;       // that are not worth unpacking the values for
constexpr int kLongRow = 8 * kKeys;  // from here on, a lone token's row is worth sharing out

// The queries of some neighbouring tokens of one sequence, for one key head.
template <class T>
class QueryTile {
 public:
  QueryTile(const Attention& op, int64_t first_token, int64_t tokens, int64_t kv_head)
      : row_(op, op.seq[first_token], kv_head, op.index[first_token + tokens - 1], 1), op_(row_.op),
        first_token_(first_token), kv_head_(kv_head), group_(op.heads / op.kv_heads),
        rows_(tokens * group_), width_(row_.width) {
    const int64_t floats = (2 * kKeys + 8 + kTileRows + 2 * rows_) * width_ + 2 * rows_;
    keys_ = static_cast<float*>(scratch(Purpose::task, floats * sizeof(float)));
    values_ = keys_ + (kKeys + 8) * width_;
    products_ = values_ + kKeys * width_;
    queries_ = products_ + kTileRows * width_;
    sums_ = queries_ + rows_ * width_;
    totals_ = sums_ + rows_ * width_;
    peaks_ = totals_ + rows_;
  }

  void run() {
    const int64_t first = oldest_seen(op_, newest(0)) / kKeys * kKeys;
    row_.fetch_block(op_.keys, first), row_.fetch_block(op_.values, first);
    std::fill(sums_, peaks_, 0.f);
    std::fill_n(peaks_, rows_, -INFINITY);
    for (int64_t row = 0; row < rows_; ++row)
      rotate_query(op_, query(row), row_.pos[newest(row)], queries_ + row * width_);
    for (int64_t start = first; start <= row_.last; start += kKeys) {
      row_.unpack_keys(start, keys_);
      if (rows_ > kFewQueries) unpack_values(start);
      for_tiles<kTileRows>(rows_, [&](int64_t row, auto height) {
        if (newest(row + height - 1) >= start) attend<height>(row, start);
      });
    }
    for (int64_t row = 0; row < rows_; ++row)
      store_mean(op_, query(row), sums_ + row * width_, totals_[row], peaks_[row]);
  }

 private:
  int64_t query(int64_t row) const {
    return (first_token_ + row / group_) * op_.heads + kv_head_ * group_ + row % group_;
  }
  int64_t newest(uint32_t row) const { return op_.index[first_token_ + row / uint32_t(group_)]; }

  // Lays a block's values out as panels of 32 dimensions.
  void unpack_values(int64_t start) {
    for (int key = 0; key < row_.count(start); ++key) {
      row_.fetch(row_.at(op_.values, std::min(start + kKeys + key, row_.last)));
      const T* value = row_.at(op_.values, start + key);
      for_vectors(op_.head_dim, [&](uint64_t i, int n) INLINE_LAMBDA {
        store(values_ + (i / kPanel * kKeys + key) * kPanel + i % kPanel,
              load_head(value, op_.head_dim, i, n));
      });
    }
  }

  template <int Rows>
  void attend(int64_t first, int64_t start) {
    alignas(64) float scores[Rows][kKeys];
    // Later keys would only add zeros.
    const int keys = std::min<int64_t>(kKeys, newest(first + Rows - 1) + 1 - start);
    if (keys <= kPanel) std::fill_n(scores[0], Rows * kKeys, 0.f);
    row_.template multiply_keys<Rows>(queries_ + first * width_, keys_, keys, scores[0]);
    float peaks[Rows], factors[Rows];
    for (int r = 0; r < Rows; ++r) {
      const int64_t last = newest(first + r), from = oldest_seen(op_, last) - start;
      peaks[r] = std::max(peaks_[first + r], finish_scores(op_, scores[r], from, last - start));
    }
    for (int r = 0; r < Rows; ++r) {
      factors[r] = decay(peaks_[first + r], peaks[r]);
      const float total = weigh(scores[r], peaks[r] > -INFINITY ? peaks[r] : 0.f);
      totals_[first + r] = totals_[first + r] * factors[r] + total, peaks_[first + r] = peaks[r];
    }
    if (rows_ <= kFewQueries) {
      row_.multiply_values(scores[0], Rows, start, products_);
    } else {
      for (int64_t i = 0; i < width_; i += kPanel)
        multiply_tile<Rows>(scores[0], kKeys, values_ + i * kKeys, keys, products_ + i, width_,
                            NoPrefetch{});
    }
    for (int r = 0; r < Rows; ++r)
      add_block(sums_ + (first + r) * width_, factors[r], products_ + r * width_, width_);
  }

  const RowHead<T> row_;
  const Attention& op_;
  const int64_t first_token_, kv_head_, group_, rows_, width_;
  float *keys_, *values_, *products_, *queries_, *sums_, *totals_, *peaks_;
};

template <class T>
void write_cells(const Attention& op) {
  const int64_t size = stored_size<T>(op.head_dim), step = 16;
  parallel_for(ceil_div(op.tokens, step), [&](int64_t task) {
    for (int64_t t = task * step; t < std::min((task + 1) * step, op.tokens); ++t) {
      const int64_t cell = op.cells[op.seq[t] * op.context + op.index[t]];
      for (int64_t head = 0; head < op.kv_heads; ++head) {
        const int64_t from = (t * op.kv_heads + head) * op.head_dim;
        const int64_t to = (cell * op.kv_heads + head) * size;
        store_head(static_cast<T*>(op.keys) + to, op.k + from, op.head_dim);
        if (op.v) store_head(static_cast<T*>(op.values) + to, op.v + from, op.head_dim);
      }
    }
  });
}

template <class T>
void write_and_attend(const Attention& op) {
  if (op.k) write_cells<T>(op);
  // One token with one key head is a single task, unless its blocks are shared out.
  const int64_t long_row = op.tokens * op.kv_heads == 1 ? 2 * kKeys : kLongRow;
  // Tall tiles unpack less, but every thread should have several to even out the work.
  const int64_t fair = ceil_div(op.tokens * op.kv_heads, 4 * thread_count());
  const int64_t tallest = std::min(ceil_div(kQueries * op.kv_heads, op.heads), fair + 8);
  struct Tile {
    int64_t first, tokens;
  };
  std::vector<Tile> tiles;
  for (int64_t t = 0, tokens; t < op.tokens; t += tokens) {
    tokens = 1;
    while (tokens < tallest && t + tokens < op.tokens && op.seq[t + tokens] == op.seq[t]) ++tokens;
    if (tokens == 1 && op.index[t] - oldest_seen(op, op.index[t]) >= long_row)
      LoneQuery<T>(op, t).run();
    else
      tiles.push_back({t, tokens});
  }
  parallel_for(tiles.size() * op.kv_heads, [&](int64_t task) {
    const Tile tile = tiles.rbegin()[task % tiles.size()];  // later tokens have more to read
    QueryTile<T>(op, tile.first, tile.tokens, task / tiles.size()).run();
  });
}

void attention(const Attention& op) {
  if (op.type == Type::f32) write_and_attend<float>(op);
  if (op.type == Type::f16) write_and_attend<F16>(op);
  if (op.type == Type::bf16) write_and_attend<BF16>(op);
  if (op.type == Type::q8_0) write_and_attend<int8_t>(op);
}

}  // namespace
}  // namespace jaxllm
