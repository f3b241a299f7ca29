"""Plans the launches of norms, sums and element-wise work. Leading axes are rows of one launch."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxllm.kernels.cuda.driver import Card
from jaxllm.kernels.cuda.launch import Buffer, Launch, ceil_div, run, template
from jaxllm.kernels.interface import Count

# As in sampling.cuh.
_PARTS, _DIGITS = 32, 256


def sum_threads(size: int) -> int:
    """For an OrderedSum: one warp adds, and each other thread makes 8 terms at a time."""
    return next(n for n in (64, 160, 288, 544, 1024) if 8 * (n - 32) >= size or n == 1024)


def sum_bytes(threads: int) -> int:
    return 64 * threads


def batched(function: Callable[..., Array]) -> Callable[..., Array]:
    """Lets `jax.vmap` hand a function one more leading axis, where it would otherwise loop."""

    def call(card: Card, *operands: Array, **settings: Any) -> Array:
        mapped = custom_vmap(functools.partial(function, card, **settings))

        @mapped.def_vmap
        def _(size: int, in_batched: list, *operands: Any) -> tuple[Array, bool]:
            def with_axis(x: Array, has_it: bool) -> Array:
                return x if has_it else jnp.broadcast_to(x, (size, *x.shape))

            return call(
                card, *jax.tree.map(with_axis, list(operands), in_batched), **settings
            ), True

        return mapped(*operands)

    return call


def norm(
    card: Card, x: Array, weight: Array, bias: Array | None, eps: float, count: Count
) -> Float[Array, "tokens *heads size"]:
    settings = {"norm.weight": weight, "norm.bias": bias, "norm.eps": float(eps)}
    heads = math.prod(x.shape[1:-1])
    return _by_row(card, "Norm", x, x.shape, settings | {"count": count, "heads": heads})


@batched
def total(card: Card, x: Float[Array, "*rows n"]) -> Float[Array, "*rows"]:
    return _by_row(card, "Total", x, x.shape[:-1], {})


@batched
def log_softmax(card: Card, x: Float[Array, "*rows n"]) -> Float[Array, "*rows n"]:
    return _by_row(card, "LogSoftmax", x, x.shape, {})


def _by_row(card: Card, name: str, x: Array, shape: tuple[int, ...], arguments: dict) -> Array:
    out, size = Buffer(shape), x.shape[-1]
    threads, arguments = sum_threads(size), arguments | {"x": x, "out": out, "size": size}
    kernel, grid = template(name, threads), (x.size // size,)
    launch = Launch("rows.cuh", kernel, grid, threads, arguments, sum_bytes(threads))
    return run(card, [launch], [out])[0]


def weighted_sum(
    card: Card,
    x: Float[Array, "rows size"],
    rows: Int[Array, "tokens terms"],
    shares: Float[Array, "tokens terms"],
    count: Count,
) -> Float[Array, "tokens size"]:
    (tokens, terms), size = rows.shape, x.shape[1]
    out = Buffer((tokens, size))
    arguments = {"x": x, "rows": rows, "shares": shares, "count": count, "out": out, "size": size}
    kernel, grid = template("WeightedSum", terms), (tokens, ceil_div(size, 256))
    return run(card, [Launch("rows.cuh", kernel, grid, 256, arguments)], [out])[0]


def elementwise(card: Card, function: str, count: Count | None = None, **operands: Any) -> Array:
    """The operands are x, and any of factor, addend and divisor. They broadcast."""
    given = {name: jnp.asarray(x, jnp.float32) for name, x in operands.items() if x is not None}
    shape = jnp.broadcast_shapes(*(x.shape for x in given.values()))

    def stretched(x: Array) -> Array:
        """Only trailing axes of 1 are left for the kernel to repeat."""
        x = x.reshape((1,) * (len(shape) - x.ndim) + x.shape)
        last = max((axis + 1 for axis, size in enumerate(x.shape) if size > 1), default=0)
        return jnp.broadcast_to(x, shape[:last] + x.shape[last:])

    arrays = {name: stretched(x) for name, x in given.items()}
    if count is None:
        return _mapped_elementwise(card, arrays, function=function)
    return _elementwise(card, arrays, function, count)


def _elementwise(
    card: Card, operands: dict[str, Array], function: str, count: Count | None = None
) -> Array:
    out = Buffer(jnp.broadcast_shapes(*(x.shape for x in operands.values())))
    size = math.prod(out.shape)
    arguments: dict[str, Any] = {"out": out, "size": size}
    if count is not None:
        arguments |= {"count": count, "width": math.prod(out.shape[1:])}
    for name, x in sorted(operands.items()):
        arguments |= {
            f"{name}.values": x,
            f"{name}.repeat": size // x.size if x.size < size else None,
        }
    kernel = template("Elementwise", f"Function::{function}")
    return run(card, [Launch("rows.cuh", kernel, (ceil_div(size, 256),), 256, arguments)], [out])[0]


_mapped_elementwise = batched(_elementwise)


@batched
def shortest_prefix(
    card: Card,
    scores: Float[Array, "*rows n"],
    weights: Int[Array, "*rows n"],
    target: Int[Array, "*rows"],
) -> Bool[Array, "*rows n"]:
    keep = Buffer(scores.shape, jnp.bool_)
    notes = Buffer((target.size, 4 * _PARTS * _DIGITS + 8), jnp.int32)
    arguments = {"scores": scores, "weights": weights, "target": target, "size": scores.shape[-1]}
    arguments |= {"notes": notes, "keep": keep}
    grid, rounds = (target.size, _PARTS), (template("ShortestPrefix", i) for i in range(5))
    launches = [Launch("sampling.cuh", x, grid, _DIGITS, arguments, 2048) for x in rounds]
    return run(card, launches, [keep])[0]


@batched
def gumbel_argmax(
    card: Card, logits: Float[Array, "*rows n"], key: UInt32[Array, "*rows 2"]
) -> Int[Array, "*rows"]:
    token, rows = Buffer(logits.shape[:-1], jnp.int32), key.size // 2
    heats = {"heats": Buffer((rows, _PARTS, 2))}
    arguments = heats | {"logits": logits, "key": key, "size": logits.shape[-1]}
    launches = [
        Launch("sampling.cuh", "GumbelHeats", (rows, _PARTS), 256, arguments, 64),
        Launch("sampling.cuh", "GumbelFinal", (rows,), _PARTS, heats | {"token": token}),
    ]
    return run(card, launches, [token])[0]
