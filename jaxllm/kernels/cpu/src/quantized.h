// Products of rows with quantized panels. Each group of weights gives an exact integer, and the
// groups are added in order, one FMA each.
#pragma once

#include "blocks.h"
#include "panel.h"
#include "tile_dots.h"

namespace jaxllm {
namespace {

// The tile of many rows. Where each input takes two registers, AVX2 spreads it over more outputs.
template <class A>
constexpr int kOpenVectors = kLanes == 8 && takes_magnitudes(A::kBits) ? 4 : 2;
template <class A>
constexpr int kOpenRows = kRegisters > 16 ? 6 : kPortable ? 2 : 10 / kOpenVectors<A>;

constexpr int kPackedStreams = 2;  // each has several planes, and more would crowd the cache
constexpr int kChunk = 8;  // blocks that are unpacked at a time, and stay in the nearest cache

// Rounded inputs, as [chunks][rows][kChunk]: the order in which many rows read them.
template <class A>
struct Inputs {
  InputBlock<A>* blocks;
  int64_t rows;

  InputBlock<A>* at(int64_t row, uint64_t block) const {
    return blocks + (block / kChunk * rows + row) * kChunk + block % kChunk;
  }
};

// Adds one block of weights to the sums of some rows, `Vectors` of outputs at a time.
template <class A, int Rows, int Vectors, class Weights>
INLINE void add_block(const InputBlock<A>* x, const Weights& weights, float (*sums)[kPanel]) {
  constexpr int kSteps = A::kGroup / 4;
  _Pragma("GCC unroll 1") for (int column = 0; column < kPanel; column += Vectors * kLanes) {
    // Hides that these stay the same, or the compiler would copy all their values to the stack.
    asm volatile("" : "+r"(x), "+r"(sums));
    UNROLL for (int group = 0; group < A::kGroups; ++group) {
      Dot<A::kBits> dots[Rows][Vectors];
      constexpr bool kByTiles = kHasTileDots && Rows > 1;
      if constexpr (kByTiles) tile_dots<kSteps, kChunk>(dots, x, weights, group * kSteps, column);
      UNROLL for (int step = 0; step < kSteps * !kByTiles; ++step) {
        // Both halves of a word in turn, so that it is loaded once.
        const int j = A::kGroups == 1 && Weights::kNibbles ? step / 2 + step % 2 * 4
                                                           : group * kSteps + step;
        Words levels[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v)
          levels[v] = weights.levels(j, column + v * kLanes);
        UNROLL for (int r = 0; r < Rows; ++r)
          UNROLL for (int v = 0; v < Vectors; ++v)
            dots[r][v].add(step, levels[v], x[r * kChunk].codes + 4 * j);
      }
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const int lane = column + v * kLanes;
        const Floats step = weights.step(group, lane);
        const Floats offset = A::kHasOffsets ? weights.offset(group, lane) : Floats{};
        UNROLL for (int r = 0; r < Rows; ++r) {
          const InputBlock<A>& block = x[r * kChunk];
          Ints dot = dots[r][v].total();
          if constexpr (A::kHasExcess) dot -= block.excess[group];
          Floats sum = fma(to_floats(dot), step * block.scale, load(sums[r] + lane));
          if constexpr (A::kHasOffsets) sum = fma(offset, splat(block.negated_sums[group]), sum);
          store(sums[r] + lane, sum);
        }
      }
    }
  }
}

// A few rows wait for memory, and unpack the weights as they come: `sums` is [panels][Rows].
template <class F, int Rows>
__attribute__((noinline)) void multiply_packed(Inputs<typename F::Sums> x, int64_t row, Packed w,
                                               Panels panels, int64_t blocks,
                                               float (*sums)[kPanel]) {
  constexpr int kVectors = std::min(kPanel / kLanes, Rows == 1 ? 4 : 2);
  // Zen 4 reads half as fast again by fetching far ahead into its second cache. Zen 3 is faster
  // with a short way into its first.
  constexpr bool kNear = kLanes == 8;
  constexpr int kAhead = (kNear ? 1024 : 4096) / (F::kLowBits * kPanel * 4);  // blocks
  for (int64_t b = 0; b < blocks; ++b)
    for (int p = 0; p < panels.count; ++p) {
      const uint64_t at = (panels.first + p * panels.stride) * blocks + b;
      PackedBlock<F>{w, at + kAhead}.template prefetch<kNear>();
      add_block<typename F::Sums, Rows, kVectors>(x.at(row, b), PackedBlock<F>{w, at},
                                                  sums + p * Rows);
    }
}

template <class A, int Rows>
__attribute__((noinline)) void add_open_blocks(const InputBlock<A>* x, const OpenBlock<A>* open,
                                               int count, float (*sums)[kPanel]) {
  for (int b = 0; b < count; ++b) add_block<A, Rows, kOpenVectors<A>>(x + b, open[b], sums);
}

// More rows share the unpacking of one panel.
template <class F>
void multiply_unpacked(Inputs<typename F::Sums> x, int64_t first_row, int64_t rows, Packed w,
                       int64_t panel, int64_t blocks, float (*sums)[kPanel]) {
  OpenBlock<typename F::Sums> open[kChunk];
  for (int64_t first = 0; first < blocks; first += kChunk) {
    const int count = static_cast<int>(std::min<int64_t>(kChunk, blocks - first));
    const uint64_t at = panel * blocks + first;
    for (int b = 0; b < count; ++b) open[b].unpack(PackedBlock<F>{w, at + b});
    int fetched = 0;
    for_tiles<kOpenRows<typename F::Sums>>(rows, [&](int64_t row, auto height) {
      const auto* inputs = x.at(first_row + row, first);
      // The first tiles fetch the next chunk, a little at a time.
      for (int b = 0, run; b < count; b += run) {
        run = fetched < kChunk ? std::min(2, count - b) : count - b;
        if (fetched < kChunk) PackedBlock<F>{w, at + count + fetched++}.prefetch();
        add_open_blocks<typename F::Sums, height>(inputs + b, open + b, run, sums + row);
      }
    });
  }
}

}  // namespace
}  // namespace jaxllm
