"""Changing the forward pass at its named points.

An edit treats each token by itself, and so keeps the exactness contract.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxllm import pytrees
from jaxllm.errors import InputError
from jaxllm.kernels.interface import Placement
from jaxllm.models import points
from jaxllm.models.config import ModelConfig
from jaxllm.tracing import TracedProgram, frozen

_TILE = 16  # tokens. XLA orders a sum by its shape, so a function always sees this many


class Function(pytrees.PyTreeNode):
    """A caller's function of one token. The arrays that it captured are data, with gradients."""

    captured: tuple[Array, ...]
    program: TracedProgram = pytrees.field(pytree_node=False)

    def __call__(self, x: Array, at: Placement) -> Array:
        def tiles(array: Array) -> Array:
            padding = [(0, -len(x) % _TILE)] + [(0, 0)] * (array.ndim - 1)
            return jnp.pad(array, padding, "edge").reshape(-1, _TILE, *array.shape[1:])

        def edit(tile: tuple[Array, Array]) -> Array:
            # Between barriers, it is compiled alike whatever stands around it.
            arguments = lax.optimization_barrier((self.captured, *tile))
            return lax.optimization_barrier(jax.vmap(self.program.run, (None, 0, 0))(*arguments))

        return lax.collapse(lax.map(edit, (tiles(x), tiles(at.positions))), 0, 2)[: len(x)]


class Addition(pytrees.PyTreeNode):
    """Adds to the tokens of each sequence a vector of that sequence's own."""

    vectors: Float[Array, "vectors hidden"]
    which: Int[Array, " sequences"]

    def __call__(self, x: Array, at: Placement) -> Array:
        return x + self.vectors[self.which[at.seq]]


Edits = dict[str, tuple[Function | Addition, ...]]  # by point, in the order of their use


def appended(config: ModelConfig, old: Edits, new: Mapping[str, Callable]) -> Edits:
    if not isinstance(new, Mapping):
        raise InputError(f"edits are a dict from a point's name to a function, not {new!r:.40}")
    known, edits = points.editable(config), dict(old)
    for pattern, function in new.items():
        for name in points.matching(known, [pattern], "edit"):
            edits[name] = (*edits.get(name, ()), _traced(name, function, known[name]))
    return edits


def _traced(name: str, function: Callable, token: jax.ShapeDtypeStruct) -> Function:
    expected = f"{token.dtype}{list(token.shape)}"
    if not callable(function):
        raise InputError(f"the edit of {name} must be a function, such as lambda x: x + vector")

    def call(x: Array, position: Array) -> Array:
        if "position" in inspect.signature(function).parameters:
            return function(x, position=position)
        return function(x)

    try:
        position = jax.ShapeDtypeStruct((), jnp.int32)
        closed, result = jax.make_jaxpr(call, return_shape=True)(token, position)
    except Exception as error:  # the user's own code
        message = f"the edit of {name} fails on one token's {expected}: {error}"
        raise InputError(message.splitlines()[0]) from error
    if getattr(result, "shape", None) != token.shape or result.dtype != token.dtype:
        raise InputError(f"the edit of {name} must return one token's {expected}, not {result}")
    program = TracedProgram.of(closed.jaxpr, (None,) * len(closed.consts))
    return Function(tuple(map(frozen, closed.consts)), program)


@dataclass
class Taps:
    """What becomes of the tokens as they pass some points: they are edited, and then noted."""

    edits: Edits
    watched: tuple[str, ...]
    at: Placement
    seen: dict[str, Array] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.edits or name in self.watched

    def __call__(self, name: str, x: Array) -> Array:
        for edit in self.edits.get(name, ()):
            x = _where_changed(edit(x, self.at), x) if x.dtype == jnp.float32 else edit(x, self.at)
        if name in self.watched:
            self.seen[name] = x
        return x


@jax.custom_jvp
def _where_changed(new: Array, old: Array) -> Array:
    """`new`, but with the bits of `old` where they are equal: -0.0 + 0.0 would be 0.0."""
    return jnp.where(new == old, old, new)


_where_changed.defjvp(lambda primals, tangents: (_where_changed(*primals), tangents[0]))
