// Attention along each sequence's own row of cells, in blocks of keys counted from the row's start.
//
// The arithmetic is a `Tile` of query rows. For each block it gives a `Part`, and parts are joined
// in order. One thread block may walk a whole row, or several may leave parts for `Join`: the bits
// are the same.
#pragma once

#include "cells.cuh"

constexpr int kKeys = 64;  // in a block

template <class S>
struct Attention {
  using Stored = typename S::Stored;
  // A query head's sums over one block of keys, with weights relative to `peak`.
  struct Part { float sums[S::kDim], peak, total, own_peak; };

  const float *q, *k, *v, *rope;  // before rotation; [positions] of cosines, then sines
  const float* sinks;             // [heads], or null
  Stored *keys, *values;          // [cells][kv_heads]. They may be one pool
  const int *cells, *pos;         // [sequences][context]
  const int *seq, *column, *real;
  const int* starts;  // of the tiles of tokens, and then `real`; without it, each token is a tile
  Part* parts;        // [tokens][heads][blocks]
  float* out;
  int tokens, heads, kv_heads, context, window;
  float scale, cap;  // a window or cap of 0 means none

  DEVICE int oldest_seen(int newest) const { return window ? greater(newest - window + 1, 0) : 0; }
  DEVICE Part* parts_of(int query) const { return parts + Size(query) * ceil_div(context, kKeys); }

  // A query's softmax once its sink, which comes last, has joined it.
  template <class Running>
  DEVICE Running closed(Running running, int query) const {
    if (sinks) running.total += running.weight(sinks[query % heads]);
    return running;
  }
};

// Neighbouring tokens of one sequence, with one group of heads. Row r is token r / kGroup.
template <class S>
struct Queries {
  const Attention<S>& op;
  const int first, rows, last;  // the first token; the number of rows; the newest key of any
  const int *cells, *pos;

  DEVICE Queries(const Attention<S>& op, int begin, int end)
      : op(op), first(begin), rows((end - begin) * S::kGroup), last(op.column[end - 1]),
        cells(op.cells + Size(op.seq[begin]) * op.context),
        pos(op.pos + Size(op.seq[begin]) * op.context) {}

  // Rows past the end repeat the last, and are never stored.
  DEVICE int newest(int row) const { return op.column[first + lesser(row, rows - 1) / S::kGroup]; }
  DEVICE int query(int row) const {
    return (first + row / S::kGroup) * op.heads + blockIdx.y * S::kGroup + row % S::kGroup;
  }
  DEVICE const float* angles(int index) const { return op.rope + Size(pos[index]) * 2 * S::kHalf; }
  // Keys past the end repeat the last too, as what lies beyond may be infinite.
  DEVICE const auto* head(const typename S::Stored* pool, int index) const {
    const int kv_head = blockIdx.y * S::kGroup / (op.heads / op.kv_heads);
    return pool + (Size(cells[lesser(index, last)]) * op.kv_heads + kv_head) * S::kStored;
  }

  // Each of these has the whole thread block call put(row or key, dimension, values).
  template <int Threads, int Rows, class Put>
  DEVICE void load_queries(const Put& put) const {
    for (int i = threadIdx.x; i < Rows * S::kPairs; i += Threads) {
      const int row = i / S::kPairs;
      typename S::Pair pair{{}, {}, 2 * (i % S::kPairs) * S::kWide};
      pair.second_at = lesser(pair.first_at + S::kWide, S::kDim - S::kWide);
      if (row < rows)
        pair = S::rotated(op.q + Size(query(row)) * S::kDim, angles(newest(row)), i % S::kPairs);
      put(row, pair.first_at, pair.first), put(row, pair.second_at, pair.second);
    }
  }
  template <int Threads, int Batch, int Keys = kKeys, class Put>
  DEVICE void load_keys(int start, const Put& put) const {
    in_batches<Threads, Keys * S::kPairs, Batch>(
        [&](int i) {
          const int index = lesser(start + i / S::kPairs, last);
          return S::rotated(head(op.keys, index), angles(index), i % S::kPairs);
        },
        [&](int i, const typename S::Pair& pair) {
          put(i / S::kPairs, pair.first_at, pair.first);
          put(i / S::kPairs, pair.second_at, pair.second);
        });
  }
  template <int Threads, int Keys = kKeys, class Put>
  DEVICE void load_values(int start, const Put& put) const {
    constexpr int kRuns = S::kDim / S::kWide;
    in_batches<Threads, Keys * kRuns, 4>(
        [&](int i) { return S::load(head(op.values, start + i / kRuns), i % kRuns * S::kWide); },
        [&](int i, const typename S::Values& x) { put(i / kRuns, i % kRuns * S::kWide, x); });
  }

  // A thread starts several loads before it stores any, so that their latencies overlap.
  template <int Threads, int Count, int Batch, class Load, class Store>
  static DEVICE void in_batches(const Load& load, const Store& store) {
    _Pragma("unroll 1") for (int first = threadIdx.x; first < Count; first += Batch * Threads) {
      decltype(load(0)) loaded[Batch];
      UNROLL for (int i = 0; i < Batch; ++i)
        loaded[i] = load(lesser(first + i * Threads, Count - 1));
      UNROLL for (int i = 0; i < Batch; ++i)
        if (first + i * Threads < Count) store(first + i * Threads, loaded[i]);
    }
  }
};

// Block (token, heads): a warp stores one head of k or v, if given. Padding gets its zeros here.
template <class S>
struct Store : Attention<S>, Launched<128> {
  DEVICE void run(Shared&) const {
    const Attention<S>& op = *this;
    const int token = blockIdx.x, which = blockIdx.y * 4 + warp(), head = which / 2;
    if (head >= op.kv_heads) return;
    const Size at = Size(token) * op.kv_heads + head;
    if (token >= *op.real) {
      const int size = op.heads / op.kv_heads * S::kDim;
      for (int i = which % 2 * 32 + lane(); i < size; i += 64) op.out[at * size + i] = 0.f;
      return;
    }
    const float* from = which % 2 ? op.v : op.k;
    if (!from) return;
    const Size cell = op.cells[Size(op.seq[token]) * op.context + op.column[token]];
    S::store((which % 2 ? op.values : op.keys) + (cell * op.kv_heads + head) * S::kStored,
             from + at * S::kDim);
  }
};

enum class Pass {
  walk,   // all blocks in turn, and then the result
  peaks,  // each block's highest score, for a Tile whose weights depend on the blocks before
  parts,
};

// Block (tile of tokens, group of heads, share of the key blocks).
template <class S, class Tile, Pass P, int Resident>
struct Attend : Attention<S>, Launched<Tile::kThreads, Resident> {
  using Shared = typename Tile::Shared;

  DEVICE void run(Shared& shared) const {
    const Attention<S>& op = *this;
    // Later tokens have more to read, so they go first.
    for (int index = gridDim.x - 1 - blockIdx.x; index < op.tokens; index += gridDim.x) {
      const int begin = op.starts ? op.starts[index] : index;
      if (begin >= *op.real) return;
      const Queries<S> queries(op, begin, op.starts ? op.starts[index + 1] : begin + 1);
      const int first = (op.oldest_seen(queries.newest(0)) / kKeys + blockIdx.z) * kKeys;
      if (first > queries.last) continue;
      __syncthreads();
      Tile tile(queries, shared);
      await_previous_kernel();
      for (int start = first; start <= queries.last; start += gridDim.z * kKeys)
        tile.template add<P>(queries, shared, start);
      if (P == Pass::walk) tile.finish(queries);
    }
  }
};

// Block (query head): a thread for each dimension.
template <class S, class Tile>
struct Join : Attention<S>, Launched<(S::kDim + 31) / 32 * 32> {
  DEVICE void run(typename Join::Shared&) const {
    const Attention<S>& op = *this;
    const int token = blockIdx.x / op.heads, dim = threadIdx.x;
    if (token >= *op.real || dim >= S::kDim) return;
    const int newest = op.column[token], last = newest / kKeys;
    const auto* parts = op.parts_of(blockIdx.x);
    await_previous_kernel();
    typename Tile::Running running;
    float sum = 0.f;
    constexpr int kBatch = 8;
    for (int first = op.oldest_seen(newest) / kKeys; first <= last; first += kBatch) {
      float peaks[kBatch], totals[kBatch], sums[kBatch];
      UNROLL for (int i = 0; i < kBatch; ++i) {
        const auto& part = parts[lesser(first + i, last)];
        peaks[i] = part.peak, totals[i] = part.total, sums[i] = part.sums[dim];
      }
      UNROLL for (int i = 0; i < kBatch; ++i)
        if (first + i <= last) running.add(peaks[i], totals[i]), sum = running.mix(sum, sums[i]);
    }
    op.out[Size(blockIdx.x) * S::kDim + dim] = op.closed(running, blockIdx.x).mean(sum);
  }
};
