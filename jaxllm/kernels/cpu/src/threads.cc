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

#include "read_ahead.h"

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
bool spin_until(const Condition& condition, ReadAhead& ahead) {
  do {
    if (condition()) return true;
  } while (ahead.advance());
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
    shares_ = std::vector<Share>(std::max(threads, 1));
    try {
      for (int i = 1; i < threads; ++i) workers_.emplace_back([this, i] { serve(i); });
    } catch (const std::system_error&) {  // the system allows no more, so these will do
    }
    threads_ = static_cast<int>(workers_.size()) + 1;
  }

  int size() const { return threads_; }

  void run(int64_t count, Task task, const void* closure, const Reads* next) {
    std::lock_guard turn(turn_);
    task_ = task, closure_ = closure, next_ = next;
    unfinished_.store(count, std::memory_order_relaxed);
    for (int64_t threads = threads_, i = threads - 1; i >= 0; --i) {
      shares_[i].end = count * (i + 1) / threads;
      shares_[i].left.store(shares_[i].end - count * i / threads, std::memory_order_release);
    }
    // An addition, since a mere load could overtake the stores above and miss a new sleeper.
    if (sleepers_.fetch_add(0) > 0) wake();
    work(0, ahead_);
    while (!spin_until([&] { return unfinished_ == 0; }, ahead_)) std::this_thread::yield();
    if (out_of_memory_ && out_of_memory_.exchange(false)) throw std::bad_alloc();
  }

 private:
  // Neighbouring tasks read neighbouring memory, so each thread has a run of them to itself.
  struct alignas(64) Share {
    std::atomic<int64_t> left{0};
    int64_t end = 0;
  };

  void work(int thread, ReadAhead& ahead) {
    int64_t done = 0;
    for (size_t i = 0; i < shares_.size(); ++i) {
      Share& share = shares_[(thread + i) % shares_.size()];
      // The job cannot end before this thread has counted its claims, so its fields stay valid.
      for (int64_t left; share.left > 0 && (left = share.left--) > 0; ++done) {
        try {
          task_(closure_, share.end - left);
        } catch (const std::bad_alloc&) {
          out_of_memory_ = true;
        }
      }
    }
    if (!done) return;
    if (next_) ahead.start(*next_, thread, threads_);
    unfinished_ -= done;
  }

  void serve(int thread) {
    FlushSubnormals mode;
    ReadAhead ahead;
    const auto wanted = [&] { return shares_[thread].left > 0 || stopping_; };
    while (!stopping_) {
      if (!spin_until(wanted, ahead)) {
        std::unique_lock lock(sleep_);
        ++sleepers_;
        if (!wanted()) alarm_.wait(lock);
        --sleepers_;
      }
      work(thread, ahead);
    }
  }

  void wake() {
    std::lock_guard lock(sleep_);
    alarm_.notify_all();
  }

  // Fields that different threads write lie on different cache lines.
  std::vector<std::thread> workers_;
  std::vector<Share> shares_ = std::vector<Share>(1);
  std::atomic<int> threads_{1};
  std::atomic<bool> stopping_{false}, out_of_memory_{false};
  alignas(64) std::mutex turn_, sleep_;
  std::condition_variable alarm_;
  std::atomic<int> sleepers_{0};
  ReadAhead ahead_;  // the calling thread's
  alignas(64) Task task_ = nullptr;
  const void* closure_ = nullptr;
  const Reads* next_ = nullptr;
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

void run_tasks(int64_t count, Task task, const void* closure, const Reads* next) {
  if (count == 1) task(closure, 0);
  if (count > 1) pool().run(count, task, closure, next);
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
