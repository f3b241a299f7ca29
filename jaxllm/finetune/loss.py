"""The decoder as a function that JAX can differentiate."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from jaxllm.finetune.examples import Packed
from jaxllm.kernels.interface import AttentionParams, Panels, Placement, Zeros
from jaxllm.kernels.matrix import Matrix, expand, planes_of
from jaxllm.kernels.quantized import Tensor
from jaxllm.kernels.xla.attention import rotate
from jaxllm.kernels.xla.inexact import InexactKernels
from jaxllm.models import decoder
from jaxllm.models.model import Model


@dataclass(frozen=True)
class DifferentiableKernels(InexactKernels):
    """The exact kernels will not do: no gradient passes back through a loop of unknown length."""

    name = "training"
    revision = "1"

    def panels(self, tensor: Tensor, zeros: Zeros = np.zeros) -> tuple[str, Panels]:
        """Just one. The adapter's matrices come here as tracers."""
        kind, planes = planes_of(tensor)
        return kind, {name: plane.swapaxes(1, 2)[:, None] for name, plane in planes.items()}

    def linear(self, x: Array, matrix: Matrix, bounds: Array) -> Array:
        return _product(x, matrix, bounds)

    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        keys: Array,
        values: Array,
        at: Placement,
        params: AttentionParams,
    ) -> tuple[Array, Array, Array]:
        """Serves only a run of whole examples, whose keys and values stand in for the pools."""
        keys, values = (k, v) if len(k) else (keys, values)
        return _attention(q, keys, values if values.size else keys, at.column, params), keys, values


def total_loss(model: Model, run: Packed) -> Float[Array, ""]:
    """The cross entropy, summed over the run's learned tokens."""
    tokens, pos, targets, learned = map(jnp.asarray, run)
    row = jnp.arange(len(tokens))[None]  # which each example walks from its start
    at = Placement(row, row, jnp.zeros_like(pos), pos, jnp.int32(len(tokens)))
    x, _ = decoder.hidden_states(model, tokens, at, model.new_cache(context=1))
    logits = decoder.logits(model, x, at.real)
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).sum(where=learned)


@jax.checkpoint  # or every matrix would be kept in float32 until the backward pass
def _product(x: Array, matrix: Matrix, bounds: Array) -> Array:
    stack = {name: plane[:, 0] for name, plane in matrix.planes.items()}
    weights = jax.vmap(partial(expand, matrix.kind))(stack).astype(jnp.float32)
    return x @ weights[0] if len(weights) == 1 else lax.ragged_dot(x, weights, jnp.diff(bounds))


def _attention(
    q: Float[Array, "tokens heads head_dim"],
    k: Float[Array, "tokens kv_heads head_dim"],
    v: Float[Array, "tokens kv_heads head_dim"],
    pos: Int[Array, " tokens"],
    params: AttentionParams,
) -> Float[Array, "tokens heads head_dim"]:
    """A token looks back as far as its position, so only into its own example."""

    @jax.checkpoint  # the scores grow with the square of the length
    def attend(q: Array, k: Array, v: Array) -> Array:
        back = jnp.arange(len(q))[:, None] - jnp.arange(len(q))
        seen = (back >= 0) & (back <= pos[:, None]) & (back < (params.window or len(q)))
        grouped = rotate(q, params.rope[pos]).reshape(*k.shape[:2], -1, q.shape[-1])
        scores = jnp.einsum("qhgd,khd->hgqk", grouped, rotate(k, params.rope[pos])) * params.scale
        if params.cap:
            scores = jnp.tanh(scores / params.cap) * params.cap
        scores = jnp.where(seen, scores, -jnp.inf)
        shares = jax.nn.softmax(scores, where=seen)
        if params.sinks is not None:
            sinks = params.sinks.reshape(*scores.shape[:2], 1, 1)
            shares *= jax.nn.sigmoid(jax.nn.logsumexp(scores, -1, keepdims=True) - sinks)
        return jnp.einsum("hgqk,khd->qhgd", shares, v).reshape(q.shape)

    return attend(q, k, v)
