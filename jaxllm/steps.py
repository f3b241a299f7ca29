"""The pure steps: tokens and a cache in, a cache and logits out.

    cache, out = prefill(model, model.new_cache(), prompt)
    cache, out = decode(model, cache, out.logits.argmax()[None])

With `donate=True` a step updates the cache in place, and the cache passed in is gone. Inside your
own `jit` or `lax.scan`, XLA does that by itself.
"""

from collections.abc import Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxllm.errors import CacheFullError, InputError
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


def step(
    model: Model, cache: KVCache, batch: Batch, *, donate: bool = False
) -> tuple[KVCache, StepOutput]:
    """Appends a batch to the cache. It compiles once for each pair of sizes in the batch."""
    return (_donating_step if donate else _copying_step)(model, cache, batch)


def prefill(
    model: Model,
    cache: KVCache,
    tokens: Int[ArrayLike, " tokens"] | Sequence[int],
    seq: ArrayLike = 0,
    *,
    all_logits: bool = False,
    donate: bool = False,
) -> tuple[KVCache, StepOutput]:
    """Appends tokens to one sequence. The logits are the last token's, unless `all_logits`."""
    _refuse_text(tokens)
    arrays = (
        jnp if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((tokens, seq))) else np
    )
    run = arrays.asarray(tokens, np.int32)
    if run.ndim != 1 or not len(run):
        raise InputError(f"prefill takes one or more token ids in a row, not shape {run.shape}")
    count, places = len(run), np.arange(bucket(len(run)), dtype=np.int32)
    batch = Batch(
        tokens=arrays.pad(run, (0, len(places) - count)),
        seq=arrays.where(places < count, seq, -1).astype(np.int32),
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
    """Appends one token to each of some sequences, by default 0, 1, 2 and so on."""
    _refuse_text(tokens)
    run = jnp.asarray(tokens, jnp.int32)
    if run.ndim != 1 or not len(run):
        raise InputError(f"decode takes one token id for each sequence, not shape {run.shape}")
    places = np.arange(len(run), dtype=np.int32)
    batch = Batch(run, places if seq is None else jnp.asarray(seq, jnp.int32), places)
    return step(model, cache, batch, donate=donate)


def _refuse_text(tokens: object) -> None:
    if any(isinstance(x, str) for x in jax.tree.leaves(tokens)):
        raise InputError("a step takes token ids, not text: see llm.tokenizer.encode")


def _step(model: Model, cache: KVCache, batch: Batch) -> tuple[KVCache, StepOutput]:
    tokens, seq, outputs = (jnp.asarray(array, jnp.int32) for array in batch)
    chex.assert_equal_shape([tokens, seq])
    limits = {"vocab_size": model.config.vocab_size, "positions": model.positions}
    cache, at, status = append(cache, tokens, seq, (seq >= 0).sum(), **limits)
    x, cache = decoder.hidden_states(model, tokens, at, cache, outputs=outputs)
    x = jnp.where(status == Status.OK, x, jnp.nan)  # far smaller than the logits
    logits = decoder.logits(model, x, (outputs >= 0).sum(dtype=jnp.int32))
    return cache, StepOutput(logits, status)


_copying_step = jax.jit(_step)
_donating_step = jax.jit(_step, donate_argnames="cache")
