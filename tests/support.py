"""What many tests share."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.kv import KVCache
from jaxllm.kv.append import append
from jaxllm.steps import bucket


def outcome(completion):
    """All of a completion that the exactness contract covers."""
    return completion.tokens, completion.logprobs, completion.text, completion.finish_reason


def set_burst(engine, length):
    """Bursts are slow to compile, so tests that are not about them set 0."""
    with engine.paused() as core:
        core.scheduler.lookahead.burst = length


def assert_table_is_the_devices(engine):
    """Also that each pool counts exactly the cells that the rows list."""
    with engine.paused() as core:
        table, cache = core.scheduler.table, core.cache().kv
    lines = [np.asarray(x) for x in (cache.pos, cache.cells, cache.window_cells) if x is not None]
    for row, written in enumerate(table.written):
        for ours, theirs in zip(table.entries(row)[1:, :written], lines, strict=False):
            assert (ours == theirs[row, :written]).all(where=ours >= 0)
    listed = np.concatenate([table.entries(row) for row in range(table.rows)], axis=1)
    for pool, cells in zip(table.pools, listed[2:], strict=False):
        users = np.bincount(cells[cells >= 0], minlength=pool.size)
        assert (users == pool.users[: pool.size]).all() and pool.free == (users == 0).sum()


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(4, 320, count).tolist()


def moved(model, seed=0, patterns=()):
    """Its weights, each changed by up to a tenth."""
    random = np.random.default_rng(seed)
    return {
        name: np.float32(x * random.uniform(0.9, 1.1, x.shape))
        for name, x in jax.device_get(model.params(*patterns)).items()
    }


def script(prompt_length, tokens):
    """A transform that forces these tokens after a prompt of that length."""

    def force(logits, state):
        wanted = jnp.array(tokens)[(state.history >= 0).sum() - prompt_length]
        return jnp.where(jnp.arange(len(logits)) == wanted, 0.0, -jnp.inf)

    return force


def command(*arguments):
    return [sys.executable, "-m", "jaxllm", *map(str, arguments)]


def in_new_process(*arguments, **details):
    return subprocess.run(
        command(*arguments), capture_output=True, text=True, timeout=300, **details
    )


def bare_cache(sequences, context, cells, page_size=16):
    """A cache of one number a cell, for tests that need no model."""
    shape = {"layers": 1, "kv_heads": 1, "head_dim": 1, "dtype": jnp.float32}
    return KVCache.empty(
        sequences=sequences, context=context, cells=cells, page_size=page_size, **shape
    )


_append = jax.jit(functools.partial(append, vocab_size=2**30, positions=2**30))


def append_tokens(cache, tokens, seqs):
    padding = [-1] * (bucket(max(len(tokens), 16)) - len(tokens))
    cache, _, status = _append(cache, np.int32(tokens + padding), np.int32(seqs + padding))
    return cache, status
