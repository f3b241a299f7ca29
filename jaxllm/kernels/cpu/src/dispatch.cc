// Which instruction sets this CPU runs.
#include "kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace jaxllm {

const Kernels* find_kernels(int32_t instruction_set) {
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
  const bool has_avx2 = HAS("avx2") && HAS("fma");
  const bool has_avx512 = HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
  if (instruction_set == 1 && has_avx2) return &avx2;
  if (instruction_set == 2 && has_avx512) return &avx512;
  if (instruction_set == 3 && has_avx512 && HAS("avx512vnni")) return &avx512vnni;
#elif defined(__linux__)
  if (instruction_set == 4 && getauxval(AT_HWCAP) & HWCAP_ASIMDDP) return &neon;
  if (instruction_set == 5 && getauxval(AT_HWCAP2) & HWCAP2_I8MM) return &i8mm;
#elif defined(__APPLE__)
  if (instruction_set == 4) return &neon;
#endif
  return instruction_set == 0 ? &portable : nullptr;
}

}  // namespace jaxllm
