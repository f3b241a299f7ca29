// Vectors, and the few operations that each instruction set spells differently.
// Every one is exact or correctly rounded, so the width of a vector never shows in a result.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#define NEON
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace jaxllm {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(NEON)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

constexpr bool kPortable = kLanes == 4 && kRegisters == 16;  // whose code is kept small

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

struct F16 {
  uint16_t bits;
};
struct BF16 {
  uint16_t bits;
};

template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(numbers);
}

#if defined(__AVX512F__)

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats load(const F16* p) { return _mm512_cvtph_ps(read<__m256i>(p)); }
INLINE Floats load(const BF16* p) {
  return (Floats)((Words)_mm512_cvtepu16_epi32(read<__m256i>(p)) << 16);
}
INLINE Floats load(const int8_t* p) {
  return to_floats((Ints)_mm512_cvtepi8_epi32(read<__m128i>(p)));
}
INLINE bool any(Ints mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }

#elif defined(__AVX2__)

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats load(const F16* p) { return _mm256_cvtph_ps(read<__m128i>(p)); }
INLINE Floats load(const BF16* p) {
  return (Floats)((Words)_mm256_cvtepu16_epi32(read<__m128i>(p)) << 16);
}
INLINE Floats load(const int8_t* p) {
  return to_floats((Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(p))));
}
INLINE bool any(Ints mask) { return _mm256_movemask_ps((Floats)mask); }

#elif defined(NEON)

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats load(const F16* p) { return vcvt_f32_f16(read<float16x4_t>(p)); }
INLINE Floats load(const BF16* p) { return (Floats)vshll_n_u16(read<uint16x4_t>(p), 16); }
INLINE Floats load(const int8_t* p) {
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(p))))));
}
INLINE bool any(Ints mask) { return vmaxvq_u32((uint32x4_t)mask); }

#else

INLINE Floats fma(Floats a, Floats b, Floats c) {
  UNROLL for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}
INLINE Floats load(const F16* p) {
  const Words half = __builtin_convertvector(read<Halves>(p), Words), rest = half & 0x7fff;
  const Words subnormal = (Words)(to_floats((Ints)rest) * 0x1p-24f);
  const Words normal = (rest << 13) + (112u << 23), special = (rest << 13) | 0x7f800000;
  return (Floats)((rest < 0x400 ? subnormal : rest < 0x7c00 ? normal : special) | half >> 15 << 31);
}
INLINE Floats load(const BF16* p) {
  return (Floats)(__builtin_convertvector(read<Halves>(p), Words) << 16);
}
INLINE Floats load(const int8_t* p) { return to_floats(Ints{p[0], p[1], p[2], p[3]}); }
INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

#endif

INLINE Floats load(const float* p) { return read<Floats>(p); }

INLINE Floats splat(F16 x) {
  const Halves copies = Halves{} + x.bits;
  return load(reinterpret_cast<const F16*>(&copies));
}

// Stores round to nearest, ties to even.
INLINE void store(float* p, Floats x) { std::memcpy(p, &x, sizeof x); }

INLINE void store(BF16* p, Floats x) {
  const Words bits = (Words)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const Halves halves = __builtin_convertvector(x == x ? rounded : Words{} + 0x7fc0, Halves);
  std::memcpy(p, &halves, sizeof halves);
}

INLINE void store(F16* p, Floats x) {
  const Words bits = (Words)x & 0x7fffffff;
  // Adding one half leaves the value in the low bits, in units of the smallest subnormal.
  const Words subnormal = (Words)((Floats)bits + 0.5f) - (126u << 23);
  const Words normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words special = x == x ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words rest = bits < (113u << 23) ? subnormal : bits < (143u << 23) ? normal : special;
  const Halves halves = __builtin_convertvector(rest | (Words)x >> 31 << 15, Halves);
  std::memcpy(p, &halves, sizeof halves);
}

// The first `count` lanes only; the others load as zero.
template <class T>
INLINE Floats load(const T* p, int count) {
  if (count == kLanes) return load(p);
  T padded[kLanes] = {};
  std::memcpy(padded, p, count * sizeof(T));
  return load(padded);
}

template <class T>
INLINE void store(T* p, Floats x, int count) {
  if (count == kLanes) return store(p, x);
  T padded[kLanes];
  store(padded, x);
  std::memcpy(p, padded, count * sizeof(T));
}

// Calls body(offset, lanes in use) across n values.
template <class Body>
INLINE void for_vectors(int64_t n, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, kLanes);
  if (i < n) body(i, static_cast<int>(n - i));
}

// Calls body with `n`, which lies between 1 and Most, as a compile-time constant.
template <int Most, class Body>
INLINE void with_constant(int n, const Body& body) {
  if (n == Most) {
    body(std::integral_constant<int, Most>{});
  } else if constexpr (Most > 1) {
    with_constant<Most - 1>(n, body);
  }
}

INLINE void transpose_8x8(const float* in, int64_t in_stride, float* out, int64_t out_stride) {
#if defined(__AVX2__)
  for (int column = 0; column < 8; column += 4) {
    __m256 rows[4];  // row r beside row r + 4
    UNROLL for (int r = 0; r < 4; ++r) {
      const float* from = in + r * in_stride + column;
      rows[r] = _mm256_loadu2_m128(from + 4 * in_stride, from);
    }
    const __m256 a = _mm256_unpacklo_ps(rows[0], rows[1]), b = _mm256_unpacklo_ps(rows[2], rows[3]);
    const __m256 c = _mm256_unpackhi_ps(rows[0], rows[1]), d = _mm256_unpackhi_ps(rows[2], rows[3]);
    float* to = out + column * out_stride;
    _mm256_storeu_ps(to, _mm256_shuffle_ps(a, b, 0x44));
    _mm256_storeu_ps(to + out_stride, _mm256_shuffle_ps(a, b, 0xee));
    _mm256_storeu_ps(to + 2 * out_stride, _mm256_shuffle_ps(c, d, 0x44));
    _mm256_storeu_ps(to + 3 * out_stride, _mm256_shuffle_ps(c, d, 0xee));
  }
#elif defined(NEON)
  for (int row = 0; row < 8; row += 4)
    for (int column = 0; column < 8; column += 4) {
      const float* from = in + row * in_stride + column;
      const float32x4x2_t even = vzipq_f32(load(from), load(from + 2 * in_stride));
      const float32x4x2_t odd = vzipq_f32(load(from + in_stride), load(from + 3 * in_stride));
      UNROLL for (int half = 0; half < 2; ++half) {
        float* to = out + (column + 2 * half) * out_stride + row;
        store(to, vzip1q_f32(even.val[half], odd.val[half]));
        store(to + out_stride, vzip2q_f32(even.val[half], odd.val[half]));
      }
    }
#else
  for (int r = 0; r < 8; ++r)
    for (int c = 0; c < 8; ++c) out[c * out_stride + r] = in[r * in_stride + c];
#endif
}

constexpr int64_t ceil_div(int64_t n, int64_t step) { return (n + step - 1) / step; }

}  // namespace
}  // namespace jaxllm
