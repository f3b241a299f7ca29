"""Norms on a TPU: a fixed tile of rows at a time."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu
from jaxtyping import Array, Float

from jaxllm.kernels.interface import Count
from jaxllm.kernels.tpu.pallas import Interpret, Ref
from jaxllm.kernels.xla import normalized

_ROWS = 32


def normalize(
    x: Float[Array, "rows size"],
    weight: Float[Array, " size"],
    bias: Float[Array, " size"] | None,
    eps: float,
    count: Count,
    interpret: Interpret,
) -> Float[Array, "rows size"]:
    def kernel(count: Ref, x: Ref, vectors: list[Ref], out: Ref) -> None:
        rows = pl.program_id(0) * _ROWS + lax.broadcasted_iota(jnp.int32, x.shape, 0)
        y = normalized(x[...], eps, *(ref[...] for ref in vectors))
        out[...] = jnp.where(rows < count[0], y, 0.0)

    vectors = [vector[None] for vector in (weight, bias) if vector is not None]
    tile = pl.BlockSpec((_ROWS, x.shape[1]), lambda i: (i, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, jnp.float32),
        grid=(pl.cdiv(len(x), _ROWS),),
        in_specs=[pl.BlockSpec(memory_space=tpu.SMEM), tile, [pl.BlockSpec()] * len(vectors)],
        out_specs=tile,
        interpret=interpret,
        name="norm",
    )(count[None], x, vectors)
