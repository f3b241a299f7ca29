#include "threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace jaxllm {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void relax() { asm volatile("yield"); }
#else
#error "The CPU kernels need x86-64 or AArch64"
#endif

// Long enough to bridge the gap between two kernels, short enough that an idle pool is asleep.
constexpr auto kSpinTime = std::chrono::microseconds(200);

template <class Condition>
bool spin_until(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 32; ++i) {
      if (condition()) return true;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// A job waits for its tasks and not for its workers, so one that is asleep delays nobody.
class Pool {
 public:
  void resize(int threads) {
    std::lock_guard turn(turn_);
    if (threads == threads_) return;
    stopping_ = true;
    wake();
    for (auto& worker : workers_) worker.join();
    workers_.clear();
    stopping_ = false;
    try {
      for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { serve(); });
    } catch (const std::system_error&) {  // the system allows no more, so these will do
    }
    threads_ = static_cast<int>(workers_.size()) + 1;
  }

  int size() const { return threads_; }

  void run(int64_t count, int64_t longest, Task task, const void* closure) {
    std::lock_guard turn(turn_);
    task_ = task, closure_ = closure, count_ = count;
    longest_.store(longest, std::memory_order_relaxed);
    unfinished_.store(count, std::memory_order_relaxed);
    unclaimed_ = count;
    if (sleepers_ > 0) wake();
    work();
    while (!spin_until([&] { return unfinished_ == 0; })) std::this_thread::yield();
    if (out_of_memory_ && out_of_memory_.exchange(false)) throw std::bad_alloc();
  }

 private:
  // Ranges start long, so that each thread streams through memory, and shrink to end together.
  void work() {
    int64_t left = unclaimed_;
    while (left > 0) {
      const int64_t share = std::clamp<int64_t>(left / threads_, 1, longest_);
      if (!unclaimed_.compare_exchange_weak(left, left - share)) continue;
      // The job cannot end while this claim is open, so its fields are safe to read.
      try {
        task_(closure_, count_ - left, count_ - left + share);
      } catch (const std::bad_alloc&) {
        out_of_memory_ = true;
      }
      unfinished_ -= share;
      left = unclaimed_;
    }
  }

  void serve() {
    FlushSubnormals mode;
    const auto wanted = [&] { return unclaimed_ > 0 || stopping_; };
    while (!stopping_) {
      if (!spin_until(wanted)) {
        std::unique_lock lock(sleep_);
        ++sleepers_;
        if (!wanted()) alarm_.wait(lock);
        --sleepers_;
      }
      work();
    }
  }

  void wake() {
    std::lock_guard lock(sleep_);
    alarm_.notify_all();
  }

  std::mutex turn_, sleep_;
  std::condition_variable alarm_;
  std::vector<std::thread> workers_;
  std::atomic<int> threads_{1};
  std::atomic<bool> stopping_{false}, out_of_memory_{false};
  std::atomic<int> sleepers_{0};
  alignas(64) std::atomic<int64_t> unclaimed_{0};
  std::atomic<int64_t> longest_{1};
  Task task_ = nullptr;
  const void* closure_ = nullptr;
  int64_t count_ = 0;
  alignas(64) std::atomic<int64_t> unfinished_{0};
};

// Never destroyed: the process may exit while a kernel runs.
Pool& pool() {
  static Pool* instance = new Pool;
  return *instance;
}

}  // namespace

void set_threads(int count) { pool().resize(count); }
int thread_count() { return pool().size(); }

void run_tasks(int64_t count, int64_t longest, Task task, const void* closure) {
  if (count == 1) task(closure, 0, 1);
  if (count > 1) pool().run(count, longest, task, closure);
}

void* scratch(Purpose purpose, size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> buffers[3];
  auto& buffer = buffers[static_cast<int>(purpose)];
  if (buffer.size() * sizeof(Line) < bytes) buffer.resize(bytes / sizeof(Line) + 1);
  return buffer.data();
}

FlushSubnormals::FlushSubnormals() : saved_(float_mode()) { set_float_mode(saved_ | kFlushBits); }
FlushSubnormals::~FlushSubnormals() { set_float_mode(saved_); }

}  // namespace jaxllm
