"""Work that tests do both on one device and on several, in order to compare the results."""

import jax

import jaxllm
from jaxllm.kernels.cpu import library
from tests.support import outcome, random_tokens, set_burst

SAMPLED = {"max_tokens": 6, "temperature": 0.9, "ignore_eos": True}
PROMPTS = [random_tokens(5 + index, seed=index) for index in range(6)]


def be_thrifty():
    """For extra processes. The C++ kernels' bits depend on neither setting."""
    jax.config.update("jax_disable_most_optimizations", True)
    library.set_threads(1)


def load(folder, **arguments):
    """Without bursts, which are slow to compile, and with batches of one shape."""
    llm = jaxllm.load(folder, context=64, progress=False, slots=1, **arguments)
    for engine in getattr(llm.engine, "engines", {0: llm.engine}).values():
        set_burst(engine, 0)
    return llm


def generate(llm, prompts=PROMPTS, **options):
    return [outcome(out) for out in llm.generate(prompts, **{"seed": 3} | SAMPLED | options)]
