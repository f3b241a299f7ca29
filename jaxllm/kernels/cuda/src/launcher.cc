// The one XLA handler of the CUDA back end: it puts a list of kernels on XLA's stream.
// Python compiles and loads the kernels, and plans each launch. See launch.py.
#include <cstdint>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "xla/ffi/api/ffi.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace jaxllm {
namespace {

namespace ffi = xla::ffi;

// CUlaunchAttribute and CUlaunchConfig, so that building needs no CUDA headers.
struct Attribute {
  int32_t id;
  alignas(8) int32_t value[16];
};
struct Config {
  uint32_t grid[3], block[3], shared_bytes;
  void* stream;
  const Attribute* attributes;
  uint32_t attribute_count;
};
using LaunchKernel = int (*)(const Config*, void* kernel, void** parameters, void** extra);

// PROGRAMMATIC_STREAM_SERIALIZATION: the kernel may start before the one ahead of it has ended.
constexpr Attribute kStartEarly{6, {1}};

// A plan is a run of launches, each followed by its arguments.
struct Launch {
  int64_t key, grid[3], threads, shared_bytes, early, arguments;
};
struct Argument {
  int64_t buffer;  // among the operands and then the results, or -1 for a plain value
  int64_t value;
};

struct Loaded {
  LaunchKernel launch;
  void* kernel;
};
std::mutex mutex;
std::unordered_map<int64_t, Loaded> kernels;

Loaded find(int64_t key) {
  const std::lock_guard<std::mutex> lock(mutex);
  const auto found = kernels.find(key);
  return found == kernels.end() ? Loaded{} : found->second;
}

ffi::Error launch(void* stream, ffi::Span<const int64_t> plan, ffi::RemainingArgs operands,
                  ffi::RemainingRets results) {
  std::vector<void*> buffers;
  for (size_t i = 0; i < operands.size(); ++i)
    buffers.push_back(operands.get<ffi::AnyBuffer>(i)->untyped_data());
  for (size_t i = 0; i < results.size(); ++i)
    buffers.push_back((*results.get<ffi::AnyBuffer>(i))->untyped_data());

  for (const int64_t* next = plan.begin(); next < plan.end();) {
    const Launch& step = *reinterpret_cast<const Launch*>(next);
    const auto* argument = reinterpret_cast<const Argument*>(&step + 1);
    std::vector<int64_t> words(step.arguments);
    for (int64_t& word : words) {
      word = argument->buffer < 0 ? argument->value : intptr_t(buffers[argument->buffer]);
      ++argument;
    }
    next = reinterpret_cast<const int64_t*>(argument);

    const Loaded loaded = find(step.key);
    if (!loaded.kernel) return ffi::Error::Internal("this process has not loaded a CUDA kernel");
    const Config config{{uint32_t(step.grid[0]), uint32_t(step.grid[1]), uint32_t(step.grid[2])},
                        {uint32_t(step.threads), 1, 1},
                        uint32_t(step.shared_bytes),
                        stream,
                        &kStartEarly,
                        step.early ? 1u : 0u};
    void* parameters[] = {words.data()};  // every kernel takes one struct of words
    if (const int status = loaded.launch(&config, loaded.kernel, parameters, nullptr))
      return ffi::Error::Internal("cuLaunchKernelEx gave CUDA error " + std::to_string(status));
  }
  return ffi::Error::Success();
}

}  // namespace

// The handler only launches, so XLA may record it into a CUDA graph.
EXPORT XLA_FFI_Error* jaxllm_launch(XLA_FFI_CallFrame* frame) {
  static const auto* handler = ffi::Ffi::Bind()
                                   .Ctx<ffi::PlatformStream<void*>>()
                                   .Attr<ffi::Span<const int64_t>>("plan")
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .To(launch, {ffi::Traits::kCmdBufferCompatible})
                                   .release();
  return handler->Call(frame);
}

EXPORT void jaxllm_add_kernel(int64_t key, LaunchKernel launch_kernel, void* kernel) {
  const std::lock_guard<std::mutex> lock(mutex);
  kernels[key] = {launch_kernel, kernel};
}

}  // namespace jaxllm
