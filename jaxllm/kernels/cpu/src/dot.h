// Integer dot products of weight codes with int8 inputs, four bytes to a lane.
// They are exact, so each instruction set may take its own route.
#pragma once

#include "simd.h"

namespace jaxllm {
namespace {

constexpr int kBlock = 32;  // inputs that are rounded together

// Without VNNI, x86 adds neighbours twice: products of bytes into 16 bits, and those into 32.
// Its first factor is unsigned.
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));

#if defined(__AVX512F__)

INLINE Shorts pair_products(Words a, Words b) {
  return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
}
INLINE Ints pair_sums(Shorts x) {
  return (Ints)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1));
}

#elif defined(__AVX2__)

INLINE Shorts pair_products(Words a, Words b) {
  return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
}
INLINE Ints pair_sums(Shorts x) {
  return (Ints)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1));
}

#endif

// There, signed codes multiply the inputs' magnitudes, and a mask of the negative inputs follows
// `kBlock` bytes later. It flips a code's bits, which gives -code - 1, so the total is short by the
// magnitudes of those inputs.
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
constexpr bool takes_magnitudes(int bits) { return bits == 8; }
#else
constexpr bool takes_magnitudes(int) { return false; }
#endif

// Codes of 8 bits are signed and go through `prepare`; narrower ones are unsigned. `add` takes the
// number of calls before it, at most seven. The total is over by kExcess times the inputs' sum.
// The first `add` starts the sums: GCC would clear an array of Dots in memory, and keep it there.
template <int Bits>
struct Dot {
#if defined(__AVX512VNNI__)
  static constexpr int kExcess = Bits == 8 ? 128 : 0;
  __m512i sums;

  INLINE void add(int step, Words codes, const int8_t* x) {
    const __m512i inputs = _mm512_set1_epi32(read<int32_t>(x));
    sums = _mm512_dpbusd_epi32(step ? sums : __m512i{}, (__m512i)codes, inputs);
  }
  INLINE Ints total() const { return (Ints)sums; }

#elif defined(__AVX2__)
  static constexpr int kExcess = 0;
  static constexpr int kSafeAdds = Bits == 8 ? 1 : 128 >> Bits;  // before 16 bits could overflow
  Shorts narrow;
  Ints wide;

  INLINE void add(int step, Words codes, const int8_t* x) {
    const auto copies = [](const int8_t* four) { return Words{} + read<uint32_t>(four); };
    const Shorts pairs = takes_magnitudes(Bits)
                             ? pair_products(copies(x), codes ^ copies(x + kBlock))
                             : pair_products(codes, copies(x));
    narrow = step % kSafeAdds ? narrow + pairs : pairs;
    // The empty asm keeps the compiler from putting off the additions and spilling their terms.
    if ((step + 1) % kSafeAdds) {
      asm("" : "+v"(narrow));
    } else {
      wide = step < kSafeAdds ? pair_sums(narrow) : wide + pair_sums(narrow);
      asm("" : "+v"(wide));
    }
  }
  INLINE Ints total() const { return wide; }

#elif defined(NEON)
  static constexpr int kExcess = 0;
  int32x4_t sums;

  INLINE void add(int step, Words codes, const int8_t* x) {
    const int8x16_t inputs = (int8x16_t)vdupq_n_s32(read<int32_t>(x));
    sums = vdotq_s32(step ? sums : int32x4_t{}, (int8x16_t)codes, inputs);
  }
  INLINE Ints total() const { return sums; }

#else
  static constexpr int kExcess = 0;
  Ints sums;

  void add(int step, Words codes, const int8_t* x) {
    if (step == 0) sums = Ints{};
    for (int byte = 0; byte < 4; ++byte) sums += ((Ints)(codes << (24 - 8 * byte)) >> 24) * x[byte];
  }
  INLINE Ints total() const { return sums; }
#endif

  static INLINE Words prepare(Words codes) { return kExcess ? codes ^ 0x80808080 : codes; }
};

}  // namespace
}  // namespace jaxllm
