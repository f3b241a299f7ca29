// Compiled once for each instruction set, with INSTRUCTION_SET as the name of its table.
#include "kernels.h"

#include "attention.h"
#include "linear.h"
#include "recurrent.h"
#include "rows.h"
#include "sampling.h"
#include "score.h"

namespace jaxllm {

const Kernels INSTRUCTION_SET = {
    linear, attention, norm, apply, multiply_add, weighted_sum, convolve, recurrence,
    total, log_softmax, shortest_prefix, gumbel_argmax, score,
};

}  // namespace jaxllm
