"""The kernels as one would write them with no care for exactness, to measure what that care costs.

XLA sees whole arrays and fuses as it likes, so a token's bits depend on its neighbours.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxllm.kernels.interface import (
    AttentionParams,
    Count,
    Function,
    Panels,
    Placement,
    Pool,
    Zeros,
)
from jaxllm.kernels.matrix import Matrix, expand, planes_of, product
from jaxllm.kernels.quantized import Tensor
from jaxllm.kernels.xla import FUNCTIONS, XlaKernels, normalized, only_real
from jaxllm.kernels.xla import attention as xla_attention

_QUERIES = 512
_KEYS = 4096


@dataclass(frozen=True)
class InexactKernels(XlaKernels):
    @property
    def name(self) -> str:
        return "inexact"

    def panels(self, tensor: Tensor, zeros: Zeros = np.zeros) -> tuple[str, Panels]:
        """Panels of one output, which is the plain matrix that vendors' libraries expect."""
        kind, planes = planes_of(tensor)
        stored = {name: x.view(self._stored_type(x.dtype)) for name, x in planes.items()}
        return kind, {name: np.array(plane)[..., None] for name, plane in stored.items()}

    def linear(self, x: Array, matrix: Matrix, bounds: Array) -> Array:
        dtype = self._operand_type(matrix.kind)
        planes = {name: plane[..., 0].mT for name, plane in matrix.planes.items()}
        weights = jax.vmap(lambda planes: expand(matrix.kind, planes))(planes).astype(dtype)
        if len(weights) == 1:
            y = product(x.astype(dtype), weights[0])
        else:
            run = jnp.roll(x, -bounds[0], 0).astype(dtype)
            precision = "highest" if dtype == jnp.float32 else None
            y = lax.ragged_dot(run, weights, jnp.diff(bounds), precision, jnp.float32)
            y = jnp.roll(y, bounds[0], 0)
        rows = jnp.arange(len(x))[:, None]
        return jnp.where((rows >= bounds[0]) & (rows < bounds[-1]), y[:, : matrix.outputs], 0)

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
        keys, values = xla_attention.store(k, v, keys, values, at)
        (sequences, context), kv_heads = at.cells.shape, k.shape[1]
        narrow = self.platform != "cpu" and keys.dtype in (jnp.float16, jnp.bfloat16)
        dtype = keys.dtype if narrow else jnp.float32
        tiling = xla_attention.Tiling(min(len(q), _QUERIES), min(context, _KEYS), dtype, False)
        if len(q) > sequences:
            return xla_attention.attend(q, keys, values, kv_heads, at, params, tiling), keys, values

        def decode(q: Array, seq: Array, newest: Array) -> Array:
            operands = q[None], seq, newest[None], keys, values, kv_heads, at, params, tiling
            return xla_attention.attend_tile(*operands)[0]

        columns = only_real(at.column, at.real)
        return only_real(jax.vmap(decode)(q, at.seq, columns), at.real), keys, values

    def norm(self, x: Array, weight: Array, bias: Array | None, eps: float, count: Count) -> Array:
        return only_real(normalized(x, eps, weight, bias), count)

    def apply(
        self, function: Function, x: Array, factor: Array | None = None, count: Count | None = None
    ) -> Array:
        return only_real(FUNCTIONS[function](x) * (1.0 if factor is None else factor), count)

    def multiply_add(self, a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
        return jnp.asarray(a, jnp.float32) * b + c

    def _by_rows(self, compute: Callable[[Array], Array], x: Array) -> Array:
        return compute(x)
