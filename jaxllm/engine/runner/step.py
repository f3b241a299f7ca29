"""The engine's step: the pure `step`, but with cells that the host has chosen and checked."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllm.kv.paged import Entries, PagedCache
from jaxllm.models import decoder, mtp
from jaxllm.models.decoder import Seen
from jaxllm.models.model import Model
from jaxllm.steps import Batch


def paged_step(
    model: Model,
    cache: PagedCache,
    batch: Batch,
    entries: Entries,
    before: Float[Array, "tokens hidden"] | None = None,
    watched: tuple[str, ...] = (),
) -> tuple[PagedCache, Float[Array, "outputs vocab"], Seen]:
    """A multi-token prediction head also takes the hidden state from `before` each token."""
    tokens, seq, outputs = map(jnp.asarray, batch)
    cache = cache.listing(seq, entries)
    at, window_at = cache.placements(seq, entries[0])
    if before is None:
        wanted = outputs if cache.hidden is None else None
        x, cache, seen = decoder.forward(model, tokens, at, cache, window_at, wanted, watched)
    else:
        (x, cache), seen = mtp.hidden_states(model, tokens, before, at, cache), {}
    if cache.hidden is not None:
        cells = jnp.where(seq >= 0, at.cells[seq, at.column], len(cache.hidden))
        normed = mtp.normed(model, x, at.real).astype(cache.hidden.dtype)
        x, cache = x[outputs], cache.replace(hidden=cache.hidden.at[cells].set(normed, mode="drop"))
    return cache, decoder.logits(model, x, (outputs >= 0).sum(dtype=jnp.int32), seq[outputs]), seen


def step_into(
    spent: Float[Array, "outputs vocab"], watched: tuple[str, ...], *arguments: Any
) -> tuple[PagedCache, Float[Array, "outputs vocab"], Seen]:
    """`paged_step`, whose logits take the memory of `spent` if that is donated."""
    return paged_step(*arguments, watched=watched)  # type: ignore[misc]
