"""Beam search on the pure steps, as one compiled loop.

    python examples/beam_search.py

Each beam is a sequence of the KV cache. `kv.reorder` lets the survivors share their parents' cells,
so no key or value is ever copied.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jaxllm
from jaxllm import kv


class Beams(NamedTuple):
    tokens: jax.Array  # [width, max_tokens], with -1 past a beam's end
    scores: jax.Array  # [width]: the sums of their log-probabilities, best first
    ended: jax.Array  # [width]


@partial(jax.jit, static_argnames=("width", "max_tokens"))
def beam_search(model, prompt, stop_tokens, width, max_tokens):
    """The `width` likeliest continuations found. One that has ended keeps competing."""
    cache, out = jaxllm.prefill(
        model, model.new_cache(width, context=len(prompt) + max_tokens), prompt
    )
    logits = jnp.broadcast_to(out.logits, (width, len(out.logits)))

    def extend(carry):
        step, beams, cache, logits = carry
        # A beam that has ended has one way on, at no cost.
        stay = jnp.full_like(logits, -jnp.inf).at[:, 0].set(0)
        logprobs = jnp.where(beams.ended[:, None], stay, jax.nn.log_softmax(logits))
        scores, best = jax.lax.top_k((beams.scores[:, None] + logprobs).ravel(), width)
        parents, tokens = jnp.divmod(best, logits.shape[1])
        tokens = jnp.where(beams.ended[parents], -1, tokens)
        ended = beams.ended[parents] | jnp.isin(tokens, stop_tokens)
        beams = Beams(beams.tokens[parents].at[:, step].set(tokens), scores, ended)

        seq = jnp.where(ended, -1, jnp.arange(width))  # those that have ended rest
        cache, out = jaxllm.decode(model, kv.reorder(cache, parents), tokens, seq)
        return step + 1, beams, cache, out.logits

    def going(carry):
        step, beams, *_ = carry
        return (step < max_tokens) & ~beams.ended.all()

    # Only the first beam holds the prompt, so at first only it can be a parent.
    scores = jnp.full(width, -jnp.inf).at[0].set(0)
    beams = Beams(jnp.full((width, max_tokens), -1), scores, jnp.zeros(width, bool))
    return jax.lax.while_loop(going, extend, (0, beams, cache, logits))[1]


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", width=4, max_tokens=12):
    llm = jaxllm.load(model, context=64)
    text = "Once upon a time"
    prompt = jnp.array(llm.tokenizer.encode(text))
    stop_tokens = jnp.array(sorted(llm.tokenizer.end_tokens))
    beams = beam_search(llm.model, prompt, stop_tokens, width, max_tokens)
    for tokens, score in zip(beams.tokens, beams.scores, strict=True):
        print(f"{score:7.2f}  {text + llm.tokenizer.decode(tokens[tokens >= 0])!r}")
    return beams


if __name__ == "__main__":
    main()
