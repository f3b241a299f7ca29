// Attention of one token over a long row, with the blocks shared out among the threads.
// The blocks are then joined in order, so the bits are those of one thread that walks the row.
#pragma once

#include "key_block.h"
#include "threads.h"

namespace jaxllm {
namespace {

template <class T>
class LoneQuery {
 public:
  LoneQuery(const Attention& op, int64_t token)
      : op_(op), token_(token), group_(op.heads / op.kv_heads), newest_(op.index[token]),
        oldest_(oldest_seen(op, newest_)), blocks_(newest_ / kKeys - oldest_ / kKeys + 1),
        width_(ceil_div(op.head_dim, kPanel) * kPanel) {
    const int64_t parts = blocks_ * op.heads, floats = (parts + op.heads) * (kKeys + width_ + 2);
    queries_ = static_cast<float*>(scratch(Purpose::shared, floats * sizeof(float)));
    scores_ = queries_ + op.heads * width_;
    products_ = scores_ + parts * kKeys;
    peaks_ = products_ + parts * width_;
    totals_ = peaks_ + parts;
  }

  void run() {
    const int64_t position = op_.pos[op_.seq[token_] * op_.context + newest_];
    for (int64_t head = 0; head < op_.heads; ++head)
      rotate_query(op_, query(head), position, queries_ + head * width_);
    for_blocks([&](auto... at) { score(at...); });
    for (int64_t part = op_.heads; part < blocks_ * op_.heads; ++part)
      peaks_[part] = std::max(peaks_[part - op_.heads], peaks_[part]);
    for_blocks([&](auto... at) { mix(at...); });
    parallel_for(op_.heads, [&](int64_t head) { join(head); });
  }

 private:
  int64_t query(int64_t head) const { return token_ * op_.heads + head; }

  // Calls body(row, the block's start, its first query head, that head's part of the results).
  // A task takes all the heads of a block, which lie together in memory.
  template <class Body>
  void for_blocks(const Body& body) const {
    parallel_for(blocks_, [&](int64_t block) {
      for (int64_t head = 0; head < op_.heads; head += group_)
        body(RowHead<T>(op_, op_.seq[token_], head / group_, newest_, op_.kv_heads),
             (oldest_ / kKeys + block) * kKeys, head, block * op_.heads + head);
    });
  }

  void score(const RowHead<T>& row, int64_t start, int64_t head, int64_t part) const {
    auto* panels = (float*)scratch(Purpose::task, (kKeys + 8) * width_ * sizeof(float));
    row.unpack_keys(start, panels);
    for_tiles<kTileRows>(group_, [&](int64_t r, auto height) {
      row.template multiply_keys<height>(queries_ + (head + r) * width_, panels, row.count(start),
                                         scores_ + (part + r) * kKeys);
    });
    for (int64_t p = part; p < part + group_; ++p)
      peaks_[p] = finish_scores(op_, scores_ + p * kKeys, oldest_ - start, newest_ - start);
  }

  void mix(const RowHead<T>& row, int64_t start, int64_t, int64_t part) const {
    for (int64_t p = part; p < part + group_; ++p)
      totals_[p] = weigh(scores_ + p * kKeys, peaks_[p]);
    row.multiply_values(scores_ + part * kKeys, group_, start, products_ + part * width_);
  }

  void join(int64_t head) const {
    float* sums = queries_ + head * width_;  // which has been used
    std::fill_n(sums, width_, 0.f);
    float total = 0, peak = -INFINITY;
    for (int64_t part = head; part < blocks_ * op_.heads; part += op_.heads) {
      const float factor = decay(peak, peaks_[part]);
      add_block(sums, factor, products_ + part * width_, width_);
      total = total * factor + totals_[part], peak = peaks_[part];
    }
    store_mean(op_, query(head), sums, total, peak);
  }

  const Attention op_;
  const int64_t token_, group_, newest_, oldest_, blocks_, width_;
  float *queries_, *scores_, *products_, *peaks_, *totals_;  // all but the first: [blocks][heads]
};

}  // namespace
}  // namespace jaxllm
