// Vectors of numbers that take a byte each, and tables of 16 bytes.
#pragma once

#include "simd.h"

namespace jaxllm {
namespace {

struct E4M3 {
  int8_t bits;
};

#if defined(__AVX512F__)

INLINE Ints load_ints(const int8_t* p) { return (Ints)_mm512_cvtepi8_epi32(read<__m128i>(p)); }
INLINE Halves load_halves(const int8_t* p) {
  return (Halves)_mm256_cvtepi8_epi16(read<__m128i>(p));
}
INLINE Words look_up(const int8_t* table, Words codes) {
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), (__m512i)codes);
}

#elif defined(__AVX2__)

INLINE Ints load_ints(const int8_t* p) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(p)));
}
INLINE Halves load_halves(const int8_t* p) {
  return (Halves)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<int64_t>(p)));
}
INLINE Words look_up(const int8_t* table, Words codes) {
  const __m256i twice = _mm256_broadcastsi128_si256(read<__m128i>(table));
  return (Words)_mm256_shuffle_epi8(twice, (__m256i)codes);
}

#elif defined(NEON)

INLINE Halves load_halves(const int8_t* p) {
  return (Halves)vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(p))));
}
INLINE Ints load_ints(const int8_t* p) { return vmovl_s16((int16x4_t)load_halves(p)); }
INLINE Words look_up(const int8_t* table, Words codes) {
  return (Words)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)codes);
}

#else

INLINE Ints load_ints(const int8_t* p) { return Ints{p[0], p[1], p[2], p[3]}; }
INLINE Halves load_halves(const int8_t* p) { return __builtin_convertvector(load_ints(p), Halves); }
Words look_up(const int8_t* table, Words codes) {
  auto* bytes = reinterpret_cast<unsigned char*>(&codes);
  for (size_t i = 0; i < sizeof codes; ++i) bytes[i] = table[bytes[i]];
  return codes;
}

#endif

// With its bits moved into a float16, an 8-bit float is just this much too small.
constexpr float kE4M3Unit = 256.f;
INLINE Floats load(const E4M3* p) {
  const Halves moved = load_halves(&p->bits) << 7 & 0xbf80;
  return load(reinterpret_cast<const F16*>(&moved));
}

}  // namespace
}  // namespace jaxllm
