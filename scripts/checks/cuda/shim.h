// Stands in for CUDA's built-ins and for device.cuh, so that a host compiler takes the kernels.
// Each matrix instruction is written from the fragment layouts in the PTX manual.
#pragma once

#define DEVICE inline
#define UNROLL
#define ENTRY(name)                                                        \
  extern "C" const int max_threads = Kernel::kThreads;                     \
  static void body(Words words);                                           \
  extern "C" void name(void* words) { body(*static_cast<Words*>(words)); } \
  static void body(Words words)

struct Index {
  unsigned x, y, z;
};
using Offer = unsigned[8];

// In mock_driver.cc.
extern "C" {
extern Index threadIdx, blockIdx, gridDim;
extern char shared_memory[];
void sync_threads(int barrier, int threads);          // 0 threads are all
const Offer* exchange(const void* words, int bytes);  // what each lane of the warp offered
void init_barrier(void* barrier, int arrivals);
void arrive_at(void* barrier);
void wait_at(void* barrier, int parity);
void copy_later(void* barrier, void* to, const void* from, int bytes);  // or for this thread
void await_copies();
void multiply_later(void (*multiply)(float*, const void*, const void*), float*, const void*,
                    const void*);
void close_group_products();
void await_products(int running);
}

template <class To, class From>
To cast_bits(From from) {
  return __builtin_bit_cast(To, from);
}
inline float __uint_as_float(unsigned x) { return cast_bits<float>(x); }
inline unsigned __float_as_uint(float x) { return cast_bits<unsigned>(x); }
#define fmaf __builtin_fmaf
#define sqrtf __builtin_sqrtf
inline float fmaxf(float a, float b) noexcept { return a > b || b != b ? a : b; }
inline float fminf(float a, float b) noexcept { return a < b || b != b ? a : b; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned nibbles) {
  const unsigned long long both = (unsigned long long)high << 32 | low;
  unsigned picked = 0;
  for (int i = 0; i < 4; ++i) picked |= (both >> 8 * (nibbles >> 4 * i & 7) & 255) << 8 * i;
  return picked;
}
inline void atomicAdd(int* to, int x) { *to += x; }

inline void __syncthreads() { sync_threads(0, 0); }
inline void sync_first(int threads) { sync_threads(1, threads); }
inline void __syncwarp() { exchange("", 0); }
template <class T>
T __shfl_sync(unsigned, T x, int from) {
  return cast_bits<T>(exchange(&x, 4)[from][0]);
}
template <class T>
T __shfl_xor_sync(unsigned all, T x, int mask) {
  return __shfl_sync(all, x, threadIdx.x % 32 ^ mask);
}

inline float widen_f16(unsigned short bits) { return cast_bits<_Float16>(bits); }
inline unsigned round_to_f16(float low, float high) {
  const auto round = [](float x) -> unsigned { return cast_bits<unsigned short>(_Float16(x)); };
  return round(low) | round(high) << 16;
}
inline unsigned round_to_bf16(float low, float high) {
  const auto round = [](float x) {
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}
inline float approximate_exp2(float x) { return __builtin_exp2f(x); }
inline int dot_bytes(unsigned a, unsigned b, int sum) {
  for (int shift = 0; shift < 32; shift += 8)
    sum += (signed char)(a >> shift) * (signed char)(b >> shift);
  return sum;
}

// Kernels run one after another here.
inline void let_next_kernel_start() {}
inline void await_previous_kernel() {}

inline void fence_copies() {}
inline void start_copy(void* to, const void* from) { copy_later(nullptr, to, from, 16); }

struct alignas(8) Barrier {
  unsigned long long state;
  void init(int arrivals) { init_barrier(this, arrivals); }
  void arrive() { arrive_at(this); }
  void wait(int parity) { wait_at(this, parity); }
  void copy(void* to, const void* from, int bytes) {
    if (threadIdx.x % 32 == 0) copy_later(this, to, from, bytes);
  }
};

template <bool Transposed = false>
void load_matrices(unsigned (&x)[4], const void* row) {
  const Offer* rows = exchange(row, 16);
  const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  for (int m = 0; m < 4; ++m) {
    const auto at = [&](int r, int c) { return rows[8 * m + r][c / 2] >> c % 2 * 16 & 0xffff; };
    x[m] = Transposed ? at(2 * q, g) | at(2 * q + 1, g) << 16 : rows[8 * m + g][q];
  }
}

// Calls add(i, word of a, word of b) for each word of the depth, for the lane's four results.
template <class Add>
void multiply_words(const unsigned (&a)[4], unsigned b0, unsigned b1, const Add& add) {
  const unsigned own[] = {a[0], a[1], a[2], a[3], b0, b1};
  const Offer* lanes = exchange(own, sizeof own);
  const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 8; ++k)
      add(i, lanes[4 * g + k % 4][i / 2 + k / 4 * 2],
          lanes[4 * (2 * q + i % 2) + k % 4][4 + k / 4]);
}
inline void multiply_bytes(int* c, const unsigned (&a)[4], unsigned b0, unsigned b1) {
  multiply_words(a, b0, b1, [&](int i, unsigned x, unsigned y) { c[i] = dot_bytes(x, y, c[i]); });
}

// How a real tensor core rounds is not published. This one rounds once for each instruction.
template <bool Bf16>
double dot_halves(unsigned a, unsigned b) {
  const auto widen = [](unsigned x) -> double {
    return Bf16 ? __uint_as_float(x << 16) : widen_f16(x);
  };
  return widen(a & 0xffff) * widen(b & 0xffff) + widen(a >> 16) * widen(b >> 16);
}
template <bool Bf16>
void multiply_halves(float* c, const unsigned (&a)[4], unsigned b0, unsigned b1) {
  double sums[] = {c[0], c[1], c[2], c[3]};
  multiply_words(a, b0, b1,
                 [&](int i, unsigned x, unsigned y) { sums[i] += dot_halves<Bf16>(x, y); });
  for (int i = 0; i < 4; ++i) c[i] = sums[i];
}

template <bool Bf16, int N>
void start_group_product(float (&c)[N / 2], const void* a, const void* b) {
  const auto multiply = [](float* c, const void* a, const void* b) {
    // The swizzle is of the address: its bits 7 to 9 flip its bits 4 to 6.
    const auto word = [](const void* corner, int row, int k) {
      const unsigned long address = (unsigned long)corner + 128 * row + 4 * k;
      return *(const unsigned*)(address ^ (address >> 3 & 0x70));
    };
    const int t = threadIdx.x % 128;
    for (int i = 0; i < N / 2; ++i) {
      const int row = t / 32 * 16 + i / 2 % 2 * 8 + t % 32 / 4,
                column = i / 4 * 8 + t % 4 * 2 + i % 2;
      double sum = c[i];
      for (int k = 0; k < 8; ++k) sum += dot_halves<Bf16>(word(a, row, k), word(b, column, k));
      c[i] = sum;
    }
  };
  multiply_later(multiply, c, a, b);
}
inline void open_group_products() {}
template <int Running, int Size>
void await_group_products(float (&)[Size]) {
  await_products(Running);
}
