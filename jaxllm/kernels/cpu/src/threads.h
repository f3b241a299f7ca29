// One pool of workers for all kernels. Which thread runs a task never changes its result.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jaxllm {

void set_threads(int count);
int thread_count();

struct Reads;
using Task = void (*)(const void* closure, int64_t task);
void run_tasks(int64_t count, Task task, const void* closure, const Reads* next);

// Calls body(task) for each task below `count`. A thread takes its own share of them in order, and
// then helps the others. When it is idle after that, it fetches its share of `next`.
template <class Body>
void parallel_for(int64_t count, const Body& body, const Reads* next = nullptr) {
  const Task run = [](const void* closure, int64_t task) {
    (*static_cast<const Body*>(closure))(task);
  };
  run_tasks(count, run, &body, next);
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
