// How a pool stores a head, and how it is read back and rotated. See cells.py.
#pragma once

#include "functions.cuh"

using Code = signed char;  // a q8_0 head is its codes, then a float16 scale for each 32

// `Group` query heads are taken together, all of one key head.
template <class T, int HeadDim, int RopeDims, int Group>
struct Shape {
  using Stored = T;
  static constexpr bool kCoded = kSame<T, Code>;
  static constexpr int kDim = HeadDim, kHalf = RopeDims / 2, kGroup = Group;
  static constexpr int kStored = HeadDim + kCoded * 2 * ((HeadDim + 31) / 32);
  static constexpr int kWide = HeadDim % 16 == 0 && RopeDims % 16 == 0 ? 8 : 1;  // values a load
  static constexpr int kPairs = (HeadDim + 2 * kWide - 1) / (2 * kWide);
  using Values = Pack<float, kWide>;

  template <class U>
  static DEVICE Values load(const U* head, int at) {
    Values values;
    if constexpr (kSame<U, Code>) {
      const auto codes = read<Pack<Code, kWide, kWide == 1 ? 1 : kStored % 4 ? 2 : 4>>(head + at);
      const auto* bytes = reinterpret_cast<const unsigned char*>(head) + kDim + at / 32 * 2;
      const float scale = widen_f16(bytes[0] | bytes[1] << 8);
      UNROLL for (int i = 0; i < kWide; ++i) values[i] = widen(codes[i]) * scale;
    } else if constexpr (sizeof(U) * kWide == 16) {
      const Piece piece = read<Piece>(head + at);
      UNROLL for (int i = 0; i < kWide; ++i) values[i] = number<U>(piece, i);
    } else {
      const auto stored = read<Pack<U, kWide>>(head + at);
      UNROLL for (int i = 0; i < kWide; ++i) values[i] = widen(stored[i]);
    }
    return values;
  }

  // Two runs of a head: a pair that rotates together, or neighbours in the part that does not.
  struct Pair {
    Values first, second;
    int first_at, second_at;
  };

  template <class U>
  static DEVICE Pair rotated(const U* head, const float* angles, int pair) {
    const int at = pair * kWide;
    if (2 * kHalf < kDim && at >= kHalf) {
      const int next = lesser(2 * at + kWide, kDim - kWide);
      return {load(head, 2 * at), load(head, next), 2 * at, next};
    }
    const Values a = load(head, at), b = load(head, kHalf + at);
    const Values cos = read<Values>(angles + at), sin = read<Values>(angles + kHalf + at);
    Pair turned{{}, {}, at, kHalf + at};
    UNROLL for (int i = 0; i < kWide; ++i) {
      turned.first[i] = fmaf(a[i], cos[i], -(b[i] * sin[i]));
      turned.second[i] = fmaf(b[i], cos[i], a[i] * sin[i]);
    }
    return turned;
  }

  // A whole warp stores one head.
  static DEVICE void store(T* head, const float* x) {
    constexpr int kTurns = (kDim + 31) / 32;
    float values[kTurns];
    UNROLL for (int t = 0; t < kTurns; ++t)
      values[t] = 32 * t + lane() < kDim ? x[32 * t + lane()] : 0.f;
    UNROLL for (int t = 0; t < kTurns; ++t) {
      const int at = 32 * t + lane();
      if constexpr (kCoded) {
        const float peak = lanes_largest_magnitude<32>(magnitude_bits(values[t]));
        const F16 stored = round_to<F16>(peak * (1.f / 127));
        const float scale = widen(stored), ratio = scale > 0.f ? values[t] / scale : 0.f;
        if (at < kDim) head[at] = nearest(fminf(fmaxf(ratio, -127.f), 127.f));
        if (lane() < 2) head[kDim + 2 * t + lane()] = stored.bits >> 8 * lane();
      } else if (at < kDim) {
        head[at] = round_to<T>(values[t]);
      }
    }
  }
};
