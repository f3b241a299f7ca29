"""What a sequence's sampler remembers."""

import enum
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxllm import pytrees
from jaxllm.arrays import integers, is_batch, is_traced, token_rows
from jaxllm.display import brief
from jaxllm.errors import InputError

Key = UInt32[Array, "2"]
Params = Any  # a `SamplerParams`, which is built from the stages and so cannot be imported by them


class Purpose(enum.IntEnum):
    """The first word of a Threefry counter, which keeps the uses of one key apart."""

    TOKEN = 0
    NOISE = 1  # used by the kernels
    XTC = 2
    SAMPLE = 3


class SamplerState(pytrees.PyTreeNode):
    """Of one sequence. In a batch, every array has one more axis in front."""

    key: Key  # of the seed, the sample number and every token accepted
    mu: Float[Array, ""]  # mirostat's limit on surprise, in bits
    history: Int[Array, " window"]  # the latest tokens, newest last, -1 before the first
    generated: Int[ArrayLike, ""] = 0  # tokens that `sample` has drawn

    def __repr__(self) -> str:
        return brief(self, **vars(self))

    def recent(self, last_n: Int[Array, ""]) -> Bool[Array, " window"]:
        """Marks the last `last_n` tokens of the history, or all if that is negative."""
        age = jnp.arange(len(self.history))[::-1]
        return (self.history >= 0) & ((age < last_n) | (last_n < 0))


def derive(key: Key, purpose: Purpose, value: ArrayLike) -> Key:
    counter = jnp.uint32(purpose), jnp.asarray(value).astype(jnp.uint32)
    return jnp.stack(threefry2x32_p.bind(key[0], key[1], *counter))


def seed_words(seed: Any, batch: int | None = None) -> UInt32[Array | np.ndarray, "*batch 2"]:
    """The high and the low 32 bits of each seed. `init` says what a seed may be."""
    if isinstance(seed, list | tuple) and any(isinstance(x, jax.Array) for x in seed):
        seed = jnp.stack([jnp.asarray(x) for x in seed])
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(seed)[..., :2]  # an `rbg` key is two Threefry keys
    shape = np.shape(seed)
    in_words = shape[-1:] == (2,) and shape != (batch,)
    if getattr(seed, "dtype", None) in (np.int32, np.uint32) or is_traced(seed):
        if not jnp.issubdtype(seed.dtype, jnp.integer):
            raise InputError(f"a seed must be an integer or a key, not {seed.dtype}")
        low = jnp.asarray(seed).astype(jnp.uint32)
        return low if in_words else jnp.stack([jnp.zeros_like(low), low], -1)
    values, bits = np.array(seed, object), 32 if in_words else 64  # Python's integers lose no bit
    for x in values.flat:
        if not (isinstance(x, int | float | np.number) and 0 <= x < 1 << bits and x == int(x)):
            what = "each of a seed's two words" if in_words else "a seed"
            raise InputError(f"{what} must be from 0 to 2**{bits} - 1, not {x!s:.40}")
    pairs = [divmod(int(x), 1 << 32) for x in values.flat]
    words = np.array(pairs, np.uint32).reshape(*shape, 2)
    return words[..., 1] if in_words else words


def init(
    params: Params,
    seed: Any,
    sample: ArrayLike = 0,
    *,
    window: int = 1024,
    batch: int | None = None,
) -> SamplerState:
    """A fresh state. Penalties and DRY can look back `window` tokens.

    A seed is an integer below 2**64, a JAX key, or two 32-bit words, the high one first. Several
    seeds, samples or rows of `params` make a batch. Two integers are one seed's words, except in
    a batch of two, which `batch` can declare.

    >>> params = sampling.SamplerParams()
    >>> states = sampling.init(params, [5, 6, 7])
    >>> states.key[2].tolist() == sampling.init(params, jax.random.key(7)).key.tolist()
    True
    """
    sample, rows = integers(sample, "sample numbers"), params.rows()
    words = seed_words(seed, batch or next(iter(sample.shape or rows), None))
    sizes = {"seed": words.shape[:-1], "sample": sample.shape, "params": rows}
    shape = () if batch is None else (batch,)
    for name, own in sizes.items():
        if len(own) > 1 or (own and shape and own != shape):
            raise InputError(f"{name} has shape {own}, but the batch has {shape or 'one axis'}")
        shape = shape or own
    return SamplerState(
        key=jnp.broadcast_to(_first_key(words, sample), (*shape, 2)),
        mu=jnp.broadcast_to(2 * jnp.asarray(params.mirostat_tau, jnp.float32), shape),
        history=jnp.full((*shape, window), -1, jnp.int32),
        generated=jnp.zeros(shape, jnp.int32),
    )


@jax.jit
@partial(jnp.vectorize, signature="(2),()->(2)")
def _first_key(words: Key, sample: Int[Array, ""]) -> Key:
    # Threefry cannot map over its counter alone, so the key is made to depend on the sample too.
    return derive(jnp.where(sample > 0, words, words), Purpose.SAMPLE, sample)


def accept(state: SamplerState, tokens: Any, lengths: Any = None) -> SamplerState:
    """Commits a token, or a run of them such as a prompt. A run may end in padding of -1.

    A batch takes a token for each row, a ragged list, or an array of runs with `lengths`.

    >>> states = sampling.init(sampling.SamplerParams(), 7, sample=[0, 1], window=3)
    >>> sampling.accept(states, [[5, 6], [7]]).history.tolist()
    [[-1, 5, 6], [-1, -1, 7]]
    """
    if is_batch(tokens) or lengths is not None:
        rows, lengths = token_rows(tokens, lengths)
        runs = jnp.where(jnp.arange(rows.shape[1]) < lengths[:, None], rows, -1)
    else:
        runs = jnp.asarray(integers(tokens))
        runs = runs[..., None] if state.mu.ndim or not runs.ndim else runs
    require_rows(state, runs.shape[:-1], "tokens")
    return (_accept_rows if state.mu.ndim else _accept)(state, runs)


def require_rows(state: SamplerState, shape: tuple[int, ...], what: str) -> None:
    if shape != state.mu.shape:
        hint = "; for two seeds, give init batch=2" if shape == (2,) and not state.mu.ndim else ""
        raise InputError(
            f"the {what} have batch shape {shape}, but the sampler state {state.mu.shape}{hint}"
        )


@jax.jit
def _accept(state: SamplerState, tokens: Int[Array, " tokens"]) -> SamplerState:
    count = (tokens >= 0).sum()

    def fold_in(place: Array | int, key: Key) -> Key:
        return derive(key, Purpose.TOKEN, tokens[place])

    if len(tokens) == 1:  # as after each draw, where a loop would cost a GPU more than the work
        key = jnp.where(count > 0, fold_in(0, state.key), state.key)
    else:
        key = lax.fori_loop(0, count, fold_in, state.key)
    joined = jnp.concatenate([state.history, tokens])
    return state.replace(
        key=key, history=lax.dynamic_slice_in_dim(joined, count, len(state.history))
    )


_accept_rows = jax.jit(jax.vmap(_accept))
