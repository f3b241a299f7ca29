"""Branches that stay branches when `jax.vmap` runs a sampler on many rows at once.

`vmap` turns a `lax.cond` on a row's own setting into a select, which computes both sides always.
A branch on a value that all rows share is kept, so work that no row wants is skipped.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Int


@custom_vmap
def lowest_of_rows(value: Int[Array, ""]) -> Int[Array, ""]:
    """Under `vmap`, the lowest of all rows' values. For a row alone, its own."""
    return value


@lowest_of_rows.def_vmap
def _lowest_of_batch(size: int, batched: list[bool], values: Array) -> tuple[Array, bool]:
    return values.min(), False


@custom_vmap
def of_chosen_rows(chosen: Bool[Array, ""], new: Array, old: Array) -> Array:
    """`new` for the rows that chose a branch. A row alone did, and pays for no select."""
    return new


@of_chosen_rows.def_vmap
def _of_chosen_in_batch(size: int, batched: list[bool], *operands: Array) -> tuple:
    return jax.vmap(jnp.where, tuple(0 if x else None for x in batched))(*operands), True


def when(wanted: Bool[Array, ""] | bool, compute: Callable[[], Array], otherwise: Array) -> Array:
    """`compute() if wanted else otherwise`. If any row wants it, every row must be safe to run."""
    if isinstance(wanted, bool):
        return compute() if wanted else otherwise
    by_any_row = lowest_of_rows(jnp.where(wanted, 0, 1)) == 0
    return lax.cond(
        by_any_row, lambda: of_chosen_rows(wanted, compute(), otherwise), lambda: otherwise
    )
