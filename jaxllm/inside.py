"""What the model computes on the way to its logits."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Shaped

from jaxllm.errors import InputError
from jaxllm.models import decoder, points
from jaxllm.models.model import Model
from jaxllm.scoring import checked_rows, real_tokens, whole_rows, with_gradients


def activations(
    model: Model,
    tokens: Int[ArrayLike, "batch length"] | Sequence[Sequence[int]],
    names: str | Sequence[str],
    lengths: Int[ArrayLike, " batch"] | Sequence[int] | None = None,
) -> dict[str, Shaped[Array, "batch length _"]]:
    """The values at some of `model.points`, given by name or by a pattern. It is differentiable.

    They are the bits that `generate` computes, after any edit. Past a row's length they are 0, and
    -1 for experts. Under `jit`, a row with an id outside the vocabulary is NaN.

    >>> seen = jaxllm.activations(model, [[5, 6, 7], [8]], ["embedding", "layers.*.residual"])
    >>> seen["layers.1.residual"].shape == (2, 3, model.config.hidden_size)
    True
    """
    wanted = points.matching(model.points, [names] if isinstance(names, str) else names, "read")
    seen = _activations(model, *checked_rows(model, tokens, lengths), tuple(wanted))
    return {name: seen[name] for name in wanted}  # `jit` sorts them, and so layer 10 before 2


@partial(jax.jit, static_argnums=3)
def _activations(model: Model, tokens: Array, lengths: Array, names: tuple[str, ...]) -> dict:
    tokens, real, refused = real_tokens(model, tokens, lengths)
    model, at, cache = whole_rows(model, len(tokens), tokens.shape[1])
    _, _, seen = decoder.forward(model, tokens.ravel(), at, cache, watched=names)

    def by_row(x: Array) -> Array:
        padding, failure = (0, jnp.nan) if x.dtype == jnp.float32 else (-1, -1)
        x = jnp.where(real[..., None], x.reshape(*tokens.shape, -1), padding)
        return jnp.where(refused[..., None], failure, x)

    return jax.tree.map(by_row, seen)


@jax.jit
def unembed(model: Model, x: Float[ArrayLike, "*tokens hidden"]) -> Float[Array, "*tokens vocab"]:
    """The logits that the final norm and the head make of a residual stream, from any layer.

    >>> x = jaxllm.activations(model, [[5, 6]], "layers.1.residual")["layers.1.residual"]
    >>> _, out = jaxllm.prefill(model, model.new_cache(), [5, 6])
    >>> bool((jaxllm.unembed(model, x[0, -1]) == out.logits).all())
    True
    """
    x, hidden = jnp.asarray(x, jnp.float32), model.config.hidden_size
    if x.shape[-1:] != (hidden,):
        raise InputError(f"unembed takes a stream of shape [..., {hidden}], not {x.shape}")
    flat = x.reshape(-1, hidden)
    logits = decoder.logits(with_gradients(model, 1), flat, jnp.int32(len(flat)))
    return logits.reshape(*x.shape[:-1], -1)
