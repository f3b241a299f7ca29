#include "read_ahead.h"

#include <mutex>
#include <unordered_map>

namespace jaxllm {
namespace {

constexpr int64_t kLine = 64, kPiece = 512;  // bytes of a panel's first plane in one `advance`
constexpr int64_t kBudget = 512 << 10;       // what one core's second cache can hold
constexpr size_t kMostCalls = 1 << 14;       // training replaces the weights again and again

}  // namespace

Reads note_and_predict(const void* weights, const Reads& reads) {
  // Never destroyed: the process may exit while a kernel runs.
  static struct History {
    std::mutex lock;
    std::unordered_map<const void*, Reads> after;
    Reads* open = nullptr;  // the last call's entry
  }& history = *new History;
  std::lock_guard turn(history.lock);
  if (history.open) *history.open = reads;
  history.open = nullptr;  // in case the insertion throws
  if (history.after.size() >= kMostCalls) history.after.clear();
  history.open = &history.after[weights];
  return *history.open;
}

void ReadAhead::start(const Reads& reads, int64_t thread, int64_t threads) {
  int64_t tasks = 0;
  for (const auto& product : reads.products) tasks += product.tasks;
  reads_ = reads, product_ = piece_ = 0, task_ = tasks * thread / threads, budget_ = kBudget;
}

bool ReadAhead::advance() {
  if (budget_ <= 0) return false;
  while (task_ >= reads_.products[product_].tasks) {
    task_ -= reads_.products[product_].tasks;
    if (++product_ == Linear::kMostProducts) {
      budget_ = 0;
      return false;
    }
  }
  const auto& product = reads_.products[product_];
  const int64_t pieces = (reads_.panel_bytes[0] + kPiece - 1) / kPiece;
  for (int plane = 0; plane < kPlanes; ++plane) {
    const int64_t size = reads_.panel_bytes[plane], lines = (size + kLine - 1) / kLine;
    if (!size) continue;
    for (int64_t line = lines * piece_ / pieces, end = lines * (piece_ + 1) / pieces; line < end;
         ++line)
      for (int64_t panel = task_; panel < product.panels; panel += product.tasks) {
        __builtin_prefetch((const void*)(product.planes[plane] + panel * size + line * kLine));
        budget_ -= kLine;
      }
  }
  if (++piece_ >= pieces) piece_ = 0, ++task_;
  return true;
}

}  // namespace jaxllm
