// The two operations of a sampler that would otherwise sort, or draw noise for, every token.
#pragma once

#include "functions.h"
#include "threads.h"

namespace jaxllm {
namespace {

// An unsigned integer that orders as the float does.
INLINE uint32_t rank_of(float score) {
  const uint32_t bits = read<uint32_t>(&score);
  return bits ^ (static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31) | 0x80000000);
}

// A score that the prefix does not go below. Most tokens lie far under it, and need no more work.
inline float loose_floor(const float* scores, const int32_t* weights, int32_t target,
                         int64_t size) {
  const float peak = largest(scores, size);
  for (float margin : {6.f, 10.f, 16.f}) {
    Ints sums = {};
    for (int64_t i = 0; i + kLanes <= size; i += kLanes)
      sums += (load(scores + i) >= peak - margin) & read<Ints>(weights + i);
    int64_t mass = 0;
    for (int lane = 0; lane < kLanes; ++lane) mass += sums[lane];
    if (mass >= target) return peak - margin;
  }
  return -INFINITY;
}

// A radix selection: each round finds the digit of the last score kept.
void shortest_prefix(const float* __restrict scores, const int32_t* __restrict weights,
                     int32_t target, bool* __restrict keep, int64_t size) {
  auto* candidates = static_cast<int32_t*>(scratch(Purpose::shared, size * sizeof(int32_t)));
  int64_t count = 0, wanted = target;
  const float floor = loose_floor(scores, weights, target, size);
  for_vectors(size, [&](int64_t first, int n) INLINE_LAMBDA {
    if (n == kLanes && !any((read<Ints>(weights + first) > 0) & (load(scores + first) >= floor)))
      return;
    for (int64_t i = first; i < first + n; ++i) candidates[count] = i, count += weights[i] > 0;
  });
  for (int shift : {21, 10, 0}) {
    const auto digit_of = [&](int32_t i) { return rank_of(scores[i]) >> shift & 2047; };
    uint32_t mass[2048] = {};
    for (int64_t c = 0; c < count; ++c) mass[digit_of(candidates[c])] += weights[candidates[c]];
    uint32_t digit = 2047;
    for (; digit > 0 && mass[digit] < wanted; --digit) wanted -= mass[digit];
    count = std::remove_if(candidates, candidates + count,
                           [&](int32_t i) { return digit_of(i) != digit; }) - candidates;
  }
  int64_t tie = 0;
  while (tie < count && (wanted -= weights[candidates[tie]]) > 0) ++tie;
  if (tie == count) return (void)std::fill_n(keep, size, true);  // the target is out of reach
  const int32_t last = candidates[tie];
  const uint32_t rank = rank_of(scores[last]);
  for (int64_t i = 0; i <= last; ++i) keep[i] = rank_of(scores[i]) >= rank;
  for (int64_t i = last + 1; i < size; ++i) keep[i] = rank_of(scores[i]) > rank;
}

// The first word of Threefry-2x32 on the counter (1, token).
INLINE Words threefry(const uint32_t* key, Words token) {
  const uint32_t keys[] = {key[0], key[1], key[0] ^ key[1] ^ 0x1bd11bda};
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  Words a = Words{} + (keys[0] + 1), b = token + keys[1];
  UNROLL for (int round = 0; round < 5; ++round) {
    UNROLL for (int bits : kRotations[round % 2]) a += b, b = (b << bits | b >> (32 - bits)) ^ a;
    a += keys[(round + 1) % 3], b += keys[(round + 2) % 3] + round + 1;
  }
  return a;
}

// -log(-log(1 - u)). Small u gives the large noise, so it keeps all 31 bits, through a series.
INLINE Floats gumbel(Words bits) {
  const Floats u = (to_floats((Ints)(bits >> 1)) + 0.5f) * 0x1p-31f;
  const Floats series = u * fma(u, fma(u, splat(1.f / 3), splat(0.5f)), splat(1.f));
  return -log(u < 0x1p-7f ? series : -log(larger(1.f - u, splat(0x1p-25f))));
}

int32_t gumbel_argmax(const float* logits, const uint32_t* key, int64_t size) {
  Floats best = splat(-INFINITY);
  Ints winners = {};
  for_vectors(size, [&](int64_t i, int n) INLINE_LAMBDA {
    const Floats logit = lane_numbers() < n ? load(logits + i, n) : splat(-INFINITY);
    if (!any((logit + 23.f >= best) & (logit > -INFINITY))) return;  // no noise reaches 23
    const Ints tokens = lane_numbers() + static_cast<int32_t>(i);
    const Floats noisy = logit + gumbel(threefry(key, (Words)tokens));
    winners = noisy > best ? tokens : winners;
    best = larger(noisy, best);
  });
  const float peak = largest_lane(best);
  int32_t winner = INT32_MAX;
  for (int lane = 0; lane < kLanes; ++lane)
    if (best[lane] == peak) winner = std::min(winner, +winners[lane]);
  return winner;
}

}  // namespace
}  // namespace jaxllm
