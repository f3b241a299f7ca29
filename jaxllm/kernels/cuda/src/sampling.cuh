// Selection and drawing. Block (row, part) takes one of kParts equal stretches of a row of logits.
#pragma once

#include "functions.cuh"

constexpr int kParts = 32, kDigits = 256;

struct Stretch {
  int begin, end;
  DEVICE explicit Stretch(int size)
      : begin(blockIdx.y * ceil_div(size, kParts)),
        end(lesser(begin + ceil_div(size, kParts), size)) {}
};

// An unsigned integer that orders as the float does.
DEVICE unsigned rank_of(float score) {
  const unsigned bits = __float_as_uint(score);
  return bits ^ (unsigned(int(bits) >> 31) | 0x80000000);
}

// The rank of the last score to keep is found a byte at a time, from the masses of each digit.
// Round 0 to 3 count those masses, each with the bytes found before, and round 4 marks the scores.
template <int Round>
struct ShortestPrefix : Launched<kDigits> {
  struct Found { unsigned floor; int wanted; };  // the bytes so far, and the mass still to reach
  struct Notes {
    int masses[4][kParts][kDigits];
    Found found[4];
  };
  struct Shared {
    int masses[kDigits], warps[kDigits / 32];
    Found found;
  };
  const float* scores;
  const int *weights, *target;
  Notes* notes;
  bool* keep;
  int size;

  // The sum of x over the threads before this one.
  static DEVICE int sum_before(int x, Shared& shared) {
    int sum = x;
    UNROLL for (int step = 1; step < 32; step *= 2) {
      const int earlier = __shfl_sync(kWarp, sum, greater(lane() - step, 0));
      if (lane() >= step) sum += earlier;
    }
    __syncthreads();
    if (lane() == 31) shared.warps[warp()] = sum;
    __syncthreads();
    for (int w = 0; w < warp(); ++w) sum += shared.warps[w];
    return sum - x;
  }

  // Adds the byte whose masses the round before has counted.
  DEVICE Found next_byte(Notes& own, Shared& shared) const {
    const Found before = own.found[Round - 1];
    const unsigned digit = kDigits - 1 - threadIdx.x;
    int mass = 0;
    UNROLL for (int part = 0; part < kParts; ++part) mass += own.masses[Round - 1][part][digit];
    const int wanted = before.wanted - sum_before(mass, shared);
    if (wanted > 0 && (mass >= wanted || digit == 0))
      shared.found = {before.floor | digit << (32 - 8 * Round), wanted};
    __syncthreads();
    return shared.found;
  }

  DEVICE void run(Shared& shared) const {
    const Stretch stretch(size);
    const Size row = Size(blockIdx.x) * size;
    Notes& own = notes[blockIdx.x];
    Found found{0, greater(target[blockIdx.x], 1)};
    await_previous_kernel();
    if constexpr (Round > 0) found = next_byte(own, shared);
    if constexpr (Round < 4) {
      constexpr unsigned kKnown = ~(~0u >> 8 * Round);
      shared.masses[threadIdx.x] = 0;
      __syncthreads();
      for_scores(stretch, row, [&](int, unsigned rank, int weight) {
        if (weight > 0 && (rank & kKnown) == found.floor)
          atomicAdd(&shared.masses[rank >> (24 - 8 * Round) & 255], weight);
      });
      __syncthreads();
      own.masses[Round][blockIdx.y][threadIdx.x] = shared.masses[threadIdx.x];
      if (blockIdx.y == 0 && threadIdx.x == 0) own.found[Round] = found;
    } else {
      mark(stretch, row, own, found, shared);
    }
  }

  template <class Body>
  DEVICE void for_scores(Stretch stretch, Size row, const Body& body) const {
    constexpr int kEach = 16;
    for (int first = stretch.begin + threadIdx.x; first < stretch.end; first += kEach * kThreads) {
      float score[kEach];
      int weight[kEach];
      UNROLL for (int i = 0; i < kEach; ++i) {
        const Size at = row + lesser(first + i * kThreads, size - 1);
        score[i] = scores[at], weight[i] = weights[at];
      }
      UNROLL for (int i = 0; i < kEach; ++i)
        if (first + i * kThreads < stretch.end)
          body(first + i * kThreads, rank_of(score[i]), weight[i]);
    }
  }

  // Scores that tie with the last are kept in the order of their tokens, while mass is wanted.
  DEVICE void mark(Stretch stretch, Size row, const Notes& own, Found found, Shared& shared) const {
    const int tied = own.masses[3][lane()][found.floor & 255];
    int wanted = found.wanted - lanes_sum<32>(lane() < int(blockIdx.y) ? tied : 0);
    for_scores(stretch, row, [&](int i, unsigned rank, int) {
      keep[row + i] = rank > found.floor || (rank == found.floor && wanted > 0);
    });
    if (wanted <= 0 || wanted > __shfl_sync(kWarp, tied, blockIdx.y)) return;
    const int each = ceil_div(stretch.end - stretch.begin, kThreads);
    const int begin = stretch.begin + threadIdx.x * each, end = lesser(begin + each, stretch.end);
    int mass = 0;
    _Pragma("unroll 8") for (int i = begin; i < end; ++i)
      mass += (rank_of(scores[row + i]) == found.floor) * weights[row + i];
    wanted -= sum_before(mass, shared);
    _Pragma("unroll 8") for (int i = begin; i < end; ++i)
      if (rank_of(scores[row + i]) == found.floor)
        keep[row + i] = wanted > 0, wanted -= weights[row + i];
  }
};

// The first word of Threefry-2x32 on the counter (1, token).
DEVICE unsigned threefry(const unsigned* key, unsigned token) {
  const unsigned keys[] = {key[0], key[1], key[0] ^ key[1] ^ 0x1bd11bda};
  const int rotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  unsigned a = keys[0] + 1, b = token + keys[1];
  UNROLL for (int round = 0; round < 5; ++round) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const int bits = rotations[round % 2][i];
      a += b, b = (b << bits | b >> (32 - bits)) ^ a;
    }
    a += keys[(round + 1) % 3], b += keys[(round + 2) % 3] + round + 1;
  }
  return a;
}

DEVICE float gumbel(unsigned bits) {
  const float u = (float(int(bits >> 1)) + 0.5f) * 0x1p-31f;
  const float series = u * fmaf(u, fmaf(u, 1.f / 3, 0.5f), 1.f);
  return -exact_log(u < 0x1p-7f ? series : -exact_log(fmaxf(1.f - u, 0x1p-25f)));
}

struct Candidate {
  float score;
  int token;

  DEVICE void challenge(Candidate other) {
    if (other.score > score || (other.score == score && other.token < token)) *this = other;
  }
  DEVICE Candidate best_of_warp() {
    UNROLL for (int half = 16; half; half /= 2)
      challenge({__shfl_xor_sync(kWarp, score, half), __shfl_xor_sync(kWarp, token, half)});
    return *this;
  }
};

// The best noisy logit of each stretch.
struct GumbelHeats : Launched<256> {
  struct Shared { Candidate best[kThreads / 32]; };
  const float* logits;
  const unsigned* key;
  Candidate* heats;
  int size;

  DEVICE void run(Shared& shared) const {
    const Stretch stretch(size);
    Candidate best{-INF, 0};
    _Pragma("unroll 8") for (int i = stretch.begin + threadIdx.x; i < stretch.end; i += kThreads)
      if (const float logit = logits[Size(blockIdx.x) * size + i]; logit > -INF)
        best.challenge({logit + gumbel(threefry(key + 2 * blockIdx.x, i)), i});
    best.best_of_warp();
    if (lane() == 0) shared.best[warp()] = best;
    __syncthreads();
    if (warp() == 0) best = Candidate(shared.best[lane() % (kThreads / 32)]).best_of_warp();
    if (threadIdx.x == 0) heats[blockIdx.x * kParts + blockIdx.y] = best;
  }
};

struct GumbelFinal : Launched<kParts> {
  const Candidate* heats;
  int* token;

  DEVICE void run(Shared&) const {
    await_previous_kernel();
    const Candidate best = Candidate(heats[blockIdx.x * kParts + lane()]).best_of_warp();
    if (lane() == 0) token[blockIdx.x] = best.token;
  }
};
