// Reads memory and does nothing else, to measure the bandwidth that decode is set against.
#include <cstdint>

namespace {

// One byte of each cache line brings all of it in. A `Hint` of 0 means no prefetch.
template <int Hint>
int64_t read_lines(const char* memory, int64_t bytes, int streams, int ahead) {
  const int64_t length = bytes / streams / 64 * 64;
  int64_t total = 0;
  for (int64_t i = 0; i < length; i += 64)
    for (int64_t at = i; at < streams * length; at += length) {
      if (Hint) __builtin_prefetch((const void*)((uintptr_t)memory + at + ahead), 0, Hint);
      total += memory[at];
    }
  return total;
}

}  // namespace

// Reads several streams at once, and fetches `ahead` bytes further on: into the first cache if that
// is less than a page, and else into the second.
extern "C" __attribute__((visibility("default"))) int64_t jaxllm_read(const char* memory,
                                                                      int64_t bytes, int streams,
                                                                      int ahead) {
  const auto read = ahead == 0 ? read_lines<0> : ahead < 4096 ? read_lines<3> : read_lines<2>;
  return read(memory, bytes, streams, ahead);
}
