"""What many tests share."""

import subprocess
import sys

import jax.numpy as jnp
import numpy as np


def outcome(completion):
    """All of a completion that the exactness contract covers."""
    return completion.tokens, completion.logprobs, completion.text, completion.finish_reason


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(4, 320, count).tolist()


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
