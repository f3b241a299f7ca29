"""What a sequence's sampler remembers."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.extend.random import threefry2x32_p
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxllm.errors import InputError

Key = UInt32[Array, "2"]
Params = Any  # a `SamplerParams`, which is built from the stages and so cannot be imported by them


class Purpose(enum.IntEnum):
    """The first word of a Threefry counter, which keeps the uses of one key apart."""

    TOKEN = 0
    NOISE = 1  # used by the kernels
    XTC = 2
    SAMPLE = 3


class SamplerState(struct.PyTreeNode):
    key: Key  # of the seed, the sample number and every token accepted
    mu: Float[Array, ""]  # mirostat's limit on surprise, in bits
    history: Int[Array, " window"]  # the latest tokens, newest last, -1 before the first

    def recent(self, last_n: Int[Array, ""]) -> Bool[Array, " window"]:
        """Marks the last `last_n` tokens of the history, or all if that is negative."""
        age = jnp.arange(len(self.history))[::-1]
        return (self.history >= 0) & ((age < last_n) | (last_n < 0))


def derive(key: Key, purpose: Purpose, value: ArrayLike) -> Key:
    counter = jnp.uint32(purpose), jnp.asarray(value).astype(jnp.uint32)
    return jnp.stack(threefry2x32_p.bind(key[0], key[1], *counter))


def seed_words(seed: int) -> UInt32[np.ndarray, "2"]:
    if not 0 <= seed < 1 << 64:
        raise InputError(f"a seed must be from 0 to 2**64 - 1, not {seed}")
    return np.array(divmod(seed, 1 << 32), np.uint32)


def init(
    params: Params, seed: ArrayLike, sample: ArrayLike = 0, *, window: int = 1024
) -> SamplerState:
    """A fresh state. `seed` is an integer below 2**64, or its two 32-bit words, the high one first.

    Penalties and DRY can look back `window` tokens.
    """
    words = jnp.asarray(seed_words(seed) if isinstance(seed, int) else seed).astype(jnp.uint32)
    key = derive(words if words.ndim else jnp.stack([jnp.uint32(0), words]), Purpose.SAMPLE, sample)
    return SamplerState(key, 2 * jnp.float32(params.mirostat_tau), jnp.full(window, -1, jnp.int32))


def accept(state: SamplerState, tokens: Int[ArrayLike, "*tokens"] | list[int]) -> SamplerState:
    """Commits a token, or a run of them such as a prompt. A run may end in padding of -1."""
    return _accept(state, jnp.atleast_1d(jnp.asarray(tokens, jnp.int32)))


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
