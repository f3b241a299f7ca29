// The short convolution and the recurrence, with the very steps of the CPU's recurrent.h.
#pragma once

#include "functions.cuh"

// A step's tokens, sorted by sequence. A place is an index into `order`; padding comes last.
struct Runs {
  const int* order;   // the token at each place
  const int* run;     // the run that each place is in
  const int* starts;  // the first place of each run, and then the number of real tokens
  const int *seq, *column, *real;
};

// A thread for each place and channel. The first of a run also takes the other tokens that read the
// tail, so that it alone touches the tail and can then replace it.
template <int Width, bool Silu>
struct Convolve : Launched<256> {
  Runs runs;
  const float *x, *weight, *bias;
  float *out, *tails;
  int channels;

  DEVICE void run(Shared&) const {
    const int place = blockIdx.x, channel = blockIdx.y * kThreads + threadIdx.x;
    if (channel >= channels) return;
    const auto at = [&](int place) { return Size(runs.order[place]) * channels + channel; };
    if (place >= *runs.real) {
      out[at(place)] = 0.f;
      return;
    }
    const int first = runs.starts[runs.run[place]], end = runs.starts[runs.run[place] + 1];
    float window[Width];
    const auto finish = [&](int place) {
      float y = bias ? bias[channel] : 0.f;
      UNROLL for (int d = 0; d < Width; ++d) y = fmaf(weight[d * channels + channel], window[d], y);
      out[at(place)] = Silu ? apply<Function::silu>(y) : y;
    };
    if (place - first >= Width - 1) {
      UNROLL for (int d = 0; d < Width; ++d) window[d] = x[at(place - (Width - 1) + d)];
      finish(place);
    } else if (place == first) {
      const int token = runs.order[first];
      float* tail = tails + Size(runs.seq[token]) * (Width - 1) * channels + channel;
      const bool fresh = runs.column[token] == 0;
      UNROLL for (int d = 1; d < Width; ++d) window[d] = fresh ? 0.f : tail[(d - 1) * channels];
      for (int next = first; next < lesser(end, first + Width - 1); ++next) {
        UNROLL for (int d = 1; d < Width; ++d) window[d - 1] = window[d];
        window[Width - 1] = x[at(next)];
        finish(next);
      }
      UNROLL for (int d = 1; d < Width; ++d)
        tail[(d - 1) * channels] = end - first < Width ? window[d] : x[at(end - Width + d)];
    }
  }
};

// A token's scalars for one head, as recurrent.h explains them.
struct alignas(16) Rates {
  float decay, erase, write, overlap, read, skip;
  int token, unused;
};

// What both launches of a recurrence take.
struct Recurrence {
  Runs runs;
  const float *q, *k, *v, *step, *beta, *step_bias, *rate, *skip;
  const int* key_head;
  Rates* rates;  // [places][heads]
  float *out, *states;
  int heads, key_heads, value_dim;
  float scale, least_step, most_step;
};

// Half a warp for each place and head. It also clears the output of padding.
template <int KeyDim>
struct FindRates : Launched<128>, Recurrence {
  DEVICE void run(Shared&) const {
    const int place = blockIdx.x, token = runs.order[place], own = threadIdx.x % 16;
    // Spare threads repeat the last head, because whole warps must shuffle.
    const int wanted = (blockIdx.y * kThreads + threadIdx.x) / 16, head = lesser(wanted, heads - 1);
    const Size pair = Size(token) * heads + head;
    if (place >= *runs.real) {
      if (wanted == head)
        for (int i = own; i < value_dim; i += 16) out[pair * value_dim + i] = 0.f;
      return;
    }
    const Size at = (Size(token) * key_heads + key_head[head]) * KeyDim + own;
    const auto dot = [&](const float* a, const float* b) {
      float sum = 0.f;
      UNROLL for (int i = 0; i < KeyDim; i += 16) sum += a[at + i] * b[at + i];
      return lanes_sum<16>(sum);
    };
    const float raw = exact_softplus(step[pair] + step_bias[head]);
    const float dt = raw < least_step ? least_step : most_step < raw ? most_step : raw;
    const float decay = exact_exp(-rate[head] * dt);
    Rates found{decay, 0.f, dt, dot(q, k), scale, skip ? skip[head] : 0.f, token, 0};
    if (beta) {
      const auto unit = [&](const float* x) { return 1.f / sqrtf(dot(x, x) + 1e-6f); };
      const float key = unit(k);
      found.erase = decay * key;
      found.write = apply<Function::sigmoid>(beta[pair]) * key;
      found.read = scale * unit(q);
    }
    if (own == 0 && wanted == head) rates[Size(place) * heads + head] = found;
  }
};

// A block takes 16 columns of one head's matrix through one run. A thread keeps a quarter of a
// column in registers, while the next tile of tokens arrives in shared memory.
template <int KeyDim, bool Delta>
struct Recur : Launched<64>, Recurrence {
  static constexpr int kColumns = 16, kRows = KeyDim / 4, kTile = 8, kCopiers = kThreads / kTile;
  using Four = Pack<float, 4>;
  struct Token {
    Four q[KeyDim / 4], k[KeyDim / 4];
    float v[kColumns];
    Rates rates;
  };
  struct Shared {
    Token tiles[2][kTile];
  };

  // Adds the four quarters of a column.
  static DEVICE float total(float x) {
    x += __shfl_xor_sync(kWarp, x, 16);
    return x + __shfl_xor_sync(kWarp, x, 8);
  }

  DEVICE void run(Shared& shared) const {
    const int first = runs.starts[blockIdx.y], end = runs.starts[blockIdx.y + 1];
    if (first == end) return;
    const int corner = blockIdx.x * kColumns, head = corner / value_dim, width = heads * value_dim;
    const int part = lane() / 8, column = warp() * 8 + lane() % 8, own_key = key_head[head];

    const int opener = runs.order[first];
    const bool fresh = runs.column[opener] == 0;
    const Size panel = (Size(runs.seq[opener]) * width + corner) / 32;
    float* stored = states + (panel * KeyDim + part * kRows) * 32 + corner % 32 + column;
    float state[kRows];
    UNROLL for (int i = 0; i < kRows; ++i) state[i] = fresh ? 0.f : stored[32 * i];

    const auto fetch = [&](Token* tile, int start) {
      const int place = start + threadIdx.x / kCopiers;
      if (place >= end) return;
      const auto copy = [&](void* to, const void* from, int bytes) {
        UNROLL for (int i = 0; i < bytes; i += 16 * kCopiers)
          if (const int at = i + threadIdx.x % kCopiers * 16; at < bytes)
            start_copy((char*)to + at, (const char*)from + at);
      };
      Token& to = tile[threadIdx.x / kCopiers];
      const Size token = runs.order[place], key = (token * key_heads + own_key) * KeyDim;
      copy(to.q, q + key, sizeof to.q);
      copy(to.k, k + key, sizeof to.k);
      copy(to.v, v + token * width + corner, sizeof to.v);
      copy(&to.rates, rates + Size(place) * heads + head, sizeof to.rates);
    };
    await_previous_kernel();
    fetch(shared.tiles[0], first);
    for (int start = first, turn = 0; start < end; start += kTile, turn ^= 1) {
      await_copies();
      __syncthreads();  // this tile is whole, and nobody still reads the other
      fetch(shared.tiles[turn ^ 1], start + kTile);
      for (int i = 0; i < lesser(kTile, end - start); ++i) {
        const Token& token = shared.tiles[turn][i];
        const float y = advance(state, token, part, token.v[column]);
        if (part == 0) out[Size(token.rates.token) * width + corner + column] = y;
      }
    }
    UNROLL for (int i = 0; i < kRows; ++i) stored[32 * i] = state[i];
  }

  static DEVICE float advance(float (&state)[kRows], const Token& token, int part, float value) {
    const Rates own = token.rates;
    Four keys[kRows / 4];
    float keyed = 0.f, queried = 0.f;
    UNROLL for (int i = 0; i < kRows / 4; ++i) {
      const Four query = token.q[part * kRows / 4 + i];
      keys[i] = token.k[part * kRows / 4 + i];
      UNROLL for (int j = 0; j < 4; ++j) {
        if (Delta) keyed = fmaf(state[4 * i + j], keys[i][j], keyed);
        queried = fmaf(state[4 * i + j], query[j], queried);
      }
    }
    const float change = own.write * (Delta ? fmaf(-own.erase, total(keyed), value) : value);
    const float y = fmaf(own.overlap, change, own.decay * total(queried));
    UNROLL for (int i = 0; i < kRows; ++i)
      state[i] = fmaf(keys[i / 4][i % 4], change, own.decay * state[i]);
    return fmaf(own.skip, value, own.read * y);
  }
};
