// Attention in the CPU's order: every score and every weighted value is one chain of FMAs.
#pragma once

#include "attention.cuh"

// A warp has `Own` query rows. Its lanes are keys while it scores, and dimensions while it mixes.
// Shared memory holds `Held` keys or values at a time: a block, or half of one if heads are large.
template <class S, int Own, int Held>
struct ChainAttention {
  static constexpr int kThreads = 256, kRows = 8 * Own, kDims = (S::kDim + 31) / 32;
  static constexpr int kPitch = 32 * kDims + 4;  // so that 8 rows fall in different banks
  struct alignas(16) Shared {
    float queries[kRows][kPitch], block[Held][kPitch], weights[kRows][kKeys];
  };

  // The online softmax of key_block.h, where a part's peak is the highest score so far.
  struct Running {
    float peak = -INF, total = 0.f, decay;

    DEVICE void add(float new_peak, float new_total) {
      decay = new_peak == peak ? 1.f : exact_exp(peak - new_peak);
      total = total * decay + new_total, peak = new_peak;
    }
    DEVICE float mix(float sum, float part) const { return fmaf(sum, decay, part); }
    DEVICE float weight(float score) const { return exact_exp(score - peak); }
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
    float scores[Own][2] = {}, peaks[Own], totals[Own];
    UNROLL for (int first = 0; first < kKeys; first += Held) {
      __syncthreads();
      tile.template load_keys<kThreads, 2, Held>(start + first, put);
      __syncthreads();
      if (top < tile.rows) score(shared, first / 32, scores);
    }
    if (top < tile.rows) weigh<P>(tile, shared, start, scores, peaks, totals);
    if (P == Pass::peaks) return;

    float mixed[Own][kDims] = {};
    UNROLL for (int first = 0; first < kKeys; first += Held) {
      __syncthreads();
      tile.template load_values<kThreads, Held>(start + first, put);
      __syncthreads();
      if (top >= tile.rows) continue;
      const int count = lesser(Held, tile.last + 1 - start - first);
      _Pragma("unroll 8") for (int key = 0; key < count; ++key)
        UNROLL for (int d = 0; d < kDims; ++d)
          UNROLL for (int r = 0; r < Own; ++r)
            mixed[r][d] = fmaf(shared.weights[top + r][first + key],
                               shared.block[key][32 * d + lane()], mixed[r][d]);
    }
    if (top >= tile.rows) return;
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

  // The products with the keys that are held, which begin at this half of the block.
  DEVICE void score(const Shared& shared, int half, float (&scores)[Own][2]) const {
    constexpr int kStep = S::kDim % 4 ? 1 : 4, kHalves = Held / 32;
    using Run = Pack<float, kStep>;
    _Pragma("unroll 8") for (int at = 0; at < S::kDim; at += kStep) {
      Run keys[kHalves];
      UNROLL for (int h = 0; h < kHalves; ++h)
        keys[h] = read<Run>(&shared.block[32 * h + lane()][at]);
      UNROLL for (int r = 0; r < Own; ++r) {
        const Run query = read<Run>(&shared.queries[warp() * Own + r][at]);
        UNROLL for (int i = 0; i < kStep; ++i)
          UNROLL for (int h = 0; h < kHalves; ++h)
            scores[r][half + h] = fmaf(query[i], keys[h][i], scores[r][half + h]);
      }
    }
  }

  // Leaves the block's weights in shared memory, and gives each row's peak so far and their sum.
  template <Pass P>
  DEVICE void weigh(const Queries<S>& tile, Shared& shared, int start, float (&scores)[Own][2],
                    float* peaks, float* totals) {
    const Attention<S>& op = tile.op;
    const int top = warp() * Own;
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
    UNROLL for (int r = 0; r < Own; ++r) {
      if (warp() * Own + r >= tile.rows) continue;
      const int query = tile.query(warp() * Own + r);
      const Running whole = tile.op.closed(running[r], query);
      UNROLL for (int d = 0; d < kDims; ++d)
        if (const int at = 32 * d + lane(); at < S::kDim)
          tile.op.out[Size(query) * S::kDim + at] = whole.mean(sums[r][d]);
    }
  }
};
