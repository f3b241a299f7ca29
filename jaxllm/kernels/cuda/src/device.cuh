// All the PTX that the kernels use. To run them on a host, a shim stands in for this one file.
#pragma once
#ifdef __CUDACC__

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ENTRY(name) \
  extern "C" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kResident) \
      name(Words words)

extern __shared__ __align__(1024) char shared_memory[];

DEVICE unsigned shared_address(const void* p) { return __cvta_generic_to_shared(p); }

DEVICE float widen_f16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
// Two floats rounded to nearest, the first in the low half.
DEVICE unsigned round_to_f16(float low, float high) {
  unsigned both;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}
DEVICE unsigned round_to_bf16(float low, float high) {
  unsigned both;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}
DEVICE float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
// Adds the four products of signed bytes.
DEVICE int dot_bytes(unsigned a, unsigned b, int sum) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

// From Hopper on, a kernel may start while the one before it in the same plan still runs.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Like __syncthreads, for the block's first threads only.
DEVICE void sync_first(int threads) { asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory"); }

// One thread's own copies of 16 bytes, from global to shared memory.
DEVICE void start_copy(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from));
}
DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Puts this thread's accesses to shared memory before those of later bulk copies.
DEVICE void fence_copies() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// A barrier in shared memory. A phase ends when enough threads have arrived and copies have landed.
struct alignas(8) Barrier {
  unsigned long long state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
    fence_copies();
  }
  DEVICE void arrive() {
    asm volatile("{.reg .b64 t; mbarrier.arrive.shared.b64 t, [%0];}" ::"r"(address()) : "memory");
  }
  // Waits for the end of the latest phase of this parity.
  DEVICE void wait(int parity) {
#if __CUDA_ARCH__ >= 900
#define WAIT "mbarrier.try_wait.parity.shared.b64"
#else
#define WAIT "mbarrier.test_wait.parity.shared.b64"
#endif
    asm volatile("{.reg .pred done; again: " WAIT " done, [%0], %1; @!done bra again;}" ::"r"(
                     address()), "r"(parity) : "memory");
  }
  // A whole warp starts a copy from global to shared memory, in multiples of 16 bytes.
  DEVICE void copy(void* to, const void* from, int bytes) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x % 32) return;
    asm volatile(
        "mbarrier.expect_tx.relaxed.cta.shared.b64 [%3], %2;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(address()) : "memory");
#else
    for (int i = threadIdx.x % 32 * 16; i < bytes; i += 512)
      start_copy((char*)to + i, (const char*)from + i);
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(address()) : "memory");
#endif
  }
  DEVICE unsigned address() const { return shared_address(this); }
};

// Four 8x8 matrices of 16-bit numbers. Lane 8m + r names row r of matrix m.
template <bool Transposed = false>
DEVICE void load_matrices(unsigned (&x)[4], const void* row) {
#define LOAD(how)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                        \
               : "r"(shared_address(row)) : "memory")
  if constexpr (Transposed) LOAD(".trans"); else LOAD("");
}

#define MMA(shape, kind)                                                                  \
  asm volatile("mma.sync.aligned." shape " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"  \
      : kind(c[0]), kind(c[1]), kind(c[2]), kind(c[3])                                    \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// A warp's c += a * b, 16 by 8. Lane 4g + q holds rows g and g + 8, columns 2q and 2q + 1.
template <bool Bf16>
DEVICE void multiply_halves(float* c, const unsigned (&a)[4], unsigned b0, unsigned b1) {
  if constexpr (Bf16) MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  else MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
}
DEVICE void multiply_bytes(int* c, const unsigned (&a)[4], unsigned b0, unsigned b1) {
  MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}

#if __CUDA_ARCH__ == 900
// Hopper's four warps multiply straight from shared memory: c += a * b, 64 by N by 16 deep.
// Both sides are swizzled rows of 128 bytes, and each warp holds 16 rows as `multiply_halves` does.
#define N32 "%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17"
#define N64 N32 ",%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33"
#define N128                                                              \
  N64 ",%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49"  \
      ",%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65"
#define N256                                                                             \
  N128 ",%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81"                \
       ",%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97"                \
       ",%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113"  \
       ",%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129"
#define C8(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define C32(i) C8(i), C8(i + 4), C8(i + 8), C8(i + 12)
#define C64(i) C32(i), C32(i + 16)
#define C128(i) C64(i), C64(i + 32)
#define C256(i) C128(i), C128(i + 64)
#define WGMMA(n, type)                                                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" N##n  \
               "}, %0, %1, 1, 1, 1, 0, 0;" : "+l"(first), "+l"(second), C##n(0) :: "memory")
#define WGMMA_IF(n)                                \
  if constexpr (N == n && Bf16) WGMMA(n, "bf16"); \
  if constexpr (N == n && !Bf16) WGMMA(n, "f16")

template <bool Bf16, int N>
DEVICE void start_group_product(float (&c)[N / 2], const void* a, const void* b) {
  constexpr unsigned long long kSwizzled = 1ull << 62 | (1024ull / 16) << 32 | 1 << 16;
  unsigned long long first = kSwizzled | shared_address(a) % (1 << 18) / 16;
  unsigned long long second = kSwizzled | shared_address(b) % (1 << 18) / 16;
  WGMMA_IF(32); WGMMA_IF(64); WGMMA_IF(128); WGMMA_IF(256);
}
DEVICE void open_group_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void close_group_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
// Waits for all but the latest `Running` closed batches.
template <int Running, int Size>
DEVICE void await_group_products(float (&c)[Size]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Running) : "memory");
  if constexpr (Running == 0) {  // keeps the compiler from reading the sums any sooner
    UNROLL for (int i = 0; i < Size; ++i) asm volatile("" : "+f"(c[i])::"memory");
  }
}
#endif

#endif
