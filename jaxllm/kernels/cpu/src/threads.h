// One pool of workers for all kernels. Which thread runs a task never changes its result.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jaxllm {

void set_threads(int count);
int thread_count();

using Task = void (*)(const void* closure, int64_t begin, int64_t end);
void run_tasks(int64_t count, int64_t longest, Task task, const void* closure);

// Calls body(begin, end) on ranges that cover 0 to count, none longer than `longest`.
template <class Body>
void parallel_for(int64_t count, const Body& body, int64_t longest = INT64_MAX) {
  const Task task = [](const void* closure, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(closure))(begin, end);
  };
  run_tasks(count, longest, task, &body);
}

// Aligned memory of the calling thread, valid until it asks for the same purpose again.
enum class Purpose { inputs, shared, task };
void* scratch(Purpose purpose, size_t bytes);

// Flushes subnormals to zero while it lives, so that no result depends on the caller's mode.
class FlushSubnormals {
 public:
  FlushSubnormals();
  ~FlushSubnormals();

 private:
  uint64_t saved_;
};

}  // namespace jaxllm
