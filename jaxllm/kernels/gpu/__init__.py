"""The kernels for GPUs, in Pallas on Triton.

JAX has deprecated that lowering in favour of Mosaic GPU. Triton stays for now because one kernel
serves every card from Ampere on, and because it can gather scattered cells; Mosaic GPU needs a
kernel for each generation. Where it no longer compiles, the first-use check falls back on `xla`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxllm.kernels.accelerator import AcceleratorKernels, fenced
from jaxllm.kernels.gpu.attention import attend
from jaxllm.kernels.gpu.linear import multiply
from jaxllm.kernels.gpu.norm import normalize

_TILE = 1 << 14  # numbers in a tile of short rows


@dataclass(frozen=True)
class GpuKernels(AcceleratorKernels):
    """No kernel has a loop of hidden length, as `xla`'s do: a GPU asks the host at every turn."""

    platform: str = "gpu"

    pool_types = ("float32", "float16", "bfloat16")
    _multiply = staticmethod(multiply)
    _attend = staticmethod(attend)
    _normalize = staticmethod(normalize)

    def multiply_add(self, a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
        operands = jnp.broadcast_arrays(*(jnp.asarray(x, jnp.float32) for x in (a, b, c)))
        return fenced(lambda a, b, c: a * b + c, *operands)

    def _by_rows(self, compute: Callable[[Array], Array], x: Array) -> Array:
        size = x.shape[-1]
        rows, tile = x.reshape(-1, size), max(_TILE // size, 1)
        tiles = jnp.pad(rows, [(0, -len(rows) % tile), (0, 0)]).reshape(-1, tile, size)
        out = lax.map(lambda tile: fenced(compute, tile), tiles)
        return out.reshape(-1, size)[: len(rows)].reshape(x.shape)
