"""A caller's own function of the logits, fixed as it is at the moment of the call.

`jit` knows a function by its identity, so it would keep the first value of an attribute or of a
closure for ever. Here the function is traced anew for each call, and known by what it computes.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax import lax
from jaxtyping import Array, Int

from jaxllm import pytrees
from jaxllm.arrays import is_traced
from jaxllm.errors import InputError
from jaxllm.sampling.stage import Logits
from jaxllm.sampling.state import SamplerState
from jaxllm.tracing import TracedProgram, digest, frozen, on_host

Transform = Callable[[Logits, SamplerState], Logits]

_NUMBERS = (int, float, np.number, np.ndarray, jax.Array)
_LISTED = 16  # a record has the values of a leaf up to this size, and a digest of a larger one


class Traced(pytrees.PyTreeNode):
    """A transform. Its own leaves are data here too, so new values compile nothing."""

    leaves: tuple[Array, ...]
    tracers: tuple[Array, ...]  # of a `jit` around the call, which it captured
    program: TracedProgram = pytrees.field(pytree_node=False)
    names: tuple[str, ...] = pytrees.field(pytree_node=False)  # its own, then each leaf's

    def __call__(self, logits: Logits, state: SamplerState) -> Logits:
        return self.program.run(self.tracers, *self.leaves, logits, *jax.tree.leaves(state))

    def record(self) -> dict[str, Any]:
        """As JSON. It differs if the function, anything it captured, or a leaf does."""
        text = re.sub(r" at 0x\w+", "", self.program.text)  # a callback is printed with its address
        values = (x.tolist() if x.size <= _LISTED else digest(x) for x in map(on_host, self.leaves))
        return {
            "name": self.names[0],
            "program": xxhash.xxh3_64_hexdigest((text + self.program.constants).encode()),
            "leaves": dict(zip(self.names[1:], values, strict=True)),
        }


def traced(transform: Transform | None, vocab_size: int, window: int) -> Traced | None:
    if transform is None or isinstance(transform, Traced):
        return transform
    logits = jax.ShapeDtypeStruct((vocab_size,), jnp.float32)
    fields = ((2,), jnp.uint32), ((), jnp.float32), ((window,), jnp.int32), ((), jnp.int32)
    state = SamplerState(*(jax.ShapeDtypeStruct(*x) for x in fields))  # type: ignore[arg-type]
    for leaf_types in _NUMBERS, ():  # A leaf that decides a shape or an `if` must be a constant.
        try:
            fixed, result = _trace(transform, leaf_types, logits, state)
            break
        except Exception as error:  # the user's own code
            if not leaf_types:
                message = f"transform cannot be traced: {error}".splitlines()[0]
                raise InputError(message, "transform") from error
    if getattr(result, "shape", None) != logits.shape or result.dtype != logits.dtype:
        raise InputError(f"transform must return float32[{vocab_size}], not {result}", "transform")
    return fixed


def _trace(transform: Transform, leaf_types: tuple, *shapes: Any) -> tuple[Traced, Any]:
    flat, structure = jax.tree.flatten_with_path(transform)
    # `jnp.array` copies, so that a later change in place does not reach a running request.
    leaves = {i: jnp.array(x) for i, (_, x) in enumerate(flat) if isinstance(x, leaf_types)}

    def call(leaves: dict[int, Array], logits: Logits, state: SamplerState) -> Logits:
        whole = jax.tree.unflatten(structure, [leaves.get(i, x) for i, (_, x) in enumerate(flat)])
        return whole(logits, state)

    closed, result = jax.make_jaxpr(call, return_shape=True)(leaves, *shapes)
    tracers = tuple(filter(is_traced, closed.consts))
    captured = tuple(None if is_traced(x) else frozen(x) for x in closed.consts)
    program = TracedProgram.of(closed.jaxpr, captured)
    named = getattr(transform, "func", transform)  # a partial
    name = getattr(named, "__name__", type(named).__name__)
    paths = (jax.tree_util.keystr(flat[i][0], simple=True, separator=".") for i in leaves)
    return Traced(tuple(leaves.values()), tracers, program, (name, *paths)), result


class Stack(pytrees.PyTreeNode):
    """Transforms that differ only in their leaves, and so share one compiled branch."""

    members: Traced  # with one more axis in front of each array
    size: int = pytrees.field(pytree_node=False)

    @classmethod
    def of(cls, members: Sequence[Traced]) -> "Stack":
        return cls(jax.tree.map(lambda *arrays: jnp.stack(arrays), *members), len(members))

    def apply(self, member: Int[Array, ""], logits: Logits, state: SamplerState) -> Logits:
        return jax.tree.map(lambda x: x[member], self.members)(logits, state)


def apply_one(
    stacks: Sequence[Stack], which: Int[Array, ""], logits: Logits, state: SamplerState
) -> Logits:
    """`which` counts the stacks' members from 1, and 0 leaves the logits as they are."""
    firsts = np.cumsum([1, *(stack.size for stack in stacks)])[:-1]
    branches = [partial(x.apply, which - first) for x, first in zip(stacks, firsts, strict=True)]
    return lax.switch((which >= firsts).sum(), [lambda logits, _: logits, *branches], logits, state)
