"""The kernels for TPUs: products, attention and norms in Pallas, and the rest from `xla`."""

from collections.abc import Iterable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxllm.kernels.accelerator import AcceleratorKernels
from jaxllm.kernels.cells import cache_type_of
from jaxllm.kernels.interface import AttentionParams, Count, Function, Heads, Placement, Pool
from jaxllm.kernels.matrix import Matrix
from jaxllm.kernels.tpu.attention import attend, cell_shape
from jaxllm.kernels.tpu.linear import multiply, row_tiles
from jaxllm.kernels.tpu.norm import normalize
from jaxllm.kernels.tpu.pallas import Interpret
from jaxllm.kernels.xla import FUNCTIONS, only_real
from jaxllm.kernels.xla.attention import store


@dataclass(frozen=True)
class TpuKernels(AcceleratorKernels):
    platform: str = "tpu"
    interpret: Interpret = False

    @property
    def name(self) -> str:
        return "tpu"

    @property
    def revision(self) -> str:
        device = "interpreted" if self.interpret else jax.devices()[0].device_kind
        return f"2, JAX {jax.__version__}, {device}{self.replacements}"

    def cell_shape(self, kv_heads: int, head_dim: int) -> tuple[int, int]:
        return cell_shape(kv_heads * head_dim) if head_dim else (1, 0)

    def linear_sizes(self, kind: str, outputs: int, inputs: int) -> Iterable[int]:
        """A lone token takes the smallest tile, and the last step takes two of the largest."""
        tiles = row_tiles(kind, inputs)
        return 1, *tiles[1:-1], 2 * tiles[-1]

    def attention_sizes(self, heads: Heads, cache_type: str) -> Iterable[int]:
        return (256, 64, 1) if _reads(cache_type, heads.value_dim) else ()

    def linear(self, x: Array, matrix: Matrix, bounds: Array) -> Array:
        if f"{matrix.kind} weights" in self.failed:
            return super().linear(x, matrix, bounds)
        return multiply(x, matrix, bounds, self.interpret)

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
        plain = len(k) and params.sinks is None and _reads(cache_type_of(keys.dtype), v.shape[2])
        if "attention" in self.failed or not plain:
            return super().attention(q, k, v, keys, values, at, params)
        keys, values = store(k, v, keys, values, at)
        return attend(q, keys, values, k.shape[1], at, params, self.interpret), keys, values

    def norm(self, x: Array, weight: Array, bias: Array | None, eps: float, count: Count) -> Array:
        if "norms" in self.failed:
            return super().norm(x, weight, bias, eps, count)
        rows = x.reshape(-1, x.shape[-1])
        real = jnp.int32(count) * (len(rows) // len(x))
        return normalize(rows, weight, bias, eps, real, self.interpret).reshape(x.shape)

    def apply(
        self, function: Function, x: Array, factor: Array | None = None, count: Count | None = None
    ) -> Array:
        """Elementwise work needs no loop over tiles, only barriers that keep its roundings."""
        x, factor = lax.optimization_barrier((x, factor))
        y = FUNCTIONS[function](x)
        return lax.optimization_barrier(only_real(y if factor is None else y * factor, count))


def _reads(cache_type: str, value_dim: int) -> bool:
    """The vector unit has no float16."""
    return cache_type in ("f32", "bf16") and value_dim > 0 and value_dim % 2 == 0
