"""The one decoder: an embedding, a loop over the layers, and a head.

Tokens lie in one flat run, whatever sequences they belong to. Only the mixers know more.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllm.kernels.interface import Count, Heads, LayerKernels, Placement
from jaxllm.kv.cache import KVCache
from jaxllm.models.config import Layer
from jaxllm.models.layers.ops import Hidden, LayerWeights, MixerOps, Ops
from jaxllm.models.model import Model


def hidden_states(
    model: Model, tokens: Int[Array, " tokens"], at: Placement, cache: KVCache
) -> tuple[Hidden, KVCache]:
    """Runs every layer on tokens that the cache's rows already list."""
    config, kernels = model.config, model.kernels
    x = kernels.look_up(model.embedding.weight, tokens, config.hidden_size)
    if config.embedding_scale != 1:
        x = kernels.multiply_add(x, config.embedding_scale, 0.0)
    if model.position_embedding:
        pos = at.pos[at.seq, at.column]
        x += kernels.look_up(model.position_embedding.weight, pos, config.hidden_size)

    ropes = dict(zip(config.ropes, model.ropes, strict=True))
    pools, states = list(zip(cache.keys, cache.values, strict=True)), list(cache.states)
    for layer, weights in zip(config.layers, model.layers, strict=True):
        # Each layer takes its state from the front of a queue, and puts the new one at the back.
        queue: list[Any] = pools if isinstance(layer.mixer.state, Heads) else states
        static = layer, kernels, config.norm_eps
        x, state = _layer(*static, weights, ropes[layer.mixer.rope], at, x, queue.pop(0))
        queue.append(state)
    keys, values = tuple(k for k, _ in pools), tuple(v for _, v in pools)
    return x, cache.replace(keys=keys, values=values, states=tuple(states))


def logits(model: Model, x: Hidden, count: Count) -> Float[Array, "tokens vocab"]:
    ops = Ops(model.kernels, model.config.norm_eps, jnp.stack([0, count]))
    scores = ops.linear(ops.normed(x, model.final_norm), model.head or model.embedding)
    if cap := model.config.logit_cap:
        return ops.activate("tanh", scores * (1 / cap), jnp.full_like(scores, cap))
    return scores


# Jitted so that equal layers are traced once.
@partial(jax.jit, static_argnums=(0, 1, 2))
def _layer(
    layer: Layer,
    kernels: LayerKernels,
    norm_eps: float,
    weights: LayerWeights,
    rope: Float[Array, "positions rope_dims"],
    at: Placement,
    x: Hidden,
    state: Any,
) -> tuple[Hidden, Any]:
    ops = MixerOps(kernels, norm_eps, jnp.stack([0, at.real]), at, rope)
    with jax.named_scope(type(layer.mixer).__name__.lower()):
        y, state = layer.mixer.apply(ops, weights, ops.normed(x, weights["attention_norm"]), state)
        x = ops.add(x, y, weights.get("attention_post_norm"))
    with jax.named_scope(type(layer.ffn).__name__.lower()):
        y = layer.ffn.apply(ops, weights, ops.normed(x, weights["mlp_norm"]))
        x = ops.add(x, y, weights.get("mlp_post_norm"))
    return x, state
