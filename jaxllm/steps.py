"""The pure steps: tokens and a cache in, a cache and logits out.

    cache, out = prefill(model, model.new_cache(), prompt)
    cache, out = decode(model, cache, out.logits.argmax()[None])

With `donate=True` a step updates the cache in place, and the cache passed in is gone. Inside your
own `jit` or `lax.scan`, XLA does that by itself.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxllm import asserts
from jaxllm.arrays import for_each_row, integers, is_batch, packed, resized, take, token_rows
from jaxllm.errors import CacheFullError, InputError
from jaxllm.kernels.interface import Placement
from jaxllm.kv.append import Status, append
from jaxllm.kv.cache import KVCache
from jaxllm.models import decoder
from jaxllm.models.model import Model

_ERRORS = {
    Status.POOL_FULL: (CacheFullError, "the cache has no free cells for these tokens"),
    Status.CONTEXT_FULL: (CacheFullError, "a sequence has filled its context"),
    Status.POSITION_TOO_LARGE: (CacheFullError, "a position is past the model's loaded context"),
    Status.BAD_TOKEN: (InputError, "a token id is outside the vocabulary"),
    Status.BAD_SEQUENCE: (InputError, "a sequence number is outside the cache"),
    Status.STATE_LOST: (InputError, "a recurrent layer cannot follow an edit; empty the sequence"),
}


class StepOutput(NamedTuple):
    logits: Float[Array, "*outputs vocab"]  # NaN, padding aside, if the step failed
    status: Int[Array, ""]  # a kv.Status

    def check(self) -> "StepOutput":
        """Raises, on the host, what compiled code could only report."""
        if status := Status(int(self.status)):
            error, message = _ERRORS[status]
            raise error(message)
        return self


class Batch(NamedTuple):
    """Tokens of any sequences, prompts and decodes mixed, each sequence's in order.

    Both arrays of tokens and `outputs` may end in padding, which `seq` and `outputs` mark by -1.
    """

    tokens: Int[ArrayLike, " tokens"]
    seq: Int[ArrayLike, " tokens"]
    outputs: Int[ArrayLike, " outputs"]  # the places in `tokens` whose logits are wanted


def bucket(size: int) -> int:
    """The next power of four. Padding to it keeps the number of compiled shapes small."""
    return 4 ** (((size - 1).bit_length() + 1) // 2)


def chunk_size() -> int:
    """The most tokens that pass through the layers at once, which bounds their memory."""
    return 256 if jax.default_backend() == "cpu" else 1024


def step(
    model: Model, cache: KVCache, batch: Batch, *, donate: bool = False
) -> tuple[KVCache, StepOutput]:
    """Appends a batch to the cache. It compiles once for each pair of sizes in the batch."""
    return (_donating_step if donate else _copying_step)(model, cache, Batch(*map(integers, batch)))


def prefill(
    model: Model,
    cache: KVCache,
    tokens: Int[ArrayLike, "*batch length"] | Sequence[int] | Sequence[Sequence[int]],
    seq: ArrayLike | Sequence[int] = 0,
    *,
    lengths: Int[ArrayLike, " batch"] | Sequence[int] | None = None,
    all_logits: bool = False,
    donate: bool = False,
) -> tuple[KVCache, StepOutput]:
    """Appends tokens to a sequence. The logits are the last token's, unless `all_logits`.

    A batch is a ragged list, or an array with `lengths`. `seq` is then each row's sequence, or the
    first row's, which the others follow. Padding and empty rows get logits of zero.

    >>> cache, out = jaxllm.prefill(model, model.new_cache(2), [[5, 6, 7], [8]])
    >>> cache.lengths.tolist(), out.logits.shape == (2, model.config.vocab_size)
    ([3, 1], True)
    """
    seq = integers(seq, "sequence numbers")
    if is_batch(tokens) or lengths is not None:
        rows, lengths = token_rows(tokens, lengths)
        seq = seq if seq.ndim else seq + (seq >= 0) * np.arange(len(rows))
        seq = for_each_row(seq, len(rows), "sequence numbers")
        rows = rows if all_logits else resized(rows, bucket(rows.shape[1]))
        program = _donating_rows if donate else _copying_rows
        return program(model, cache, rows, lengths, seq, all_logits)
    run = integers(tokens)
    if run.ndim != 1 or not len(run):
        raise InputError(f"prefill takes one or more token ids in a row, not shape {run.shape}")
    count, places = len(run), np.arange(bucket(len(run)), dtype=np.int32)
    batch = Batch(
        tokens=resized(run[None], len(places))[0],
        seq=(seq + 1) * (places < count) - 1,
        outputs=np.where(places < count, places, -1) if all_logits else places[count - 1 : count],
    )
    cache, out = step(model, cache, batch, donate=donate)
    return cache, out._replace(logits=out.logits[:count] if all_logits else out.logits[0])


def decode(
    model: Model,
    cache: KVCache,
    tokens: Int[ArrayLike, " batch"] | Sequence[int],
    seq: Int[ArrayLike, " batch"] | Sequence[int] | None = None,
    *,
    donate: bool = False,
) -> tuple[KVCache, StepOutput]:
    """Appends one token to each of some sequences, by default 0, 1, 2 and so on.

    A row whose `seq` is -1 rests: it costs no work, and its logits are zero.

    >>> cache, out = jaxllm.decode(model, model.new_cache(3), [5, 6, 7], seq=[0, -1, 2])
    >>> cache.lengths.tolist()
    [1, 0, 1]
    """
    run = integers(tokens)
    if run.ndim != 1 or not len(run):
        raise InputError(f"decode takes one token id for each sequence, not shape {run.shape}")
    places = np.arange(len(run), dtype=np.int32)
    if seq is None:
        return step(model, cache, Batch(run, places, places), donate=donate)
    seq = for_each_row(seq, len(run), "sequence numbers")
    return prefill(model, cache, run[:, None], seq, donate=donate)


def _rows(
    model: Model,
    cache: KVCache,
    tokens: Int[Array, "batch length"],
    lengths: Int[Array, " batch"],
    seq: Int[Array, " batch"],
    all_logits: bool,
) -> tuple[KVCache, StepOutput]:
    """Lays the rows' real tokens end to end, steps, and hands each row its logits."""
    batch, length = tokens.shape
    lengths = jnp.where(seq >= 0, lengths, 0)
    order, ranks = packed((jnp.arange(length) < lengths[:, None]).ravel())
    ends = jnp.where(lengths > 0, lengths.cumsum() - 1, -1)
    places = ranks.reshape(batch, length) if all_logits else ends
    wanted, owed = packed(places.ravel() >= 0)
    flat = tokens.ravel()[order], take(seq, order // length, -1), take(places.ravel(), wanted, -1)
    cache, out = _step(model, cache, Batch(*flat))
    return cache, out._replace(logits=take(out.logits, owed.reshape(places.shape), 0))


def _step(model: Model, cache: KVCache, batch: Batch) -> tuple[KVCache, StepOutput]:
    tokens, seq, outputs = (jnp.asarray(array, jnp.int32) for array in batch)
    asserts.assert_equal_shape([tokens, seq])
    limits = {"vocab_size": model.config.vocab_size, "positions": model.positions}
    gaps = (seq < 0) & (jnp.arange(len(seq)) < (seq >= 0).sum())  # refused, as bad sequences
    cache, at, status = append(cache, tokens, jnp.where(gaps, cache.sequences, seq), **limits)
    x, cache = _in_chunks(model, tokens, at, cache, outputs)
    x = jnp.where(status == Status.OK, x, jnp.nan)  # far smaller than the logits
    logits = decoder.logits(model, x, (outputs >= 0).sum(dtype=jnp.int32))
    return cache, StepOutput(logits, status)


def _in_chunks(
    model: Model,
    tokens: Int[Array, " tokens"],
    at: Placement,
    cache: KVCache,
    outputs: Int[Array, " outputs"],
) -> tuple[Float[Array, "outputs hidden"], KVCache]:
    """`hidden_states`, in a loop that ends with the real tokens."""
    if len(tokens) <= (size := chunk_size()):
        return decoder.hidden_states(model, tokens, at, cache, outputs=outputs)

    def chunk(index: Array, carry: tuple[Array, KVCache]) -> tuple[Array, KVCache]:
        (x, cache), start = carry, index * size
        cut = partial(take, places=start + jnp.arange(size))
        real = jnp.minimum(at.real - start, size)
        here = at._replace(seq=cut(at.seq, fill=-1), column=cut(at.column, fill=0), real=real)
        own = jnp.where(outputs // size == index, outputs - start, -1)
        new, cache = decoder.hidden_states(model, cut(tokens, fill=0), here, cache, outputs=own)
        return jnp.where(own[:, None] >= 0, new, x), cache

    x = jnp.zeros((len(outputs), model.config.hidden_size), jnp.float32)
    return lax.fori_loop(0, -(-at.real // size), chunk, (x, cache))


_copying_rows = jax.jit(_rows, static_argnames="all_logits")
_donating_rows = jax.jit(_rows, static_argnames="all_logits", donate_argnames="cache")
_copying_step = jax.jit(_step)
_donating_step = jax.jit(_step, donate_argnames="cache")
