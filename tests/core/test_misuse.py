"""The library's likeliest mistakes each get one clear line."""

import numpy as np
import pytest

import jaxllm
from jaxllm import kv, sampling

PARAMS = sampling.SamplerParams()


def roll(llm, prompts, lengths=None, params=PARAMS, seeds=(1, 2), max_tokens=4):
    return jaxllm.rollout(llm.model, prompts, lengths, params, seeds, max_tokens=max_tokens)


MISTAKES = {
    "token ids, not text": lambda llm, cache: jaxllm.prefill(llm.model, cache, "hi"),
    "see llm.tokenizer": lambda llm, cache: jaxllm.decode(llm.model, cache, ["5"]),
    "sequences must be at least 1": lambda llm, cache: llm.model.new_cache(0),
    "0 to 1, and no 9": lambda llm, cache: kv.copy(cache, 0, 9),
    "0 to 1, and no -1": lambda llm, cache: kv.copy(cache, -1, 0),
    "0 to 1, and no 2": lambda llm, cache: kv.remove(cache, 2),
    "a seed must be": lambda llm, cache: sampling.init(sampling.SamplerParams(), -1),
    "0 to 1, and no 5": lambda llm, cache: kv.reorder(cache, [0, 5]),
    "parents of shape": lambda llm, cache: kv.reorder(cache, [0]),
    "not 4294967301": lambda llm, cache: jaxllm.prefill(llm.model, cache, np.int64([2**32 + 5])),
    "not 5.5": lambda llm, cache: jaxllm.decode(llm.model, cache, [5.5]),
    "sequence numbers of shape": lambda llm, cache: jaxllm.decode(llm.model, cache, [5, 6], [0]),
    "row 1 has 1 tokens": lambda llm, cache: roll(llm, [[5, 6], [7]], [2, 2]),
    "prompt 1 must have at most 64": lambda llm, cache: roll(llm, [[5], [7] * 65]),
    "ids from 0 to 319": lambda llm, cache: roll(llm, [[320], [7]]),
    r"shape \[batch, length\]": lambda llm, cache: roll(llm, [5, 6]),
    "give 2 seeds": lambda llm, cache: roll(llm, [[5], [5]], seeds=1),
    "seed has shape": lambda llm, cache: roll(llm, [[5], [5]], seeds=[1, 2, 3]),
    "params has shape": lambda llm, cache: roll(
        llm, [[5]] * 2, None, PARAMS.replace(top_k=[1] * 3)
    ),
    "max_tokens must be": lambda llm, cache: roll(llm, [[5], [5]], max_tokens=0),
    "not -1": lambda llm, cache: sampling.init(PARAMS, np.int64(-1)),
    "not 7.5": lambda llm, cache: sampling.init(PARAMS, 7.5),
    "sample numbers must": lambda llm, cache: sampling.init(PARAMS, 7, np.int64(2**32)),
    "batch=2": lambda llm, cache: sampling.accept(sampling.init(PARAMS, [1, 2]), [[5], [6]]),
    "seed is not one of a sampler's": lambda llm, cache: llm.sampler_params(seed=1),
    "one row of token ids": lambda llm, cache: llm.tokenizer.decode(np.ones((2, 2), int)),
    "a hub name or a path": lambda llm, cache: jaxllm.load(3),
    "a prompt cache is a path": lambda llm, cache: llm.generate("a", prompt_cache=3),
    "one prompt, not a list": lambda llm, cache: llm.stream(["a", "b"]),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_names_its_cause(load, cause):
    llm = load()
    with pytest.raises(jaxllm.InputError, match=cause):
        MISTAKES[cause](llm, llm.model.new_cache(2))
