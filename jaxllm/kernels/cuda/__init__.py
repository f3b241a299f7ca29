"""The kernels for NVIDIA GPUs, in CUDA C++ that is compiled at first use.

`portable` arithmetic sums everything in the CPU's order, and so has its bits. `fast` takes
attention and products with 8-bit or 16-bit floats to the tensor cores, and leaves the rest alone.
"""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxllm.kernels import recurrent_trials
from jaxllm.kernels.accelerator import AcceleratorKernels
from jaxllm.kernels.cpu import CpuKernels
from jaxllm.kernels.cuda import attention, layout, linear, recurrent, rows, tiles, trials
from jaxllm.kernels.cuda.driver import Card, local_card
from jaxllm.kernels.cuda.rows import weighted_sum
from jaxllm.kernels.first_use import Trial, fault
from jaxllm.kernels.interface import (
    AttentionParams,
    Count,
    Function,
    Heads,
    Inputs,
    Kernels,
    Needs,
    Panels,
    Placement,
    Pool,
    Zeros,
)
from jaxllm.kernels.interface.recurrent import QKV, Gates, Matrices, RecurrenceParams, Tails
from jaxllm.kernels.matrix import Matrix, planes_of
from jaxllm.kernels.quantized import Tensor
from jaxllm.kernels.xla import XlaKernels

SAMPLER = "the sampler"  # and the element-wise functions, which it shares with the layers
_FLUSH = {"xla_gpu_ftz": True}  # subnormals, as the CPU does
# With its loops and branches in one CUDA graph, a program never waits for the host.
_ONE_GRAPH = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,DYNAMIC_SLICE_FUSION,CUSTOM_CALL,CUBLAS,CUBLASLT,CONDITIONAL,WHILE"
    ),
    "xla_gpu_graph_min_graph_size": 1,
    "xla_gpu_enable_cub_radix_sort": False,  # a graph cannot hold it
}


@dataclass(frozen=True)
class CudaKernels(AcceleratorKernels):
    platform: str = "gpu"
    fast: bool = True
    card: Card = field(default_factory=local_card)
    loops_in_graphs: bool = True
    key_block = CpuKernels.key_block

    @property
    def name(self) -> str:
        return "gpu" if self.fast or self.failed else CpuKernels.name

    @property
    def revision(self) -> str:
        if self.name == CpuKernels.name:
            return CpuKernels.revision
        own = f"2, {'fast' if self.fast else 'portable'}, sm_{self.card.architecture}"
        return f"{own}{self.replacements} ({super().revision})" if self.failed else own

    @property
    def compiler_options(self) -> dict[str, Any]:
        return _FLUSH | _ONE_GRAPH if self.loops_in_graphs else _FLUSH

    @property
    def rows_at_once(self) -> bool:
        return SAMPLER not in self.failed

    def checked(self, needs: Needs) -> Self:
        checked = super().checked(needs)
        plain = replace(checked, loops_in_graphs=False)
        if problem := fault(Trial("graphs", trials.loop, (1,)), checked, plain, 0):
            notice = f"a loop in a CUDA graph {problem}; the host will run loops, more slowly"
            logging.getLogger("jaxllm").warning(notice)
            return plain
        return checked

    def trials(self, needs: Needs) -> Iterator[Trial]:
        yield from super().trials(needs)
        for kind in sorted({kind for kind, _, _ in needs.matrices}):
            yield Trial(f"{kind} weights", trials.experts, (40, 1), (kind,))
        yield from map(recurrent_trials.trial, sorted(needs.recurrent))
        yield Trial(SAMPLER, trials.sampler, (4, 1))

    def linear_sizes(self, kind: str, outputs: int, inputs: int) -> Iterable[int]:
        sizes = (1024, 256, 64, 16, 4, 1)
        return {tiles.choose(self.card, self.fast, kind, n, outputs): n for n in sizes}.values()

    def attention_sizes(self, heads: Heads, cache_type: str) -> Iterable[int]:
        return 128, 64, 1

    def reference(self, kernel: str) -> Kernels:
        return CpuKernels() if self._held_to_the_cpu(kernel) else XlaKernels(self.platform)

    def tolerance(self, kernel: str, cache_type: str) -> float:
        if self._held_to_the_cpu(kernel):
            return 0
        if not kernel.endswith("weights") or (self.fast and kernel == "bf16 weights"):
            return super().tolerance(kernel, cache_type)
        # xla rounds the inputs of these products to another type, or not at all.
        return 2e-3 if kernel in ("f32 weights", "f16 weights") else 2e-2

    def _held_to_the_cpu(self, kernel: str) -> bool:
        """JAX_PLATFORMS may leave JAX with no CPU to compare with."""
        platforms = jax.config.values["jax_platforms"] or "cpu"
        on_tensor_cores = self.fast and kernel.startswith(("bf16 ", "f16 ", "fp8_", "attention"))
        return "cpu" in platforms and not on_tensor_cores

    def panels(self, tensor: Tensor, zeros: Zeros = np.zeros) -> tuple[str, Panels]:
        if self._replaced(planes_of(tensor)[0]):
            return super().panels(tensor, zeros)
        return layout.panels(tensor, zeros)

    def unpack(self, matrix: Matrix) -> dict[str, Array]:
        return super().unpack(matrix if self._replaced(matrix.kind) else layout.plain(matrix))

    def repack(self, matrix: Matrix, weights: Array) -> Matrix:
        plain = super().repack(matrix, weights)
        return plain if self._replaced(matrix.kind) else layout.in_pieces(plain)

    def look_up(self, matrix: Matrix, outputs: Array, inputs: int) -> Array:
        own = super().look_up if self._replaced(matrix.kind) else layout.look_up
        return own(matrix, outputs, inputs)

    def linear(self, x: Array, matrix: Matrix, bounds: Array) -> Array:
        return self.fused_linears(x, [matrix], bounds)[0]

    def linears(self, x: Array, matrices: Sequence[Matrix], bounds: Array) -> list[Array]:
        return self.fused_linears(x, matrices, bounds)

    def fused_linears(
        self, x: Inputs, matrices: Sequence[Matrix], bounds: Array, residual: Array | None = None
    ) -> list[Array]:
        """Neighbours of one kind share their launches."""
        if self.failed:  # xla fuses nothing, and the norm or the activation may be what failed
            x = self.computed(x, bounds[-1])
        results = []
        for kind, alike in itertools.groupby(matrices, lambda matrix: matrix.kind):
            if self._replaced(kind):
                products = [XlaKernels.linear(self, x, m, bounds) for m in alike]  # type: ignore[arg-type]
                results += products if residual is None else [residual + y for y in products]
            else:
                results += linear.multiply(self.card, self.fast, x, list(alike), bounds, residual)
        return results

    def _replaced(self, kind: str) -> bool:
        return f"{kind} weights" in self.failed

    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        keys: Pool,
        values: Pool,
        at: Placement,
        params: AttentionParams,
    ) -> tuple[Array, Pool, Pool]:
        operands = q, k, v, keys, values, at, params
        if "attention" in self.failed:
            return super().attention(*operands)
        out, keys, values = attention.attend(self.card, self.fast, *operands)
        return out, keys, values

    def convolve(
        self, x: Array, weight: Array, bias: Array | None, tails: Tails, at: Placement, silu: bool
    ) -> tuple[Array, Tails]:
        if "the convolution" in self.failed:
            return super().convolve(x, weight, bias, tails, at, silu)
        return recurrent.convolve(self.card, x, weight, bias, tails, at, silu)

    def recurrence(
        self, qkv: QKV, gates: Gates, states: Matrices, at: Placement, params: RecurrenceParams
    ) -> tuple[Array, Matrices]:
        if "the recurrence" in self.failed:
            return super().recurrence(qkv, gates, states, at, params)
        return recurrent.recurrence(self.card, qkv, gates, states, at, params)

    def norm(self, x: Array, weight: Array, bias: Array | None, eps: float, count: Count) -> Array:
        if "norms" in self.failed:
            return super().norm(x, weight, bias, eps, count)
        return rows.norm(self.card, x, weight, bias, eps, jnp.int32(count))

    def apply(
        self, function: Function, x: Array, factor: Array | None = None, count: Count | None = None
    ) -> Array:
        if SAMPLER in self.failed:
            return super().apply(function, x, factor, count)
        real = None if count is None else jnp.int32(count)
        return rows.elementwise(self.card, function, real, x=x, factor=factor)

    def multiply_add(self, a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
        if SAMPLER in self.failed:
            return super().multiply_add(a, b, c)
        return rows.elementwise(self.card, "identity", x=a, factor=b, addend=c)

    def weighted_sum(self, x: Array, rows: Array, shares: Array, count: Count) -> Array:
        if SAMPLER in self.failed:
            return super().weighted_sum(x, rows, shares, count)
        return weighted_sum(self.card, x, rows, shares, jnp.int32(count))

    def divide(self, a: ArrayLike, b: ArrayLike) -> Array:
        if SAMPLER in self.failed:
            return super().divide(a, b)
        return rows.elementwise(self.card, "identity", x=a, divisor=b)

    def sqrt(self, x: Array) -> Array:
        return (
            super().sqrt(x) if SAMPLER in self.failed else rows.elementwise(self.card, "sqrt", x=x)
        )

    def total(self, x: Array) -> Array:
        if SAMPLER in self.failed:
            return super().total(x)
        return rows.total(self.card, x.astype(jnp.float32))

    def log_softmax(self, x: Array) -> Array:
        if SAMPLER in self.failed:
            return super().log_softmax(x)
        return rows.log_softmax(self.card, x.astype(jnp.float32))

    def shortest_prefix(self, scores: Array, weights: Array, target: Array) -> Array:
        if SAMPLER in self.failed:
            return super().shortest_prefix(scores, weights, target)
        operands = scores.astype(jnp.float32), weights.astype(jnp.int32), jnp.int32(target)
        return rows.shortest_prefix(self.card, *operands)

    def gumbel_argmax(self, logits: Array, key: Array) -> Array:
        if SAMPLER in self.failed:
            return super().gumbel_argmax(logits, key)
        return rows.gumbel_argmax(self.card, logits.astype(jnp.float32), key)
