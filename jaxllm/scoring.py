"""Log-probabilities of whole sequences: the sampler's own bits, and differentiable.

loss = lambda weights: -logprobs(model.with_params(weights), tokens).sum()
gradients = jax.grad(loss)(model.params())
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxllm.arrays import is_traced, token_rows
from jaxllm.errors import InputError
from jaxllm.kernels.differentiable import WithGradients
from jaxllm.kernels.interface import Placement
from jaxllm.kv.cache import KVCache
from jaxllm.models import decoder
from jaxllm.models.layers.ops import Hidden
from jaxllm.models.model import Model

MOST_LOGITS = 512  # tokens whose logits are held at once

Starts = Int[Array, " sequences"]


def logprobs(
    model: Model,
    tokens: Int[ArrayLike, "batch length"] | Sequence[Sequence[int]],
    lengths: Int[ArrayLike, " batch"] | Sequence[int] | None = None,
) -> Float[Array, "batch length-1"]:
    """Of each of `tokens[:, 1:]` after those before it, and 0 past a row's length.

    They equal what `generate` and `score` report. Under `jit`, where nothing can be raised, a row
    with an id outside the vocabulary is NaN. Each shape of `tokens` is compiled once.
    """
    rows, ends = checked_rows(model, tokens, lengths, unevaluated=1)
    return _logprobs(model, rows, ends) if rows.shape[1] > 1 else jnp.zeros((len(rows), 0))


@jax.jit
def _logprobs(model: Model, tokens: Array, lengths: Array) -> Array:
    tokens, real, refused = real_tokens(model, tokens, lengths)
    scores = jnp.where(real[:, 1:], of_targets(model, tokens[:, :-1], tokens[:, 1:]), 0)
    return jnp.where(refused, jnp.nan, scores)


def checked_rows(model: Model, tokens: Any, lengths: Any, unevaluated: int = 0) -> tuple[Any, Any]:
    """A batch and its lengths. The last `unevaluated` tokens of a row need no position."""
    rows, ends = token_rows(tokens, lengths)
    length, vocab_size = rows.shape[1], model.config.vocab_size
    if length - unevaluated > model.positions:
        raise InputError(
            f"rows of {length} tokens are past the model's loaded context of {model.positions}: "
            "load it with a larger context="
        )
    if not is_traced((rows, ends)):
        given = np.asarray(rows)[np.arange(length) < np.asarray(ends)[:, None]]
        if len(outside := given[(given < 0) | (given >= vocab_size)]):
            raise InputError(f"the token id {outside[0]} is outside the vocabulary of {vocab_size}")
    return rows, ends


def real_tokens(model: Model, tokens: Array, lengths: Array) -> tuple[Array, Array, Array]:
    """Ids that are safe to evaluate, which of them are real, and the rows that had a bad one."""
    real = jnp.arange(tokens.shape[1]) < lengths[:, None]
    known = (tokens >= 0) & (tokens < model.config.vocab_size)
    return jnp.where(real & known, tokens, 0), real, (real & ~known).any(1, keepdims=True)


def of_targets(
    model: Model,
    tokens: Int[Array, "rows width"],
    targets: Int[Array, "rows width"],
    starts: Starts | None = None,
) -> Float[Array, "rows width"]:
    """The log-probability that each token is followed by its target. Nothing is checked."""
    model, at, cache = whole_rows(model, len(tokens), tokens.shape[1], starts)
    x, _ = decoder.hidden_states(model, tokens.ravel(), at, cache)

    @jax.checkpoint
    def score(chunk: tuple[Hidden, Int[Array, " tokens"]]) -> Float[Array, " tokens"]:
        x, targets = chunk
        scores = model.kernels.log_softmax(decoder.logits(model, x, jnp.int32(len(x))))
        return scores[jnp.arange(len(x)), targets]

    chunks = -(-len(x) // MOST_LOGITS)
    padding = 0, -len(x) % chunks
    x = jnp.pad(x, (padding, (0, 0))).reshape(chunks, -1, x.shape[1])
    scores = lax.map(score, (x, jnp.pad(targets.ravel(), padding).reshape(chunks, -1)))
    return scores.ravel()[: tokens.size].reshape(tokens.shape)


def whole_rows(
    model: Model, rows: int, width: int, starts: Starts | None = None
) -> tuple[Model, Placement, KVCache]:
    """What `decoder.hidden_states` needs to run `rows * width` tokens afresh, with gradients.

    Each row is one sequence, unless `starts` gives the places in the flat run where they begin.
    """
    starts = jnp.arange(rows) * width if starts is None else starts
    places, columns = jnp.arange(rows * width), jnp.arange(width)
    seq = (places[:, None] >= starts).sum(1) - 1
    cells = jnp.minimum(starts[:, None] + columns, len(places) - 1)
    pos = jnp.broadcast_to(columns, cells.shape)
    at = Placement(cells, pos, seq, places - starts[seq], jnp.int32(len(places)))
    return with_gradients(model, rows), at, model.new_cache(len(starts), context=1)


def with_gradients(model: Model, rows: int) -> Model:
    cache_type = model.cache_type or model.kernels.cache_type
    return model.replace(kernels=WithGradients(model.kernels, cache_type, rows))
