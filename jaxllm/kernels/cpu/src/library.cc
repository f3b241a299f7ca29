// What Python sees: XLA handlers that unwrap buffers, and a few plain C functions.
// Shapes and types are checked in Python, where the calls are traced.
#include <algorithm>
#include <cstring>
#include <new>

#include "kernels.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace jaxllm {
namespace {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<ffi::AnyBuffer>;

template <class T = float>
T* data(const Buffer& buffer) {
  return buffer.element_count() ? static_cast<T*>(buffer.untyped_data()) : nullptr;
}
int64_t dim(const Buffer& buffer, int axis) { return buffer.dimensions()[axis]; }
int64_t size(const Buffer& buffer) { return buffer.element_count(); }

// Zeroes the rows past `live`, which are padding, and returns the number of values before them.
int64_t clear_padding(const Buffer& out, int64_t live) {
  const int64_t used = live * (size(out) / dim(out, 0));
  std::fill(data(out) + used, data(out) + size(out), 0.f);
  return used;
}

template <class Body>
ffi::Error with_kernels(int32_t instruction_set, const Body& body) {
  const Kernels* kernels = find_kernels(instruction_set);
  if (!kernels) return ffi::Error::InvalidArgument("this CPU lacks the instruction set");
  FlushSubnormals mode;
  try {
    body(*kernels);
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "out of memory");
  }
  return ffi::Error::Success();
}

// Each product has a result, and those planes whose bits are set in `present`.
// A `function` of -1 is none.
ffi::Error linear(int32_t isa, int32_t type, int32_t present, int32_t block, int32_t fast,
                  int32_t function, float eps, Buffer x, Buffer norm_weight, Buffer norm_bias,
                  Buffer factor, Buffer residual, Buffer bounds, Buffer table,
                  ffi::RemainingArgs planes, ffi::RemainingRets results) {
  return with_kernels(isa, [&](const Kernels& kernels) {
    Linear op{data(x), data<int32_t>(bounds), Type{type}, data<int8_t>(table), block,
              size(bounds) - 1, dim(x, 1)};
    op.before = {data(norm_weight), data(norm_bias), eps, function >= 0, Function{function},
                 data(factor)};
    op.residual = data(residual), op.fast = fast;
    for (size_t next = 0; op.count < int64_t(results.size()); ++op.count) {
      const auto plane = [&](int bit) -> const void* {
        if (!(present >> bit & 1)) return nullptr;
        const Buffer stack = *planes.get<Buffer>(next++);
        op.panel_bytes[bit] = dim(stack, 2) * kPanel * ffi::ByteWidth(stack.element_type());
        return stack.untyped_data();
      };
      const Buffer out = **results.get<Buffer>(op.count);
      const int64_t used = clear_padding(out, op.bounds[op.matrices]);
      if (op.residual) std::copy(op.residual + used, op.residual + size(out), data(out) + used);
      op.products[op.count] = {{plane(0), plane(1), (const uint32_t*)plane(2),
                                (const int8_t*)plane(3), (const uint16_t*)plane(4),
                                (const int8_t*)plane(5)},
                               data(out), dim(out, 1)};
    }
    kernels.linear(op);
  });
}

// The pools are written in place: the results after the first are their own memory.
ffi::Error attention(int32_t isa, int32_t type, int32_t window, float scale, float cap, Buffer q,
                     Buffer k, Buffer v, Buffer keys, Buffer values, Buffer cells, Buffer pos,
                     Buffer seq, Buffer index, Buffer count, Buffer rope, Buffer sinks,
                     ffi::RemainingRets results) {
  return with_kernels(isa, [&](const Kernels& kernels) {
    const Buffer out = **results.get<Buffer>(0);
    clear_padding(out, *data<int32_t>(count));
    kernels.attention({data(q), data(k), data(v), Type{type}, data<void>(keys),
                       data<void>(size(values) ? values : keys), data<int32_t>(cells),
                       data<int32_t>(pos), data<int32_t>(seq), data<int32_t>(index), data(rope),
                       data(sinks), data(out), *data<int32_t>(count), dim(q, 1), dim(k, 1),
                       dim(q, 2), dim(cells, 1), dim(rope, 1), window, scale, cap});
  });
}

// The new tails, and the new states below, are the old ones' own memory.
ffi::Error convolve(int32_t isa, int32_t silu, Buffer, Buffer x, Buffer weight, Buffer bias,
                    Buffer seq, Buffer column, Buffer count, Result out, Result tails) {
  return with_kernels(isa, [&](const Kernels& kernels) {
    clear_padding(*out, *data<int32_t>(count));
    kernels.convolve({data(x), data(weight), data(bias), data<int32_t>(seq), data<int32_t>(column),
                      data(*out), data(*tails), *data<int32_t>(count), dim(x, 1), dim(weight, 0),
                      silu != 0});
  });
}

ffi::Error recurrence(int32_t isa, float scale, float least_step, float most_step, Buffer, Buffer q,
                      Buffer k, Buffer v, Buffer step, Buffer beta, Buffer step_bias, Buffer rate,
                      Buffer skip, Buffer key_head, Buffer seq, Buffer column, Buffer count,
                      Result out, Result states) {
  return with_kernels(isa, [&](const Kernels& kernels) {
    clear_padding(*out, *data<int32_t>(count));
    kernels.recurrence({data(q), data(k), data(v), data(step), data(beta), data(step_bias),
                        data(rate), data(skip), data<int32_t>(key_head), data<int32_t>(seq),
                        data<int32_t>(column), data(*out), data(*states), *data<int32_t>(count),
                        dim(v, 1), dim(k, 1), dim(k, 2), dim(v, 2), scale, least_step, most_step});
  });
}

ffi::Error norm(int32_t isa, float eps, Buffer x, Buffer weight, Buffer bias, Buffer count,
                Result out) {
  return with_kernels(isa, [&](const Kernels& kernels) {
    const int64_t rows = clear_padding(*out, *data<int32_t>(count)) / size(weight);
    kernels.norm({data(x), data(weight), data(bias), data(*out), rows, size(weight), eps});
  });
}

ffi::Error apply(int32_t isa, int32_t function, Buffer x, Buffer factor, Buffer count, Result out) {
  return with_kernels(isa, [&](const Kernels& kernels) {
    const int64_t used = clear_padding(*out, *data<int32_t>(count));
    kernels.apply(Function{function}, data(x), data(factor), data(*out), used);
  });
}

ffi::Error multiply_add(int32_t isa, Buffer a, Buffer b, Buffer c, Result out) {
  return with_kernels(isa, [&](const Kernels& kernels) {
    kernels.multiply_add(data(a), data(b), data(c), data(*out), size(a));
  });
}

ffi::Error weighted_sum(int32_t isa, Buffer x, Buffer rows, Buffer shares, Buffer count,
                        Result out) {
  return with_kernels(isa, [&](const Kernels& kernels) {
    clear_padding(*out, *data<int32_t>(count));
    kernels.weighted_sum({data(x), data<int32_t>(rows), data(shares), data(*out),
                          *data<int32_t>(count), dim(rows, 1), dim(x, 1)});
  });
}

ffi::Error total(int32_t isa, Buffer x, Result out) {
  return with_kernels(isa, [&](const Kernels& kernels) {
    *data(*out) = kernels.total(data(x), size(x));
  });
}

ffi::Error log_softmax(int32_t isa, Buffer x, Result out) {
  return with_kernels(isa, [&](const Kernels& kernels) {
    const int64_t width = x.dimensions().back();
    for (int64_t i = 0; i < size(x); i += width)
      kernels.log_softmax(data(x) + i, data(*out) + i, width);
  });
}

ffi::Error shortest_prefix(int32_t isa, Buffer scores, Buffer weights, Buffer target, Result keep) {
  return with_kernels(isa, [&](const Kernels& kernels) {
    kernels.shortest_prefix(data(scores), data<int32_t>(weights), *data<int32_t>(target),
                            data<bool>(*keep), size(scores));
  });
}

ffi::Error gumbel_argmax(int32_t isa, Buffer logits, Buffer key, Result token) {
  return with_kernels(isa, [&](const Kernels& kernels) {
    *data<int32_t>(*token) = kernels.gumbel_argmax(data(logits), data<uint32_t>(key), size(logits));
  });
}

ffi::Error score(int32_t isa, Buffer logits, Buffer tokens, Result logprobs, Result best) {
  return with_kernels(isa, [&](const Kernels& kernels) {
    kernels.score({data(logits), data<int32_t>(tokens), data(*logprobs), data<bool>(*best),
                   dim(logits, 0), dim(logits, 1)});
  });
}

// Outputs of -1 means any number.
template <int Inputs, int Outputs, class Binding, class Function>
const auto* finish(Binding&& binding, Function function) {
  if constexpr (Inputs > 0) {
    return finish<Inputs - 1, Outputs>(std::move(binding).template Arg<Buffer>(), function);
  } else if constexpr (Outputs > 0) {
    return finish<0, Outputs - 1>(std::move(binding).template Ret<Buffer>(), function);
  } else if constexpr (Outputs < 0) {
    return finish<0, 0>(std::move(binding).RemainingRets(), function);
  } else {
    return std::move(binding).To(function).release();
  }
}

template <class T>
void pack_panels(const T* rows, T* panels, int64_t outputs, int64_t n) {
  parallel_for((outputs + kPanel - 1) / kPanel, [&](int64_t panel) {
    const int64_t first = panel * kPanel, width = std::min<int64_t>(kPanel, outputs - first);
    for (int64_t k = 0; k < n; ++k)
      for (int64_t lane = 0; lane < width; ++lane)
        panels[first * n + k * kPanel + lane] = rows[(first + lane) * n + k];
  });
}

}  // namespace

#define HANDLER(name, inputs, outputs, attributes)                                         \
  EXPORT XLA_FFI_Error* jaxllm_##name(XLA_FFI_CallFrame* frame) {                          \
    static const auto* handler =                                                           \
        finish<inputs, outputs>(ffi::Ffi::Bind().Attr<int32_t>("isa") attributes, name);   \
    return handler->Call(frame);                                                           \
  }

HANDLER(linear, 0, 0,
        .Attr<int32_t>("type").Attr<int32_t>("present").Attr<int32_t>("block")
        .Attr<int32_t>("fast").Attr<int32_t>("function").Attr<float>("eps")
        .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
        .Arg<Buffer>().Arg<Buffer>().RemainingArgs().RemainingRets())
HANDLER(attention, 12, -1,
        .Attr<int32_t>("type").Attr<int32_t>("window").Attr<float>("scale").Attr<float>("cap"))
HANDLER(convolve, 7, 2, .Attr<int32_t>("silu"))
HANDLER(recurrence, 13, 2, .Attr<float>("scale").Attr<float>("least_step").Attr<float>("most_step"))
HANDLER(norm, 4, 1, .Attr<float>("eps"))
HANDLER(apply, 3, 1, .Attr<int32_t>("function"))
HANDLER(multiply_add, 3, 1, )
HANDLER(weighted_sum, 4, 1, )
HANDLER(total, 1, 1, )
HANDLER(log_softmax, 1, 1, )
HANDLER(shortest_prefix, 3, 1, )
HANDLER(gumbel_argmax, 2, 1, )
HANDLER(score, 2, 2, )

EXPORT int jaxllm_supports(int instruction_set) { return find_kernels(instruction_set) != nullptr; }

EXPORT void jaxllm_set_threads(int count) { set_threads(count); }

// Turns rows [outputs][n] into zeroed panels [panels][n][kPanel].
EXPORT void jaxllm_pack(const void* rows, void* panels, int64_t outputs, int64_t n, int bytes) {
  if (bytes == 1) pack_panels((const uint8_t*)rows, (uint8_t*)panels, outputs, n);
  if (bytes == 2) pack_panels((const uint16_t*)rows, (uint16_t*)panels, outputs, n);
  if (bytes == 4) pack_panels((const uint32_t*)rows, (uint32_t*)panels, outputs, n);
}

}  // namespace jaxllm
