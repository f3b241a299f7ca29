"""The one decoder. Families differ only in their `ModelConfig`.

Tokens lie in one flat run, whatever sequences they belong to; the first `count` are real. Only
attention knows more, and it is passed in, with whatever state it keeps for each layer.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxllm.kernels import Kernels
from jaxllm.kernels.interface import AttentionParams, Count
from jaxllm.models.config import LayerConfig, ModelConfig
from jaxllm.models.model import Block, Model, Weights, distinct_ropes

Hidden = Float[Array, "tokens hidden"]
# (kernels, q, k, v, the layer's state, what all layers share, params) -> (output, new state)
Attention = Callable[[Kernels, Array, Array, Array, Any, Any, AttentionParams], tuple[Array, Any]]


class _Ops(NamedTuple):
    """The kernels, bound to one model and one run of tokens."""

    config: ModelConfig
    kernels: Kernels
    real: Count

    def linear(self, x: Array, weights: Weights, bounds: Array | None = None) -> Array:
        return self.linears(x, [weights], bounds)[0]

    def linears(self, x: Array, several: list[Weights], bounds: Array | None = None) -> list[Array]:
        if bounds is None:
            bounds = jnp.stack([jnp.int32(0), self.real])

        def finish(y: Array, weights: Weights) -> Array:
            if weights.adapter:
                down, up = weights.adapter
                y += self.kernels.linear(self.kernels.linear(x, down, bounds), up, bounds)
            return y if weights.bias is None else y + weights.bias

        products = self.kernels.linears(x, [weights.weight for weights in several], bounds)
        return list(map(finish, products, several))

    def norm(self, x: Array, weights: Weights) -> Array:
        return self.kernels.norm(x, weights.weight, weights.bias, self.config.norm_eps, self.real)


def hidden_states(
    model: Model,
    tokens: Int[Array, " tokens"],
    pos: Int[Array, " tokens"],
    count: Count,
    attention: Attention,
    states: Sequence[Any],
    shared: Any,
) -> tuple[Hidden, list[Any]]:
    """Runs every layer, and returns their output and each layer's new attention state."""
    config, kernels = model.config, model.kernels
    x = model.ends["embedding"].weight.rows(tokens)
    if config.embedding_scale != 1:
        x = kernels.multiply_add(x, config.embedding_scale, 0.0)
    if config.learned_positions:
        x += model.ends["positions"].weight.rows(pos)
    ropes = dict(zip(distinct_ropes(config), model.ropes, strict=True))
    new_states = []
    for layer, block, state in zip(config.layers, model.layers, states, strict=True):
        static = config, layer, kernels, attention
        x, state = _layer(*static, block, ropes[layer.rope], x, count, state, shared)
        new_states.append(state)
    return x, new_states


def logits(model: Model, x: Hidden, count: Count) -> Float[Array, "tokens vocab"]:
    ops = _Ops(model.config, model.kernels, count)
    head = model.ends["embedding" if model.config.tied else "head"]
    scores = ops.linear(ops.norm(x, model.ends["final_norm"]), head)
    if cap := model.config.logit_cap:
        return model.kernels.apply("tanh", scores * (1 / cap), jnp.full_like(scores, cap), count)
    return scores


# Jitted so that layers of one kind are traced once.
@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _layer(
    config: ModelConfig,
    layer: LayerConfig,
    kernels: Kernels,
    attention: Attention,
    block: Block,
    rope: Float[Array, "positions rope_dims"],
    x: Hidden,
    count: Count,
    state: Any,
    shared: Any,
) -> tuple[Hidden, Any]:
    ops = _Ops(config, kernels, count)

    with jax.named_scope("attention"):
        normed = ops.norm(x, block["attention_norm"])
        projected = ops.linears(normed, [block["query"], block["key"], block["value"]])
        q, k, v = (y.reshape(len(x), -1, config.head_dim) for y in projected)
        if config.qk_norm:
            q, k = ops.norm(q, block["query_norm"]), ops.norm(k, block["key_norm"])
        params = AttentionParams(rope, config.attention_scale, layer.window, config.attention_cap)
        mixed, state = attention(kernels, q, k, v, state, shared, params)
        y = ops.linear(mixed.reshape(len(x), -1), block["output"])
        x += ops.norm(y, block["attention_post_norm"]) if config.post_norms else y

    with jax.named_scope("mlp"):
        y = (_experts if layer.sparse else _mlp)(ops, block, ops.norm(x, block["mlp_norm"]))
        x += ops.norm(y, block["mlp_post_norm"]) if config.post_norms else y
    return x, state


def _mlp(ops: _Ops, block: Block, x: Hidden, bounds: Array | None = None) -> Hidden:
    names = ("gate", "up") if ops.config.gated else ("up",)
    first, *factor = ops.linears(x, [block[name] for name in names], bounds)
    inner = ops.kernels.apply(ops.config.activation, first, next(iter(factor), None), ops.real)
    return ops.linear(inner, block["down"], bounds)


def _experts(ops: _Ops, block: Block, x: Hidden) -> Hidden:
    """Sorts the tokens by the experts they chose, so that each expert sees only its own."""
    experts, kernels = ops.config.experts, ops.kernels
    assert experts is not None
    scores = ops.linear(x, block["router"])
    best, chosen = lax.top_k(scores, experts.chosen)
    if experts.renormalize:
        log_shares = kernels.log_softmax(best)
    else:
        log_shares = jnp.take_along_axis(kernels.log_softmax(scores), chosen, axis=1)
    shares = kernels.apply("exp", log_shares, count=ops.real)

    chosen = jnp.where(jnp.arange(len(x))[:, None] < ops.real, chosen, experts.count).ravel()
    order = jnp.argsort(chosen)
    bounds = (chosen < jnp.arange(experts.count + 1)[:, None]).sum(1, dtype=jnp.int32)
    y = _mlp(ops._replace(real=bounds[-1]), block, x[order // experts.chosen], bounds)
    y = y[jnp.argsort(order)].reshape(len(x), experts.chosen, -1)

    out = jnp.zeros_like(x)
    for choice in range(experts.chosen):
        out = kernels.multiply_add(y[:, choice], shares[:, choice, None], out)
    return out
