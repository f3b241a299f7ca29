"""Norms on a GPU: one program for each row."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float

from jaxllm.kernels.accelerator import Interpret, Ref
from jaxllm.kernels.interface import Count


def normalize(
    x: Float[Array, "rows size"],
    weight: Float[Array, " size"],
    bias: Float[Array, " size"] | None,
    eps: float,
    count: Count,
    interpret: Interpret,
) -> Float[Array, "rows size"]:
    size = x.shape[1]
    lanes = pl.next_power_of_2(size)

    def kernel(count: Ref, x: Ref, weight: Ref, bias: Ref, out: Ref) -> None:
        row, span = jnp.minimum(pl.program_id(0), x.shape[0] - 1), jnp.arange(lanes)
        inside = span < size

        def load(ref: Ref) -> Array:
            return triton.load(ref, mask=inside, other=0.0)

        y = load(x.at[row, span])
        if bias is not None:
            y = jnp.where(inside, y - y.sum() / size, 0.0)
        y = y * lax.rsqrt((y * y).sum() / size + eps) * load(weight.at[span])
        if bias is not None:
            y += load(bias.at[span])
        triton.store(out.at[row, span], jnp.where(row < count[0], y, 0.0), mask=inside)

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, jnp.float32),
        # Interpreted, a lone program is inlined, and XLA then rounds it otherwise.
        grid=(max(len(x), 2 if interpret else 1),),
        compiler_params=triton.CompilerParams(num_warps=min(max(lanes // 512, 1), 8), num_stages=1),
        interpret=interpret,
        name="norm",
    )(count[None], x, weight, bias)
