"""What a training loop reads from a completion."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from tests.core.test_sampler_inputs import Boost, Plain
from tests.support import random_tokens
from tests.tiers import tiered


@pytest.mark.parametrize("way", tiered(["alone", "together, with drafts"], ["alone"]))
def test_sampled_logprobs_are_those_of_a_numpy_sampler(load, alone, way):
    llm = load(**({} if way == "alone" else {"draft_ngram": True, "draft_min": 3}))
    prompt, filters = random_tokens(5) * 2, {"top_k": 6, "temperature": 0.5, "logit_bias": {9: 4}}
    requests = [filters, {}, {"temperature": 0}, {"sampled_logprobs": False}]
    options = {"seed": 1, "max_tokens": 6, "sampled_logprobs": True}
    if way == "alone":
        cut, plain, greedy, other = (alone(prompt, **options | x) for x in requests)
    else:
        batch = [x | {"prompt": prompt} for x in requests]
        cut, plain, greedy, other = llm.generate(batch, **options)
    assert plain.sampled_logprobs == plain.logprobs == other.logprobs
    assert greedy.sampled_logprobs == [0] * len(greedy.tokens) and other.sampled_logprobs is None
    assert cut.prompt_ids == prompt

    text = prompt + cut.tokens[:-1]
    _, out = jaxllm.prefill(llm.model, llm.model.new_cache(3), text, all_logits=True)
    logits = np.float64(out.logits[len(prompt) - 1 :]) + 4 * (np.arange(320) == 9)
    weights = np.exp(logits / 0.5) * (logits >= np.sort(logits)[:, -6, None])
    expected = np.log(weights[np.arange(len(logits)), cut.tokens] / weights.sum(1))
    np.testing.assert_allclose(cut.sampled_logprobs, expected, atol=1e-5)


@pytest.mark.sweep
def test_a_changed_transform_gives_the_new_result_and_a_pytree_compiles_once(llm):
    def run(*transforms):
        requests = [{"prompt": [5], "transform": x} for x in transforms]
        return llm.generate(requests, max_tokens=1, seed=1)

    plain = Plain(100 * np.eye(320, dtype=np.float32)[[7]])
    [before], waiting = run(plain), llm.stream([5], transform=plain, max_tokens=1)
    plain.values[:] = np.roll(plain.values, 1)
    assert waiting.completion().tokens == before.tokens == [7]
    [after] = run(plain)
    assert after.tokens == [8] and after.transform["program"] != before.transform["program"]

    mixed = run(Boost(11, 99.0), plain, Boost(12, 99.0), None)
    assert [x.tokens for x in mixed[:3]] == [[11], [8], [12]] and mixed[3].transform is None
    record = json.loads(json.dumps(mixed[2].to_json()))["transform"]
    assert (record["name"], record["leaves"]) == ("Boost", {"token": 12, "amount": 99})
    compiled = []
    listen = lambda event, *_, **__: compiled.append(event)  # noqa: E731
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        mixed = run(Boost(13, 98.0), plain, Boost(14, 97.0), None)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert [x.tokens for x in mixed[:3]] == [[13], [8], [14]]
    assert compiled and not any("backend_compile" in event for event in compiled)


def test_chats_and_arrays_as_token_ids(llm, tiny):
    import transformers

    theirs = transformers.AutoTokenizer.from_pretrained(tiny())
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    for prompt in False, True:
        ids = theirs.apply_chat_template(messages, add_generation_prompt=prompt)["input_ids"]
        assert llm.encode_chat(messages, add_generation_prompt=prompt) == ids
    for array in jnp.array(ids), np.uint16(ids), list(jnp.array(ids)):
        assert llm.tokenizer.decode(array, special=True) == theirs.decode(ids)
        assert llm.tokenizer.decode(array) == theirs.decode(ids, skip_special_tokens=True)
