// Attention on tensor cores, with operands of type T. A block's weights are relative to its own
// peak, so its part does not depend on the blocks before it.
#pragma once

#include "attention.cuh"

// A warp has 16 query rows, and each lane two of them. All warps load, even those without rows.
// The sums of a large head would not fit in registers, so two or four warps share it. In the
// largest heads, a block's values take the place of its keys in shared memory.
template <class S, class T, int Rows, int Warps, int kBatch>
struct TensorAttention {
  static_assert(S::kWide == 8 && Rows <= 16 * Warps);
  static constexpr bool kBf16 = kSame<T, BF16>;
  static constexpr bool kInTurns = S::kDim > 256;
  static constexpr int kSplit = kInTurns ? 4 : S::kDim > 128 ? 2 : 1;
  static constexpr int kThreads = 32 * Warps * kSplit;
  static constexpr int kValues = kInTurns ? 0 : kKeys;  // their first row in `block`
  static constexpr int kPieces = S::kDim / 8, kOwn = kPieces / kSplit;
  static_assert(kOwn % 2 == 0);
  static constexpr float kUnseen = -1e30f;  // finite, so that two of them differ by zero
  static constexpr float kLog2E = 0x1.715476p0f;
  struct Shared {  // the spare piece puts 8 rows in different banks
    Piece queries[Rows][kPieces + 1], block[kValues + kKeys][kPieces + 1];
  };

  struct Running {
    float peak = kUnseen, total = 0.f, old_share, new_share;

    DEVICE void add(float new_peak, float new_total) {
      const float highest = fmaxf(peak, new_peak);
      old_share = approximate_exp2(peak - highest);
      new_share = approximate_exp2(new_peak - highest);
      total = mix(total, new_total), peak = highest;
    }
    DEVICE float mix(float sum, float part) const { return fmaf(sum, old_share, part * new_share); }
    DEVICE float weight(float score) const { return approximate_exp2(score * kLog2E - peak); }
    DEVICE float mean(float sum) const { return sum * (1.f / total); }
  };

  Running running[2];
  float sums[kOwn][4] = {};
  int newest[2];

  static DEVICE int top() { return warp() / kSplit * 16; }
  static DEVICE int first_piece() { return warp() % kSplit * kOwn; }
  static DEVICE int row(int half) { return top() + 8 * half + lane() / 4; }
  static DEVICE auto into(Piece (*rows)[kPieces + 1]) {
    return [=](int row, int at, const Pack<float, 8>& x) { rows[row][at / 8] = round_piece<T>(x); };
  }

  DEVICE TensorAttention(const Queries<S>& tile, Shared& shared)
      : newest{tile.newest(row(0)), tile.newest(row(1))} {
    tile.template load_queries<kThreads, Rows>(into(shared.queries));
  }

  static DEVICE void start_values(const Queries<S>& tile, Shared& shared, int start) {
    if constexpr (kSame<T, typename S::Stored>) {
      for (int i = threadIdx.x; i < kKeys * kPieces; i += kThreads)
        start_copy(&shared.block[kValues + i / kPieces][i % kPieces],
                   tile.head(tile.op.values, start + i / kPieces) + i % kPieces * 8);
    } else {
      tile.template load_values<kThreads>(start, into(shared.block + kValues));
    }
  }

  template <Pass P>
  DEVICE void add(const Queries<S>& tile, Shared& shared, int start) {
    __syncthreads();
    if (!kInTurns) start_values(tile, shared, start);
    tile.template load_keys<kThreads, kBatch>(start, into(shared.block));
    await_copies();
    __syncthreads();

    unsigned weights[kKeys / 16][4];
    float peaks[2], totals[2];
    if (top() < tile.rows) weigh(tile.op, shared, start, weights, peaks, totals);
    if (kInTurns) {
      __syncthreads();
      start_values(tile, shared, start);
      await_copies();
      __syncthreads();
    }
    if (top() >= tile.rows) return;
    typename Attention<S>::Part* parts[2] = {};
    UNROLL for (int half = 0; half < 2; ++half) {
      if (P == Pass::walk) running[half].add(peaks[half], totals[half]);
      if (P == Pass::walk || row(half) >= tile.rows) continue;
      parts[half] = tile.op.parts_of(tile.query(row(half))) + start / kKeys;
      if (lane() % 4 == 0) parts[half]->peak = peaks[half], parts[half]->total = totals[half];
    }
    UNROLL for (int piece = 0; piece < kOwn; piece += 2) {
      const int at = first_piece() + piece;
      float mixed[8] = {};
      UNROLL for (int k = 0; k < kKeys / 16; ++k) {
        unsigned b[4];
        load_matrices<true>(b, &shared.block[kValues + 16 * k + lane() % 16][at + lane() / 16]);
        multiply_halves<kBf16>(mixed, weights[k], b[0], b[1]);
        multiply_halves<kBf16>(mixed + 4, weights[k], b[2], b[3]);
      }
      UNROLL for (int i = 0; i < 8; ++i) {
        float& sum = sums[piece + i / 4][i % 4];
        if (P == Pass::walk) sum = running[i / 2 % 2].mix(sum, mixed[i]);
        if (auto* part = parts[i / 2 % 2])
          part->sums[8 * (at + i / 4) + lane() % 4 * 2 + i % 2] = mixed[i];
      }
    }
  }

  // The block's weights, laid out as the next product's operand, with each row's peak and sum.
  DEVICE void weigh(const Attention<S>& op, const Shared& shared, int start,
                    unsigned (&weights)[kKeys / 16][4], float* peaks, float* totals) const {
    float scores[kKeys / 8][4] = {};
    UNROLL for (int piece = 0; piece < kPieces; piece += 2) {
      unsigned a[4], b[4];
      load_matrices(a, &shared.queries[top() + lane() % 16][piece + lane() / 16]);
      UNROLL for (int n = 0; n < kKeys / 8; n += 2) {
        load_matrices(b, &shared.block[8 * (n + lane() / 16) + lane() % 8][piece + lane() / 8 % 2]);
        multiply_halves<kBf16>(scores[n], a, b[0], b[1]);
        multiply_halves<kBf16>(scores[n + 1], a, b[2], b[3]);
      }
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      const int first = start + lane() % 4 * 2;
      const int from = op.oldest_seen(newest[half]) - first, to = newest[half] - first;
      float peak = kUnseen, total = 0.f;
      UNROLL for (int i = 0; i < kKeys / 4; ++i) {
        const int key = i / 2 * 8 + i % 2;
        float& score = scores[i / 2][2 * half + i % 2];
        score = op.cap != 0.f ? exact_tanh(score * (op.scale / op.cap)) * (op.cap * kLog2E)
                              : score * (op.scale * kLog2E);
        if ((op.window && key < from) || key > to) score = -INF;
        peak = fmaxf(peak, score);
      }
      peaks[half] = peak = lanes_peak<4>(peak);
      UNROLL for (int n = 0; n < kKeys / 8; ++n) {
        const float a = approximate_exp2(scores[n][2 * half] - peak);
        const float b = approximate_exp2(scores[n][2 * half + 1] - peak);
        total += a + b, weights[n / 2][n % 2 * 2 + half] = round_pair<T>(a, b);
      }
      totals[half] = lanes_sum<4>(total);
    }
  }

  DEVICE void finish(const Queries<S>& tile) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      if (row(half) >= tile.rows) continue;
      const int query = tile.query(row(half));
      const Running whole = tile.op.closed(running[half], query);
      float* out = tile.op.out + Size(query) * S::kDim + lane() % 4 * 2;
      UNROLL for (int piece = 0; piece < kOwn; ++piece)
        write(out + 8 * (first_piece() + piece),
              Pack<float, 2>{whole.mean(sums[piece][2 * half]),
                             whole.mean(sums[piece][2 * half + 1])});
    }
  }
};
