// Runs every kernel on seeded inputs, with no Python, and prints a digest of each result for each
// instruction set and several thread counts. kernels.py compares them.
#include <cstdio>
#include <cstring>
#include <iterator>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "kernels.h"
#include "threads.h"

using namespace jaxllm;
using std::vector;

namespace {

std::mt19937 generator;
std::string variant;

// Built from integers, because the standard distributions differ between libraries.
vector<float> floats(int64_t n, float scale = 1) {
  vector<float> values(n);
  for (float& x : values) x = (static_cast<int32_t>(generator()) >> 8) * 0x1p-23f * scale;
  return values;
}

template <class T>
vector<T> bits(int64_t n, uint32_t kept = ~0u) {
  vector<T> values(n);
  for (T& x : values) x = static_cast<T>(generator() & kept);
  return values;
}

template <class T>
void report(const std::string& name, const T* values, size_t count) {
  uint64_t digest = 0xcbf29ce484222325;
  for (size_t i = 0; i < count * sizeof(T); ++i)
    digest = (digest ^ reinterpret_cast<const uint8_t*>(values)[i]) * 0x100000001b3;
  std::printf("%s %s %016llx\n", variant.c_str(), name.c_str(), (unsigned long long)digest);
}

// A weight's bits in `low` and `high`, the weights that share a d and a scale, and a d's bytes.
struct Sizes {
  int low, high = 0, block = 32, group = 32, factor = 2;
};
constexpr Sizes kSizes[] = {
    {32}, {16}, {16}, {8}, {4}, {4, 1}, {4, 0, 256}, {4, 1, 256}, {4, 2, 256, 16}, {4}, {4, 1},
    {2, 0, 256, 16}, {2, 1, 256, 16}, {2, 1, 256, 16, 4}, {2, 1, 256, 16, 4}, {4, 0, 256, 32, 4},
    {4, 0, 256}, {4}, {4, 0, 256}, {4, 0, 32, 32, 1}, {4, 0, 64, 16, 4}, {4, 0, 128, 16, 4},
    {4, 0, 32, 32, 4}, {4, 0, 64, 64, 4}, {8, 0, 128, 128, 4}, {8, 0, 128, 32, 4}};
static_assert(std::size(kSizes) == int(Type::fp8) + 1);

void check_linear(const Kernels& kernels, Type type, int rows, bool fast = false) {
  const int64_t inputs = 512, outputs = 230, size = 2 * 8 * kPanel * inputs;
  const Sizes sizes = kSizes[int(type)];
  const auto low = bits<uint32_t>(size * sizes.low / 32, type <= Type::bf16 ? 0xbbffbbff : ~0u);
  const auto high = bits<uint32_t>(size * sizes.high / 32);
  const int64_t factors = size / sizes.block;
  auto d = bits<uint32_t>(factors * sizes.factor / 4, sizes.factor == 1 ? 0x7f7f7f7f : 0xbbffbbff);
  if (type == Type::nvfp4div)
    for (uint32_t& divisor : d) divisor |= 0x38000000;
  const auto dmin = bits<uint16_t>(factors, 0xbbff);
  const auto scales = bits<int8_t>(size / sizes.group), mins = bits<int8_t>(scales.size());
  const bool wide = type == Type::iq4_nl || type == Type::iq4_xs;
  auto table = bits<int8_t>(16);
  for (int8_t& level : table) level /= wide ? 1 : 9;
  const int32_t bounds[] = {0, rows, rows + 1};
  const auto x = floats((rows + 1) * inputs);
  vector<float> out((rows + 1) * (outputs + 33));
  const Planes planes{low.data(), d.data(), high.data(), scales.data(), dmin.data(), mins.data()};
  Linear op{x.data(), bounds, type, table.data(), sizes.block, 2, inputs, 2,
            {{planes, out.data(), outputs}, {planes, &out[(rows + 1) * outputs], 33}}};
  op.fast = fast;
  if (rows == 2) op.before = {x.data(), nullptr, 1e-5f};
  if (rows == 7) op.before = {nullptr, nullptr, 0, true, Function::silu, x.data()};
  if (rows == 7) op.count = 1, op.residual = x.data();
  kernels.linear(op);
  const std::string name = std::to_string(int(type)) + "/" + std::to_string(rows);
  report((fast ? "fast/" : "linear/") + name, out.data(), out.size());
}

// Fills a shuffled row in one call, then takes its last token alone, which must change nothing.
void check_attention(const Kernels& kernels, Type type, int64_t head_dim, int64_t window) {
  const int64_t tokens = 600, heads = 6, kv_heads = 2, rope_dims = head_dim / 4 * 2;
  const int64_t bytes = type == Type::q8_0 ? head_dim + (head_dim + 31) / 32 * 2
                                           : head_dim * (type == Type::f32 ? 4 : 2);
  vector<char> keys(tokens * kv_heads * bytes), values(keys.size());
  vector<int32_t> cells(tokens), index(tokens), seq(tokens);
  std::iota(index.begin(), index.end(), 0);
  for (int i : index) cells[i] = i * 7 % tokens;
  const auto q = floats(tokens * heads * head_dim, 3), k = floats(tokens * kv_heads * head_dim);
  const auto v = floats(k.size()), rope = floats(tokens * rope_dims), sinks = floats(heads, 5);
  vector<float> out(q.size());
  for (int64_t first : {int64_t{0}, tokens - 1}) {
    const int64_t at = first * head_dim;
    kernels.attention({&q[at * heads], &k[at * kv_heads], &v[at * kv_heads], type, keys.data(),
                       values.data(), cells.data(), index.data(), &seq[first], &index[first],
                       rope.data(), window ? sinks.data() : nullptr, &out[at * heads],
                       tokens - first, heads, kv_heads, head_dim, tokens, rope_dims, window, 0.3f,
                       window ? 5.f : 0.f});
    report("attention/" + std::to_string(int(type)) + "/" + std::to_string(head_dim), out.data(),
           out.size());
  }
}

// Two sequences that take turns, of which one starts afresh.
void check_recurrent(const Kernels& kernels) {
  const int64_t tokens = 7, heads = 3, key_dim = 48, value_dim = 64, channels = 1103, width = 4;
  const int32_t seq[] = {1, 0, 0, 1, 0, 0, 0}, column[] = {5, 0, 1, 6, 2, 3, 4};
  const auto x = floats(tokens * channels), weight = floats((width + 1) * channels);
  auto out = floats(tokens * channels), tails = floats(2 * (width - 1) * channels);
  kernels.convolve({x.data(), weight.data(), &weight[width * channels], seq, column, out.data(),
                    tails.data(), tokens, channels, width, true});
  report("convolve", out.data(), out.size());

  const auto q = floats(tokens * 2 * key_dim), k = floats(q.size());
  const auto step = floats(tokens * heads, 4), beta = floats(step.size(), 4), bias = floats(heads);
  const float rate[] = {0.1f, 1.f, 9.f};
  const int32_t key_head[] = {1, 0, 1};
  auto states = floats(2 * heads * key_dim * value_dim);
  for (const float* gate : {beta.data(), (const float*)nullptr}) {
    kernels.recurrence({q.data(), k.data(), x.data(), step.data(), gate, bias.data(), rate,
                        bias.data(), key_head, seq, column, out.data(), states.data(), tokens,
                        heads, 2, key_dim, value_dim, 0.3f, 0.f, 3.f});
    report(gate ? "delta_rule" : "mamba", out.data(), out.size());
  }
}

void check_rows(const Kernels& kernels) {
  const int64_t size = 1003, rows = 21, n = rows * size;
  auto x = floats(n, 30), weight = floats(n), bias = floats(n), out = floats(n);
  for (const float* shift : {(float*)nullptr, bias.data()}) {
    kernels.norm({x.data(), weight.data(), shift, out.data(), rows, size, 1e-5f});
    report(shift ? "layer_norm" : "rms_norm", out.data(), n);
  }
  for (int function = 0; function <= int(Function::quick_gelu); ++function) {
    auto input = x;
    if (Function{function} == Function::log)
      for (float& value : input) value *= value;
    kernels.apply(Function{function}, input.data(), weight.data(), out.data(), n);
    report("apply/" + std::to_string(function), out.data(), n);
  }
  kernels.multiply_add(x.data(), weight.data(), bias.data(), out.data(), n);
  report("multiply_add", out.data(), n);
  const int32_t chosen[] = {20, 0, 7, 7, 3, 11};
  kernels.weighted_sum({x.data(), chosen, weight.data(), out.data(), 2, 3, size});
  report("weighted_sum", out.data(), 2 * size);
  const float total = kernels.total(x.data(), n);
  report("total", &total, 1);
  kernels.log_softmax(x.data(), out.data(), n);
  report("log_softmax", out.data(), n);
  const auto keep = std::make_unique<bool[]>(n);
  kernels.shortest_prefix(x.data(), bits<int32_t>(n, 255).data(), 5000, keep.get(), n);
  report("shortest_prefix", keep.get(), n);
  const int32_t token = kernels.gumbel_argmax(x.data(), bits<uint32_t>(2).data(), n);
  report("gumbel_argmax", &token, 1);
  kernels.score({x.data(), chosen, out.data(), keep.get(), 6, size});
  report("score", out.data(), 6);
}

}  // namespace

int main() {
  const char* names[] = {"portable", "avx2", "avx512", "avx512vnni", "neon", "i8mm"};
  FlushSubnormals mode;
  for (int set = 0; set < int(std::size(names)); ++set)
    for (int threads : {1, 5}) {
      const Kernels* kernels = find_kernels(set);
      if (!kernels) continue;
      set_threads(threads);
      generator.seed(0);
      variant = names[set] + ("/" + std::to_string(threads));
      for (int type = 0; type <= int(Type::fp8); ++type)
        for (int rows : {1, 2, 7, 37}) check_linear(*kernels, Type{type}, rows);
      for (int rows : {1, 2, 7, 37}) check_linear(*kernels, Type::bf16, rows, true);
      for (Type type : {Type::f32, Type::f16, Type::bf16, Type::q8_0})
        check_attention(*kernels, type, 64, 0), check_attention(*kernels, type, 42, 540);
      check_recurrent(*kernels);
      check_rows(*kernels);
    }
  set_threads(1);
}
