// Keeps memory busy between the products of a decode step. Every step takes its products in the
// same order, so a thread with nothing to do fetches the weights that it will multiply next.
// These are only prefetches: a wrong guess, even of memory that has been freed, changes nothing.
#pragma once

#include <cstdint>

#include "kernels.h"

namespace jaxllm {

constexpr int kPlanes = sizeof(Planes) / sizeof(void*);

// The memory that the tasks of one call read. A task takes every `tasks`-th panel of a product.
struct Reads {
  struct {
    uintptr_t planes[kPlanes];
    int32_t panels, tasks;
  } products[Linear::kMostProducts];
  int32_t panel_bytes[kPlanes];  // the first plane is the largest
};

// Notes a call, named by its weights, and returns what the call after it read last time.
Reads note_and_predict(const void* weights, const Reads& reads);

// Walks through the memory of some tasks, a little at a time.
class ReadAhead {
 public:
  void start(const Reads& reads, int64_t thread, int64_t threads);
  bool advance();  // false when there is nothing to fetch

 private:
  Reads reads_;
  int64_t product_ = 0, task_ = 0, piece_ = 0, budget_ = 0;
};

}  // namespace jaxllm
