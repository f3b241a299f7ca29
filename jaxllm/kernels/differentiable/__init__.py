"""Any back end's kernels, with derivative rules.

The forward pass is the back end's own kernel, and so has the sampler's bits. The backward pass is
that of the same mathematics in plain XLA, at the kernel's inputs. It passes straight through every
rounding: of the weights, of the activations and of the cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxllm.kernels import cells
from jaxllm.kernels.differentiable import mixers, products
from jaxllm.kernels.interface import AttentionParams, Count, Function, Kernels, Placement
from jaxllm.kernels.interface.recurrent import (
    QKV,
    Gates,
    Matrices,
    RecurrenceParams,
    RecurrentKernels,
    Tails,
    Update,
)
from jaxllm.kernels.matrix import Matrix
from jaxllm.kernels.xla import FUNCTIONS, normalized


def _with_rule(kernel: Callable, backward: Callable) -> Callable:
    """`backward(cotangent, *operands)` gives the operands' cotangents. Only they are kept."""
    run = jax.custom_vjp(kernel)
    run.defvjp(lambda *xs: (run(*xs), xs), lambda xs, cotangent: backward(cotangent, *xs))
    return run


def _like(twin: Callable, kernel: Callable) -> Callable:
    """`kernel`, with the derivative of `twin`."""
    return _with_rule(kernel, lambda cotangent, *xs: jax.vjp(twin, *xs)[1](cotangent))


def _floats(tree: Any) -> Any:
    return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.floating) else None, tree)


@dataclass(frozen=True)
class WithGradients(RecurrentKernels):
    """For whole sequences, in `rows` runs of one length. A run may hold several, end to end.

    Nothing is kept for a later step, so the states come back as they were. In place of its pools,
    attention hands its keys and values to the layers that share them, and gradients come back.
    No gradient may enter at a token that is padding.
    """

    inner: Kernels
    cache_type: str
    rows: int

    def recomputed(self, function: Callable) -> Callable:
        """Not `jax.checkpoint`: on a CPU, XLA would recompute all layers first and hold them all.

        A branch cannot start before its cotangent is ready. This one is always taken.
        """

        def backward(cotangent: Any, *xs: Any) -> Any:
            return lax.cond(
                lax.optimization_barrier(True),
                lambda: _floats(jax.vjp(function, *xs)[1](cotangent)),
                lambda: jax.tree.map(jnp.zeros_like, _floats(xs)),
            )

        return _with_rule(function, backward)

    def look_up(self, matrix: Matrix, outputs: Array, inputs: int) -> Array:
        kernel = partial(self.inner.look_up, inputs=inputs)
        return _with_rule(kernel, products.look_up_backward)(matrix, outputs)

    def linear(self, x: Array, matrix: Matrix, bounds: Array) -> Array:
        return self.linears(x, [matrix], bounds)[0]

    def linears(self, x: Array, matrices: Sequence[Matrix], bounds: Array) -> list[Array]:
        backward = partial(products.linears_backward, self.inner)
        return _with_rule(self.inner.linears, backward)(x, list(matrices), bounds)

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
        keys, values = (k, v) if len(k) else (keys, values)
        dtype, shares = cells.DTYPES[self.cache_type], not len(k)
        settings = params._replace(rope=None, sinks=None)  # type: ignore[arg-type]

        def kernel(q: Array, k: Array, v: Array, at: Placement, rope: Array, sinks: Any) -> Array:
            own, pools = settings._replace(rope=rope, sinks=sinks), (self._pool(k), self._pool(v))
            if shares:  # a kernel that only reads may sum otherwise, so write in a call before it
                pools = self.inner.attention(q, k, v, *pools, at, own._replace(window=1))[1:]
                k, v = k[:0], v[:0]
            return self.inner.attention(q, k, v, *pools, at, own)[0]

        def rounded(x: Array) -> Array:
            stored = cells.decode(cells.encode(x, dtype), x.shape[-1]) if x.size else x
            return x + lax.stop_gradient(stored - x)

        def twin(q: Array, k: Array, v: Array, at: Placement, rope: Array, sinks: Any) -> Array:
            own = settings._replace(rope=rope, sinks=sinks)
            return self._by_row(partial(mixers.attention, own))(q, *map(rounded, (k, v)), at.column)

        return _like(twin, kernel)(q, keys, values, at, params.rope, params.sinks), keys, values

    def convolve(
        self, x: Array, weight: Array, bias: Array | None, tails: Tails, at: Placement, silu: bool
    ) -> tuple[Array, Tails]:
        def twin(x: Array, weight: Array, bias: Array | None, _: Tails, at: Placement) -> Array:
            return mixers.convolution(x, weight, bias, at.column, silu)

        kernel = partial(self.inner.convolve, silu=silu)
        return _like(twin, lambda *xs: kernel(*xs)[0])(x, weight, bias, tails, at), tails

    def recurrence(
        self, qkv: QKV, gates: Gates, states: Matrices, at: Placement, params: RecurrenceParams
    ) -> tuple[Array, Matrices]:
        def twin(qkv: QKV, gates: Gates, _: Matrices, at: Placement) -> Array:
            tokens = *qkv, gates.step, gates.beta, at.column
            return self._by_row(partial(mixers.recurrence, gates, params))(*tokens)

        kernel = partial(self.inner.recurrence, params=params)
        return _like(twin, lambda *xs: kernel(*xs)[0])(qkv, gates, states, at), states

    def recur(self, update: Update, x: Any, states: Array, at: Placement) -> tuple[Array, Array]:
        pure, weights = jax.closure_convert(update, states[0], jax.tree.map(lambda x: x[0], x))

        def bound(weights: list[Array]) -> Update:
            return lambda state, token: pure(state, token, *weights)

        def twin(weights: list[Array], x: Any, states: Array, at: Placement) -> Array:
            return self._by_row(partial(mixers.recur, bound(weights), states[0]))(x, at.column)

        run = _like(twin, lambda weights, *xs: self.inner.recur(bound(weights), *xs)[0])
        return run(weights, x, states, at), states

    def norm(self, x: Array, weight: Array, bias: Array | None, eps: float, count: Count) -> Array:
        def twin(x: Array, weight: Array, bias: Array | None, _: Count) -> Array:
            return normalized(x, eps, weight, bias)

        run = _like(twin, lambda x, weight, bias, n: self.inner.norm(x, weight, bias, eps, n))
        return run(x, weight, bias, count)

    def apply(
        self, function: Function, x: Array, factor: Array | None = None, count: Count | None = None
    ) -> Array:
        def twin(x: Array, factor: Array | None, _: Count | None) -> Array:
            return FUNCTIONS[function](x) * (1.0 if factor is None else factor)

        return _like(twin, partial(self.inner.apply, function))(x, factor, count)

    def multiply_add(self, a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
        operands = (jnp.asarray(x, jnp.float32) for x in (a, b, c))
        return _like(lambda a, b, c: a * b + c, self.inner.multiply_add)(*operands)

    def weighted_sum(self, x: Array, rows: Array, shares: Array, count: Count) -> Array:
        def twin(x: Array, rows: Array, shares: Array, _: Count) -> Array:
            return (x[rows] * shares[..., None]).sum(1)

        return _like(twin, self.inner.weighted_sum)(x, rows, shares, count)

    def log_softmax(self, x: Array) -> Array:
        return _like(jax.nn.log_softmax, self.inner.log_softmax)(x)

    def _pool(self, x: Array) -> Array:
        """An empty one, with a cell for each token."""
        tokens, heads, size = x.shape
        cell = self.inner.cell_shape(heads, cells.stored_size(size, self.cache_type))
        return jnp.zeros((tokens, *cell), cells.DTYPES[self.cache_type])

    def _by_row(self, mixer: Callable[..., Array]) -> Callable[..., Array]:
        """Applies a function of one row's tokens to those of all rows."""

        def split(x: Array) -> Array:
            return x.reshape(self.rows, len(x) // self.rows, *x.shape[1:])

        return lambda *xs: lax.collapse(jax.vmap(mixer)(*jax.tree.map(split, xs)), 0, 2)
