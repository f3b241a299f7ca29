"""The library's likeliest mistakes each get one clear line."""

import pytest

import jaxllm
from jaxllm import kv, sampling

MISTAKES = {
    "token ids, not text": lambda llm, cache: jaxllm.prefill(llm.model, cache, "hi"),
    "see llm.tokenizer": lambda llm, cache: jaxllm.decode(llm.model, cache, ["5"]),
    "sequences must be at least 1": lambda llm, cache: llm.model.new_cache(0),
    "0 to 1, and no 9": lambda llm, cache: kv.copy(cache, 0, 9),
    "0 to 1, and no -1": lambda llm, cache: kv.copy(cache, -1, 0),
    "0 to 1, and no 2": lambda llm, cache: kv.remove(cache, 2),
    "a seed must be": lambda llm, cache: sampling.init(sampling.SamplerParams(), -1),
    "a hub name or a path": lambda llm, cache: jaxllm.load(3),
    "a prompt cache is a path": lambda llm, cache: llm.generate("a", prompt_cache=3),
    "one prompt, not a list": lambda llm, cache: llm.stream(["a", "b"]),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_names_its_cause(load, cause):
    llm = load()
    with pytest.raises(jaxllm.InputError, match=cause):
        MISTAKES[cause](llm, llm.model.new_cache(2))
