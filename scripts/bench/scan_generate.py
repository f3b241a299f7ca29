"""A whole generation as one compiled loop over the public steps.

    python -m scripts.bench.scan_generate "Once upon a time"

It draws the same tokens as `LLM.generate` with the same seed.
"""

import sys
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

import jaxllm
from jaxllm import sampling
from jaxllm.models.model import Model


@partial(jax.jit, static_argnames="count")
def generate(
    model: Model,
    prompt: Int[Array, " prompt"],
    params: sampling.SamplerParams,
    seed: int,
    count: int,
) -> tuple[Int[Array, " count"], Float[Array, " count"]]:
    cache, out = jaxllm.prefill(model, model.new_cache(context=len(prompt) + count), prompt)
    state = sampling.accept(sampling.init(params, seed), prompt)

    def next_token(carry: tuple, _: None) -> tuple[tuple, sampling.Draw]:
        cache, state, logits = carry
        state, draw = sampling.sample(params, state, logits, kernels=model.kernels)
        cache, out = jaxllm.decode(model, cache, draw.token[None])
        return (cache, sampling.accept(state, draw.token), out.logits[0]), draw

    return jax.lax.scan(next_token, (cache, state, out.logits), length=count)[1]


if __name__ == "__main__":
    llm = jaxllm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    text = " ".join(sys.argv[1:]) or "Once upon a time"
    settings = sampling.SamplerParams(temperature=0.8, top_k=40)
    tokens, _ = generate(llm.model, jnp.array(llm.tokenizer.encode(text)), settings, 7, 48)
    print(text + llm.tokenizer.decode(tokens.tolist()))
