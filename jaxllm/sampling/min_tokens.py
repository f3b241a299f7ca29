"""Holds back the tokens that end a text, until it is long enough."""

import jax.numpy as jnp

from jaxllm.sampling.rows import when
from jaxllm.sampling.stage import MOST, Logits, Setting, highest
from jaxllm.sampling.state import Params, SamplerState

SETTING = Setting("min_tokens", 0, 0, MOST, "Tokens to make before the text may stop.")


def apply(logits: Logits, params: Params, state: SamplerState) -> Logits:
    """If nothing else is allowed, as when a grammar is complete, the text still ends."""

    def held_back() -> Logits:
        stops = logits.at[params.stop_tokens]
        rest = stops.set(-jnp.inf, mode="drop", wrap_negative_indices=False)
        return jnp.where(highest(rest) == -jnp.inf, logits, rest)

    # Where the setting is a Python 0, as in the common sampler, not even a branch is left.
    unused = params.stop_tokens is None or (params.min_tokens == 0) is True
    return logits if unused else when(state.generated < params.min_tokens, held_back, logits)
