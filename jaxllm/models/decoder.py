"""The one decoder: an embedding, a loop over the layers, and a head.

Tokens lie in one flat run, whatever sequences they belong to. Only the mixers know more.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllm.kernels.interface import Count, Heads, Placement, RecurrentKernels
from jaxllm.kernels.interface.layers import Inputs
from jaxllm.kv.paged import Cache
from jaxllm.models.config import Layer
from jaxllm.models.edits import Edits, Taps
from jaxllm.models.layers.kind import Mixer, SequenceState
from jaxllm.models.layers.ops import Hidden, LayerWeights, MixerOps, Ops
from jaxllm.models.model import Model
from jaxllm.models.points import EMBEDDING, FINAL_NORM

Seen = dict[str, Array]  # the tokens' values, by the name of a point

_SMALL_STEP = 64  # tokens, up to which cutting a layer in two is not worth its tracing


class _Run(NamedTuple):
    """The tokens on their way through the layers."""

    x: Hidden
    layer_inputs: Float[Array, "tokens layers size"] | None
    at: Placement
    window_at: Placement


class LayerData(NamedTuple):
    """All that a layer reads, but for the stream and its own state."""

    weights: LayerWeights
    rope: Float[Array, "positions rope_dims"]
    at: Placement
    layer_input: Float[Array, "tokens size"] | None = None
    adapters: Int[Array, " tokens"] | None = None
    edits: Edits | None = None  # by the last part of each point's name


def hidden_states(
    model: Model, tokens: Int[Array, " tokens"], at: Placement, cache: Cache, **options: Any
) -> tuple[Float[Array, "_outputs hidden"], Cache]:
    """`forward`, with no point watched."""
    return forward(model, tokens, at, cache, **options)[:2]


def forward(
    model: Model,
    tokens: Int[Array, " tokens"],
    at: Placement,
    cache: Cache,
    window_at: Placement | None = None,
    outputs: Int[Array, " outputs"] | None = None,
    watched: tuple[str, ...] = (),
) -> tuple[Float[Array, "_outputs hidden"], Cache, Seen]:
    """Runs the layers on tokens that the cache's rows already list.

    `window_at` places them in the rows of the layers with a sliding window, if those have their
    own. `outputs` are the places whose states are wanted, by default all. The points that are
    `watched` are returned for every token.
    """
    config, taps = model.config, Taps(model.edits, watched, at)
    run = _Run(*_embedded(model, tokens, at, taps), at, window_at or at)
    ropes = dict(zip(config.ropes, model.ropes, strict=True))
    pooled, recurrent = config.owners(Heads), config.owners(SequenceState)
    states = iter(cache.states)
    held: dict[int, Any] = {
        index: [next(states) for _ in x.state] if isinstance(x.state, list) else next(states)
        for index, x in recurrent.items()
    }
    held |= zip(pooled, zip(cache.keys, cache.values, strict=True), strict=True)
    last_writer = max(held, default=-1)
    # In a large step it pays to drop even the few tokens that padded `outputs` may leave out.
    large, layers = len(tokens) > _SMALL_STEP, list(enumerate(config.layers))
    narrows = outputs is not None and len(outputs) < len(tokens) + large and not watched
    if narrows and large and held and f"layers.{last_writer}.residual" not in model.edits:
        halves = config.layers[last_writer].halves()
        layers[last_writer : last_writer + 1] = [(last_writer, half) for half in halves]

    for turn, (index, layer) in enumerate(layers):
        if turn == last_writer + 1 and narrows and outputs is not None:
            run, outputs = _narrowed(run, outputs)  # later tokens need nothing more of the rest
        mixer, static = layer.mixer, (layer, model.kernels, config.norm_eps)
        owner = mixer.source if mixer and mixer.source is not None else index
        place = run.window_at if mixer and mixer.window else run.at
        own_input = None if run.layer_inputs is None else run.layer_inputs[:, index]
        prefix, adapters = f"layers.{index}.", _adapters(model, place.seq)
        edits = {name: model.edits[prefix + name] for name in _under(prefix, model.edits)}
        rope = ropes[config.layers[index].rope]
        data = LayerData(model.layers[index], rope, place, own_input, adapters, edits)
        x, held[owner], seen = run_layer(
            *static, data, run.x, held.get(owner), watched=_under(prefix, watched)
        )
        taps.seen |= {prefix + name: value for name, value in seen.items()}
        run = run._replace(x=x)

    if FINAL_NORM in watched:
        taps(FINAL_NORM, _ops(model, at.real).norm(run.x, model.final_norm))
    keys, values = (tuple(held[index][half] for index in pooled) for half in (0, 1))
    updated = tuple(jax.tree.leaves([held[index] for index in recurrent]))
    cache = cache.replace(keys=keys, values=values, states=updated)
    return run.x if outputs is None else run.x[outputs], cache, taps.seen


def _under(prefix: str, names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name.removeprefix(prefix) for name in names if name.startswith(prefix))


def _adapters(model: Model, seq: Int[Array, " tokens"] | None) -> Int[Array, " tokens"] | None:
    return None if model.adapters is None or seq is None else model.adapters[seq]


def _ops(model: Model, count: Count, seq: Int[Array, " tokens"] | None = None) -> Ops:
    bounds = jnp.stack([0, count])
    return Ops(model.kernels, model.config.norm_eps, bounds, adapters=_adapters(model, seq))


def _embedded(
    model: Model, tokens: Int[Array, " tokens"], at: Placement, taps: Taps
) -> tuple[Hidden, Float[Array, "tokens layers size"] | None]:
    config, ops = model.config, _ops(model, at.real, at.seq)
    x = ops.look_up(model.embedding, tokens, config.hidden_size)
    if config.embedding_scale != 1:
        x = ops.multiply_add(x, config.embedding_scale, 0.0)
    if model.position_embedding:
        pos = at.pos[at.seq, at.column]
        x += ops.look_up(model.position_embedding, pos, config.hidden_size)
    x = taps(EMBEDDING, x)
    if not config.layer_inputs:
        return x, None
    return x, config.layer_inputs.apply(ops, model.others, tokens, x)


def _narrowed(run: _Run, outputs: Int[Array, " outputs"]) -> tuple[_Run, Int[Array, " outputs"]]:
    """Only the wanted tokens, once each and in their order, and where `outputs` now find them."""
    places = jnp.arange(len(run.x))
    wanted = (places[:, None] == outputs).any(1) & (places < run.at.real)
    [kept], count = jnp.nonzero(wanted, size=len(outputs)), wanted.sum(dtype=jnp.int32)
    x, layer_inputs = jax.tree.map(lambda array: array[kept], (run.x, run.layer_inputs))
    at, window_at = (
        each._replace(seq=each.seq[kept], column=each.column[kept], real=count)
        for each in (run.at, run.window_at)
    )
    return _Run(x, layer_inputs, at, window_at), jnp.cumsum(wanted)[outputs] - 1


def logits(
    model: Model, x: Hidden, count: Count, seq: Int[Array, " tokens"] | None = None
) -> Float[Array, "tokens vocab"]:
    """`seq` is needed only where each sequence has an adapter of its own."""
    ops = _ops(model, count, seq)
    normed: Inputs = ops.normed(x, model.final_norm)
    if model.config.logit_scale != 1:  # here it has far fewer values to multiply
        normed = ops.multiply_add(ops.computed(normed), model.config.logit_scale, 0.0)
    scores = ops.linear(normed, model.head or model.embedding)
    if cap := model.config.logit_cap:
        return ops.activate("tanh", scores * (1 / cap), jnp.full_like(scores, cap))
    return scores


# Jitted so that equal layers are traced once.
@partial(jax.jit, static_argnums=(0, 1, 2), static_argnames="watched")
def run_layer(
    layer: Layer,
    kernels: RecurrentKernels,
    norm_eps: float,
    *arrays: Any,
    watched: tuple[str, ...] = (),
) -> tuple[Hidden, Any, Seen]:
    return kernels.recomputed(partial(_layer, layer, kernels, norm_eps, watched))(*arrays)


def _layer(
    layer: Layer,
    kernels: RecurrentKernels,
    norm_eps: float,
    watched: tuple[str, ...],
    data: LayerData,
    x: Hidden,
    state: Any,
) -> tuple[Hidden, Any, Seen]:
    weights, rope, at, layer_input, adapters, edits = data
    taps = Taps(edits or {}, watched, at)
    extras: dict[str, Any] = {"layer_input": layer_input, "adapters": adapters, "tap": taps}
    ops = MixerOps(kernels, norm_eps, jnp.stack([0, at.real]), at, rope, **extras)
    entered = x
    for name, kind, norm, post_norm in layer.blocks:
        with jax.named_scope(type(kind).__name__.lower()):
            stream = entered if layer.parallel else x
            inputs = ops.normed(stream, weights[norm]) if norm else stream
            if isinstance(kind, Mixer):
                y, state = kind.apply(ops, weights, inputs, state)
            else:
                y = kind.apply(ops, weights, inputs)
            after = weights[post_norm] if post_norm else None
            if name in taps:
                y, after = taps(name, ops.output(y, after)), None
            x = ops.add(x, y, after, layer.multiplier)
    if layer.scaled:
        x = ops.multiply_add(x, weights["scalar"].weight, 0.0)
    return taps("residual", x), state, taps.seen
