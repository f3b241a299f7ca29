// What the kernels take, and the table of them that each instruction set fills in.
#pragma once

#include <cstdint>

namespace jaxllm {

constexpr int kPanel = 32;  // outputs in a panel of weights

enum class Type : int32_t {
  f32, f16, bf16, q8_0, q4_0, q5_0, q4_k, q5_k, q6_k, q4_1, q5_1, q2_k, q3_k,
  iq1, iq2, iq3_xxs, iq3_s, iq4_nl, iq4_xs, mxfp4, nvfp4, nvfp4div, int4, uint4, int8, fp8
};

enum class Function : int32_t {
  exp, log, tanh, silu, gelu_tanh, sigmoid, softplus, relu2, gelu, quick_gelu
};

// Each plane is [matrices][panels][n][kPanel]; quantized.py gives their meaning.
struct Planes {
  const void* low;  // or the plain values
  const void* d;
  const uint32_t* high;
  const int8_t* scales;
  const uint16_t* dmin;
  const int8_t* mins;
};

struct Product {
  Planes weights;
  float* out;  // [rows][outputs]
  int64_t outputs;
};

// What happens to a product's x first: a norm, or `function(x) * factor`, or nothing.
struct Before {
  const float *norm_weight, *norm_bias;
  float eps;
  bool activated;
  Function function;
  const float* factor;  // like x, or null
};

// Several products of one input, with weights of one type.
struct Linear {
  static constexpr int kMostProducts = 3;

  const float* x;         // [rows][inputs]
  const int32_t* bounds;  // matrix m multiplies rows bounds[m] to bounds[m + 1]
  Type type;
  const int8_t* table;  // 16 levels, for the types that have one
  int64_t block;        // inputs that share a factor
  int64_t matrices, inputs, count;
  Product products[kMostProducts];
  Before before;
  const float* residual;  // to add to a lone product, or null
  bool fast;              // bf16 weights round their inputs to bf16
  int32_t panel_bytes[6];  // in each plane; only for reading ahead
};

struct Attention {
  const float* q;              // [tokens][heads][head_dim], before rotation
  const float *k, *v;          // [tokens][kv_heads][head_dim], or null to write nothing
  Type type;                   // of the cache
  void *keys, *values;         // [cells][kv_heads], each a head as cells.h stores it
  const int32_t *cells, *pos;  // [sequences][context]
  const int32_t *seq, *index;  // [tokens]: each token's row, and its place in that row
  const float* rope;           // [positions][rope_dims]: cosines, then sines
  const float* sinks;          // [heads], or null
  float* out;                  // like q
  int64_t tokens, heads, kv_heads, head_dim, context, rope_dims, window;
  float scale, cap;  // a window or cap of 0 means none
};

// Each sequence's tokens come in order, and the one in column 0 finds a state of zeros.
struct Convolution {
  const float* x;               // [tokens][channels]
  const float *weight, *bias;   // [width][channels], and [channels] or null
  const int32_t *seq, *column;  // [tokens]
  float *out, *tails;           // like x, and [sequences][width - 1][channels]
  int64_t tokens, channels, width;
  bool silu;
};

// The gated delta rule if there is a beta, else Mamba-2. See interface/recurrent.py.
struct Recurrence {
  const float *q, *k;                    // [tokens][key_heads][key_dim]
  const float* v;                        // [tokens][heads][value_dim]
  const float *step, *beta;              // [tokens][heads]
  const float *step_bias, *rate, *skip;  // [heads]
  const int32_t* key_head;               // [heads]
  const int32_t *seq, *column;           // [tokens]
  float *out, *states;                   // like v, and [sequences][heads][panels][key_dim][kPanel]
  int64_t tokens, heads, key_heads, key_dim, value_dim;
  float scale, least_step, most_step;
};

struct Norm {
  const float *x, *weight, *bias;  // with a bias it is a layer norm, without one an RMS norm
  float* out;
  int64_t rows, size;
  float eps;
};

struct WeightedSum {
  const float* x;       // [rows][size]
  const int32_t* rows;  // [tokens][terms]
  const float* shares;  // like rows
  float* out;           // [tokens][size]
  int64_t tokens, terms, size;
};

struct Score {
  const float* logits;    // [rows][size]
  const int32_t* tokens;  // [rows]; a row of -1 is skipped
  float* logprobs;        // [rows]
  bool* best;             // [rows]: whether the token is the first of the highest
  int64_t rows, size;
};

struct Kernels {
  void (*linear)(const Linear&);
  void (*attention)(const Attention&);
  void (*norm)(const Norm&);
  // out = function(x) * factor, where factor may be null.
  void (*apply)(Function, const float* x, const float* factor, float* out, int64_t n);
  void (*multiply_add)(const float* a, const float* b, const float* c, float* out, int64_t n);
  void (*weighted_sum)(const WeightedSum&);
  void (*convolve)(const Convolution&);
  void (*recurrence)(const Recurrence&);
  float (*total)(const float* x, int64_t n);
  void (*log_softmax)(const float* x, float* out, int64_t n);
  void (*shortest_prefix)(const float* scores, const int32_t* weights, int32_t target, bool* keep,
                          int64_t n);
  int32_t (*gumbel_argmax)(const float* logits, const uint32_t* key, int64_t n);
  void (*score)(const Score&);
};

extern const Kernels portable, avx2, avx512, avx512vnni, neon, i8mm;

// In the order of INSTRUCTION_SETS in library.py; null where this CPU cannot run the set.
const Kernels* find_kernels(int32_t instruction_set);

}  // namespace jaxllm
