"""Reading the integers that callers give to the pure functions, as lists, arrays or tracers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxllm.errors import InputError

AnyArray = Array | np.ndarray


def is_traced(tree: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def integers(values: Any, what: str = "token ids") -> Int[AnyArray, "..."]:
    """As int32. Values on the host stay there, and are refused if the cast would change them."""
    if isinstance(values, jax.Array) or is_traced(values):
        return jnp.asarray(values, jnp.int32)
    if any(isinstance(x, str) for x in jax.tree.leaves(values)):
        raise InputError(f"expected {what}, not text: see llm.tokenizer.encode")
    try:
        given = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"expected an array of {what}, not {values!r:.40}") from None
    if (changed := (given != np.rint(given)) | (np.abs(given) >= 2**31)).any():
        raise InputError(f"{what} must be whole numbers below 2**31, not {given[changed][0]:.15g}")
    return given.astype(np.int32)


def for_each_row(values: Any, rows: int, what: str) -> Int[AnyArray, " rows"]:
    array = integers(values, what)
    if array.shape != (rows,):
        raise InputError(f"expected {what} of shape ({rows},), not {array.shape}")
    return array


def is_batch(tokens: Any) -> bool:
    if isinstance(tokens, list | tuple):
        return bool(tokens) and np.ndim(tokens[0]) > 0
    return np.ndim(tokens) > 1


def token_rows(
    tokens: Any, lengths: Any = None
) -> tuple[Int[AnyArray, "batch length"], Int[AnyArray, " batch"]]:
    """A ragged list, or an array whose rows end in any padding, as an array and its lengths."""
    if isinstance(tokens, list | tuple) and is_batch(tokens):
        rows = [integers(row) for row in tokens]
        if any(row.ndim != 1 for row in rows):
            raise InputError("each row of a batch must be a list of token ids")
        xp, room = jnp if is_traced(rows) else np, np.array([len(row) for row in rows])
        array = xp.stack([xp.pad(row, (0, max(room.max(), 1) - len(row))) for row in rows])
    else:
        array = integers(tokens)
        if array.ndim != 2 or not array.size:
            raise InputError(f"expected token ids of shape [batch, length], not {array.shape}")
        room = np.full(len(array), array.shape[1])
    lengths = for_each_row(room if lengths is None else lengths, len(array), "lengths")
    if is_traced(lengths):  # Nothing can be raised, so the row gets ids that no model accepts.
        wrong = (lengths < 0) | (lengths > room)
        return jnp.where(wrong[:, None], -1, array), jnp.where(wrong, array.shape[1], lengths)
    lengths = np.asarray(lengths)
    for row in np.flatnonzero((lengths < 0) | (lengths > room)):
        raise InputError(f"row {row} has {room[row]} tokens, so no length of {lengths[row]}")
    return array, lengths


def resized(rows: Int[AnyArray, "batch _"], length: int) -> Int[AnyArray, "batch length"]:
    """Cut or padded, so that batches of about one length share a compiled program."""
    xp = jnp if is_traced(rows) else np
    return xp.pad(xp.asarray(rows)[:, :length], [(0, 0), (0, max(length - rows.shape[1], 0))])


def packed(wanted: Array) -> tuple[Int[Array, " n"], Int[Array, " n"]]:
    """The wanted places first, in order, then -1; and where in that each place stands, or -1.

    Kernels skip padding only at the end of their tokens.
    """
    places = jnp.arange(len(wanted), dtype=jnp.int32)
    ranks = jnp.where(wanted, wanted.cumsum(dtype=jnp.int32) - 1, -1)
    order = (
        jnp.full_like(places, -1).at[ranks].set(places, mode="drop", wrap_negative_indices=False)
    )
    return order, ranks


def take(array: AnyArray, places: Int[AnyArray, "..."], fill: float) -> Array:
    """`array[places]`, with `fill` for a place of -1 or past the end."""
    return (
        jnp.asarray(array).at[places].get(mode="fill", fill_value=fill, wrap_negative_indices=False)
    )
