// Attention in the CPU's order: every score and every weighted value is one chain of FMAs.
#pragma once

#include "attention.cuh"

// A warp has `Own` query rows. Its lanes are keys while it scores, and dimensions while it mixes.
template <class S, int Own>
struct ChainAttention {
  static constexpr int kThreads = 256, kRows = 8 * Own, kDims = (S::kDim + 31) / 32;
  static constexpr int kPitch = 32 * kDims + 4;  // so that 8 rows fall in different banks
  struct alignas(16) Shared {
    float queries[kRows][kPitch], block[kKeys][kPitch], weights[kRows][kKeys];
  };

  // The online softmax of key_block.h, where a part's peak is the highest score so far.
  struct Running {
    float peak = -INF, total = 0.f, decay;

    DEVICE void add(float new_peak, float new_total) {
      decay = new_peak == peak ? 1.f : exact_exp(peak - new_peak);
      total = total * decay + new_total, peak = new_peak;
    }
    DEVICE float mix(float sum, float part) const { return fmaf(sum, decay, part); }
    DEVICE float mean(float sum) const { return sum / total; }
  };

  Running running[Own];
  float sums[Own][kDims] = {};

  DEVICE ChainAttention(const Queries<S>& tile, Shared& shared) {
    tile.template load_queries<kThreads, kRows>(
        [&](int row, int at, const auto& x) { write(&shared.queries[row][at], x); });
  }

  template <Pass P>
  DEVICE void add(const Queries<S>& tile, Shared& shared, int start) {
    const auto put = [&](int key, int at, const auto& x) { write(&shared.block[key][at], x); };
    const int top = warp() * Own;
    float peaks[Own], totals[Own];
    __syncthreads();
    tile.template load_keys<kThreads, 2>(start, put);
    __syncthreads();
    if (top < tile.rows) weigh<P>(tile, shared, start, peaks, totals);
    if (P == Pass::peaks) return;
    __syncthreads();
    tile.template load_values<kThreads>(start, put);
    __syncthreads();
    if (top >= tile.rows) return;

    float mixed[Own][kDims] = {};
    _Pragma("unroll 8") for (int key = 0; key < lesser(kKeys, tile.last + 1 - start); ++key)
      UNROLL for (int d = 0; d < kDims; ++d)
        UNROLL for (int r = 0; r < Own; ++r)
          mixed[r][d] =
              fmaf(shared.weights[top + r][key], shared.block[key][32 * d + lane()], mixed[r][d]);
    UNROLL for (int r = 0; r < Own; ++r) {
      if (P == Pass::walk) {
        running[r].add(peaks[r], totals[r]);
        UNROLL for (int d = 0; d < kDims; ++d) sums[r][d] = running[r].mix(sums[r][d], mixed[r][d]);
      } else if (top + r < tile.rows) {
        auto& part = tile.op.parts_of(tile.query(top + r))[start / kKeys];
        if (lane() == 0) part.peak = peaks[r], part.total = totals[r];
        UNROLL for (int d = 0; d < kDims; ++d)
          if (32 * d + lane() < S::kDim) part.sums[32 * d + lane()] = mixed[r][d];
      }
    }
  }

  // Leaves the block's weights in shared memory, and gives each row's peak so far and their sum.
  template <Pass P>
  DEVICE void weigh(const Queries<S>& tile, Shared& shared, int start, float* peaks,
                    float* totals) {
    constexpr int kStep = S::kDim % 4 ? 1 : 4;
    using Run = Pack<float, kStep>;
    const Attention<S>& op = tile.op;
    const int top = warp() * Own;
    float scores[Own][2] = {};
    _Pragma("unroll 8") for (int at = 0; at < S::kDim; at += kStep) {
      const Run keys[] = {read<Run>(&shared.block[lane()][at]),
                          read<Run>(&shared.block[32 + lane()][at])};
      UNROLL for (int r = 0; r < Own; ++r) {
        const Run query = read<Run>(&shared.queries[top + r][at]);
        UNROLL for (int i = 0; i < 2 * kStep; ++i)
          scores[r][i % 2] = fmaf(query[i / 2], keys[i % 2][i / 2], scores[r][i % 2]);
      }
    }
    UNROLL for (int r = 0; r < Own; ++r) {
      const int newest = tile.newest(top + r), oldest = op.oldest_seen(newest);
      UNROLL for (int half = 0; half < 2; ++half) {
        const int index = start + 32 * half + lane();
        float score = scores[r][half] * op.scale;
        if (op.cap != 0.f) score = exact_tanh(score / op.cap) * op.cap;
        scores[r][half] = index >= oldest && index <= newest ? score : -INF;
      }
      float peak = fmaxf(fmaxf(scores[r][0], scores[r][1]), running[r].peak);
      auto* parts = op.parts_of(tile.query(lesser(top + r, tile.rows - 1)));
      if (P == Pass::parts)
        for (int block = oldest / kKeys + lane(); block < start / kKeys; block += 32)
          peak = fmaxf(peak, parts[block].own_peak);
      peaks[r] = peak = lanes_peak<32>(peak);
      if (P == Pass::peaks) {
        if (lane() == 0 && top + r < tile.rows) parts[start / kKeys].own_peak = peak;
        continue;
      }
      float* weights = shared.weights[top + r];
      UNROLL for (int half = 0; half < 2; ++half)
        weights[32 * half + lane()] = exact_exp(scores[r][half] - (peak > -INF ? peak : 0.f));
      __syncwarp();
      const float* own = weights + lane() % 16;
      totals[r] = lanes_sum<16>(own[0] + own[16] + own[32] + own[48]);
    }
  }

  DEVICE void finish(const Queries<S>& tile) const {
    UNROLL for (int r = 0; r < Own; ++r)
      UNROLL for (int d = 0; d < kDims; ++d)
        if (const int row = warp() * Own + r, at = 32 * d + lane(); row < tile.rows && at < S::kDim)
          tile.op.out[Size(tile.query(row)) * S::kDim + at] = running[r].mean(sums[r][d]);
  }
};
