"""A caller's function as static data: known by what it computes, and not by its identity."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax.extend import core

from jaxllm.arrays import is_traced


@dataclass(frozen=True, order=True)
class TracedProgram:
    """Equal programs compute the same, whatever functions they came from."""

    text: str
    constants: str  # a digest of the numbers that it captured
    jaxpr: core.Jaxpr = field(compare=False)
    captured: tuple[Any, ...] = field(compare=False)  # None for each that it is given when it runs

    @classmethod
    def of(cls, jaxpr: core.Jaxpr, captured: tuple[Any, ...]) -> "TracedProgram":
        numbers = *captured, *_constants(_parts(jaxpr))
        constants = ("traced" if x is None or is_traced(x) else digest(x) for x in numbers)
        return cls(str(jaxpr), " ".join(constants), jaxpr, captured)

    def run(self, given: tuple[Any, ...], *arguments: Any) -> Any:
        """Its first result. `given` fills the gaps in `captured`."""
        rest = iter(given)
        captured = [next(rest) if x is None else x for x in self.captured]
        return core.jaxpr_as_fun(core.ClosedJaxpr(self.jaxpr, captured))(*arguments)[0]


def _constants(part: Any) -> Iterator[Any]:
    """Every number in a part of a program, as the program's text leaves some out."""
    if isinstance(part, core.Literal):
        yield part.val
    elif isinstance(part, core.ClosedJaxpr):  # In JAX 0.12 every Jaxpr is one, and its own `jaxpr`.
        yield from part.consts
        yield from _constants(_parts(part.jaxpr))
    elif isinstance(part, core.Jaxpr):
        yield from _constants(_parts(part))
    elif isinstance(part, list | tuple):
        for each in part:
            yield from _constants(each)


def _parts(jaxpr: core.Jaxpr) -> list[Any]:
    return [*((*x.invars, *x.params.values()) for x in jaxpr.eqns), jaxpr.outvars]


def frozen(x: Any) -> Any:
    """An array that no later change in place can reach."""
    return x if isinstance(x, jax.Array) else np.array(x)


def on_host(x: Any) -> np.ndarray:
    is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x)


def digest(x: Any) -> str:
    return xxhash.xxh3_64_hexdigest(on_host(x).tobytes())
