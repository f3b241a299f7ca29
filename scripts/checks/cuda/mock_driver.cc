// A CUDA driver for a card that is not there. Its "cubins" are libraries built with shim.h.
//
// Each thread of a block is a fiber, and ready fibers run in a seeded random order. Shared memory
// starts as NaN, and an asynchronous copy or product happens only when it is waited for. So a
// missing barrier or wait changes the result. XLA's threads flush subnormals, as --ftz does.
#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cstring>
#include <deque>
#include <functional>
#include <random>
#include <utility>

#include "launcher.cc"

struct Index {
  unsigned x, y, z;
};
using Offer = unsigned[8];

extern "C" {
Index threadIdx, blockIdx, gridDim;
alignas(1024) char shared_memory[256 << 10];
}

namespace {

enum Status { kSuccess = 0, kInvalidValue = 1, kInvalidImage = 200, kLaunchFailed = 719 };
using Later = std::vector<std::function<void()>>;

struct Fiber {
  jmp_buf place;
  Later copies, products;
  std::deque<Later> batches;
  int exchanges;
};
struct Meeting {
  int missing = 0, arrivals = 0, phase = 0;
  std::vector<int> waiting;
  Later started, landing[2];
};
struct Kernel {
  void (*run)(void*);
  int threads, shared_limit;
};

Fiber fibers[1024];
Offer offers[32][2][32];
std::vector<int> ready, warps[32], barriers[2];
std::unordered_map<void*, Meeting> meetings;
jmp_buf scheduler;
std::function<void()> body;
int threads, finished, status;
std::vector<std::unordered_map<int, int>> cards;  // their attributes

Fiber& self() { return fibers[threadIdx.x]; }
void give_way() {
  if (!_setjmp(self().place)) _longjmp(scheduler, 1);
}
void wake(std::vector<int>& waiting) {
  ready.insert(ready.end(), waiting.begin(), waiting.end()), waiting.clear();
}
void catch_up(Later& later) {
  for (auto& act : std::exchange(later, {})) act();
}

void meet(std::vector<int>& waiting, int count) {
  waiting.push_back(threadIdx.x);
  if (int(waiting.size()) == count) wake(waiting);
  give_way();
}

// A context switch would make a system call, so contexts only give each fiber its stack.
void start_fibers() {
  for (threadIdx.x = 0; threadIdx.x < 1024; ++threadIdx.x) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {new char[64 << 10], 0, 64 << 10};
    makecontext(
        &context,
        [] {
          for (;;) give_way(), body(), ++finished;
        },
        0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
}

void run_block(std::mt19937& random, int bytes) {
  std::memset(shared_memory, 0xff, bytes + 4096);
  meetings.clear(), finished = 0;
  for (int t = 0; t < threads; ++t) ready.push_back(t), fibers[t].exchanges = 0;
  while (!ready.empty()) {
    std::swap(ready[random() % ready.size()], ready.back());
    threadIdx.x = ready.back(), ready.pop_back();
    if (!_setjmp(scheduler)) _longjmp(self().place, 1);
  }
  for (int i = 0; i < 4096; ++i)
    if (shared_memory[bytes + i] != char(0xff)) status = kLaunchFailed;
  if (finished == threads) return;
  status = kLaunchFailed;  // a deadlock
  for (auto& waiting : warps) waiting.clear();
  for (auto& waiting : barriers) waiting.clear();
  start_fibers();
}

}  // namespace

extern "C" {

void sync_threads(int barrier, int count) { meet(barriers[barrier], count ? count : threads); }

// Offers alternate between two tables, so that a lane may go on while others still read.
const Offer* exchange(const void* words, int bytes) {
  Offer* table = offers[threadIdx.x / 32][self().exchanges++ % 2];
  std::memcpy(table[threadIdx.x % 32], words, bytes);
  meet(warps[threadIdx.x / 32], 32);
  return table;
}

void init_barrier(void* barrier, int arrivals) { meetings[barrier] = {arrivals, arrivals}; }

void arrive_at(void* barrier) {
  Meeting& meeting = meetings[barrier];
  if (--meeting.missing) return;
  meeting.landing[meeting.phase++ % 2] = std::exchange(meeting.started, {});
  meeting.missing = meeting.arrivals, wake(meeting.waiting);
}

void wait_at(void* barrier, int parity) {
  Meeting& meeting = meetings[barrier];
  while (meeting.phase % 2 == parity) meeting.waiting.push_back(threadIdx.x), give_way();
  catch_up(meeting.landing[parity]);
}

void copy_later(void* barrier, void* to, const void* from, int bytes) {
  if ((uintptr_t(to) | uintptr_t(from) | bytes) % 16) status = kLaunchFailed;
  std::memset(to, 0xff, bytes);
  (barrier ? meetings[barrier].started : self().copies).push_back([=] {
    std::memcpy(to, from, bytes);
  });
}
void await_copies() { catch_up(self().copies); }

void multiply_later(void (*multiply)(float*, const void*, const void*), float* c, const void* a,
                    const void* b) {
  self().products.push_back([=] { multiply(c, a, b); });
}
void close_group_products() { self().batches.push_back(std::exchange(self().products, {})); }
void await_products(int running) {
  for (auto& batches = self().batches; int(batches.size()) > running; batches.pop_front())
    catch_up(batches.front());
}

// The driver's own functions.

int add_card(int cores, int architecture, int shared_bytes) {
  cards.push_back(
      {{16, cores}, {75, architecture / 10}, {76, architecture % 10}, {81, shared_bytes}});
  return cards.size() - 1;
}

int cuInit(unsigned) { return kSuccess; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, kSuccess; }
int cuGetErrorName(int, const char** name) { return *name = "CUDA_ERROR_OF_THE_MOCK", kSuccess; }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  const auto& known = cards.at(device);
  return known.count(attribute) ? *value = known.at(attribute), kSuccess : kInvalidValue;
}

// The image is the library's length in 8 bytes, then the library. An empty one never runs.
int cuLibraryLoadData(void** library, const int64_t* image, void*, void*, unsigned, void*, void*,
                      unsigned) {
  if (*image == 0) return *library = nullptr, kSuccess;
  FILE* file =
      std::tmpfile();  // left open, as the loader would take its reused name for a known one
  std::fwrite(image + 1, 1, *image, file), std::fflush(file);
  *library = dlopen(("/proc/self/fd/" + std::to_string(fileno(file))).c_str(), RTLD_NOW);
  return *library ? kSuccess : kInvalidImage;
}

int cuLibraryGetKernel(Kernel** kernel, void* library, const char* name) {
  *kernel = new Kernel{nullptr, 0, 48 << 10};
  if (!library) return kSuccess;
  (*kernel)->run = reinterpret_cast<void (*)(void*)>(dlsym(library, name));
  (*kernel)->threads = *static_cast<const int*>(dlsym(library, "max_threads"));
  return (*kernel)->run ? kSuccess : kInvalidImage;
}

int cuKernelSetAttribute(int attribute, int value, Kernel* kernel, int device) {
  if (attribute != 8 || value > cards.at(device).at(81) - 1024) return kInvalidValue;
  return kernel->shared_limit = value, kSuccess;
}

int cuLaunchKernelEx(const jaxllm::Config* config, Kernel* kernel, void** parameters, void**) {
  static std::mutex one_at_a_time;
  const std::lock_guard<std::mutex> lock(one_at_a_time);
  static const bool started = (start_fibers(), true);
  gridDim = {config->grid[0], config->grid[1], config->grid[2]}, threads = config->block[0];
  const bool fits = gridDim.x * gridDim.y * gridDim.z > 0 && gridDim.y < 65536 && gridDim.z < 65536;
  if (!started || !fits || threads > kernel->threads ||
      int(config->shared_bytes) > kernel->shared_limit)
    return kInvalidValue;
  std::mt19937 random(1);
  body = [&] { kernel->run(parameters[0]); }, status = kSuccess;
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x && !status; ++blockIdx.x)
        run_block(random, config->shared_bytes);
  return status;
}

// The real launcher, for XLA's CPU, which has no streams. Results start as NaN.
XLA_FFI_Error* jaxllm_launch_on_host(XLA_FFI_CallFrame* frame) {
  namespace ffi = xla::ffi;
  static const auto* handler =
      ffi::Ffi::Bind()
          .Attr<ffi::Span<const int64_t>>("plan")
          .RemainingArgs()
          .RemainingRets()
          .To([](ffi::Span<const int64_t> plan, ffi::RemainingArgs operands,
                 ffi::RemainingRets results) {
            for (size_t r = 0; r < results.size(); ++r) {
              const ffi::AnyBuffer result = **results.get<ffi::AnyBuffer>(r);
              bool aliased = false;
              for (size_t i = 0; i < operands.size(); ++i)
                aliased |= operands.get<ffi::AnyBuffer>(i)->untyped_data() == result.untyped_data();
              if (!aliased) std::memset(result.untyped_data(), 0xff, result.size_bytes());
            }
            return jaxllm::launch(nullptr, plan, operands, results);
          })
          .release();
  return handler->Call(frame);
}

}  // extern "C"
