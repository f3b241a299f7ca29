"""A real model against transformers in float32."""

import inspect
import json

import numpy as np
import pytest
import torch
import transformers

import jaxllm
from scripts.bench.model_files import folder_of
from tests.conftest import SMOLLM
from tests.tiers import tiered

PROMPTS = {
    "prose": "The capital of France is",
    "code": "def fibonacci(n: int) -> int:\n    if n < 2:\n        return n\n",
    "scripts": "Москва — столица России. 東京は日本の首都です。 القاهرة 🚲 नमस्ते",
    "long": inspect.getsource(json.decoder),
}


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoModelForCausalLM.from_pretrained(folder_of(SMOLLM), dtype=torch.float32)


@pytest.fixture(scope="module")
def llm():
    return jaxllm.load(SMOLLM, context=2048, cache_type="f32", slots=1)


@pytest.mark.parametrize("name", tiered(PROMPTS, ["code"]))
def test_logits_and_greedy_tokens(llm, reference, name):
    prompt = llm.tokenizer.encode(PROMPTS[name])[:2000]
    assert name != "long" or len(prompt) == 2000
    [out] = llm.generate([prompt], max_tokens=12, temperature=0)
    tokens = prompt + out.tokens[:-1]
    with torch.inference_mode():
        expected = reference(torch.tensor([tokens])).logits[0].numpy()
    assert out.tokens == expected[len(prompt) - 1 :].argmax(1).tolist()

    cache = llm.model.new_cache(cache_type="f32")
    for start in range(0, len(tokens), 256):
        chunk = slice(start, start + 256)
        cache, step = jaxllm.prefill(llm.model, cache, tokens[chunk], all_logits=True, donate=True)
        np.testing.assert_allclose(step.logits, expected[chunk], rtol=0, atol=1e-3)


@pytest.mark.sweep
def test_the_xla_back_end_on_real_weights(reference):
    llm = jaxllm.load(SMOLLM, context=64, backend="xla")
    tokens = llm.tokenizer.encode(PROMPTS["code"] + PROMPTS["prose"])
    _, out = jaxllm.prefill(
        llm.model, llm.model.new_cache(cache_type="f32"), tokens, all_logits=True
    )
    with torch.inference_mode():
        expected = reference(torch.tensor([tokens])).logits[0].numpy()
    np.testing.assert_allclose(out.logits, expected, rtol=0, atol=1e-3)
