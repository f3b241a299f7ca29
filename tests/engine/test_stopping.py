"""`stop_token_ids`, `min_tokens`, and penalties on generated tokens alone."""

import numpy as np
import pytest

import jaxllm
from jaxllm import InputError, PromptCache, sampling
from tests.equality import assert_equal
from tests.tiny_models import EOS

PROMPT = [5, 6, 7, 5, 6]
EAGER = {"logit_bias": {EOS: 50}, "seed": 1, "max_tokens": 12}
PENALIZED = {"frequency_penalty": 3, "penalize_generated_only": True, "top_k": 2, "seed": 1}


def test_a_stop_token_ends_the_reply_as_an_end_token_does(llm):
    options = {"temperature": 0, "ignore_eos": True}
    [whole] = llm.generate(PROMPT, max_tokens=8, **options)
    [head] = llm.generate(PROMPT, max_tokens=1, **options)
    [cut] = llm.generate(PROMPT, max_tokens=8, stop_token_ids=whole.tokens[1:2], **options)
    assert (cut.tokens, cut.text, cut.finish_reason) == (whole.tokens[:2], head.text, "stop")


def test_min_tokens_holds_back_end_tokens_stop_tokens_and_stop_strings(llm):
    [banned] = llm.generate(PROMPT, ignore_eos=True, **EAGER)
    [out] = llm.generate(PROMPT, min_tokens=4, **EAGER)
    assert out.tokens == [*banned.tokens[:4], EOS] and out.sampler["min_tokens"] == 4

    [letter] = llm.tokenizer.encode("a", add_special=False)
    options = EAGER | {"logit_bias": {letter: 50}, "min_tokens": 3}
    [out] = llm.generate(PROMPT, stop_token_ids=[letter], **options)
    assert out.tokens.index(letter) == 3
    [out] = llm.generate(PROMPT, stop="a", **options)
    assert (out.text, out.tokens, out.stop_string) == ("aaa", [letter] * 4, "a")


def test_min_tokens_yields_to_a_grammar_that_is_complete(llm):
    [out] = llm.generate(PROMPT, regex="~{1,3}", min_tokens=8, **EAGER)
    assert (out.text, out.finish_reason) == ("~~~", "stop")


def test_a_resumed_text_goes_on_counting(llm, tmp_path):
    options = EAGER | PENALIZED | {"min_tokens": 7}
    [whole] = llm.generate(PROMPT, **options)
    cache = PromptCache(tmp_path / "text", save_all=True)
    with llm.stream(PROMPT, prompt_cache=cache, **options) as stream:
        head = [next(stream).token for _ in range(3)]
    [rest] = llm.generate(None, prompt_cache=cache, max_tokens=5)
    assert head + rest.tokens == whole.tokens and len(whole.tokens) == 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens is 5, more than max_tokens of 4"),
        ({"stop_token_ids": [10**6]}, "a token id in stop_token_ids must be"),
        ({"stop_token_ids": "a"}, "stop_token_ids cannot be 'a'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(llm, options, message):
    with pytest.raises(InputError, match=message):
        llm.generate(PROMPT, **options)


@pytest.mark.sweep
def test_penalties_on_generated_tokens_are_openais():
    params = sampling.SamplerParams(
        frequency_penalty=0.5, presence_penalty=2, penalize_generated_only=True
    )
    logits = np.float32([3, 2, 1, 0])
    state, counts = sampling.accept(sampling.init(params, 0), [0, 0, 1]), np.zeros(4)
    for _ in range(8):
        expected = logits - 0.5 * counts - 2 * (counts > 0)
        assert_equal(sampling.process(params, state, logits), expected)
        state, draw = sampling.sample(params, state, logits)
        state = sampling.accept(state, draw.token)
        counts[draw.token] += 1
    with pytest.raises(InputError, match="min_tokens needs the stop_tokens"):
        sampling.sample(params.replace(min_tokens=1), state, logits)


@pytest.mark.sweep
def test_bursts_drafts_and_rollouts_agree(llm, alone, load, tiny):
    options = EAGER | PENALIZED | {"min_tokens": 7}
    expected = alone(PROMPT, **options)
    for each in llm, load(draft=tiny(), draft_min=3):
        [out] = each.generate(PROMPT, **options)
        assert (out.tokens, out.logprobs) == (expected.tokens, expected.logprobs)
    seed, most = options.pop("seed"), options.pop("max_tokens")
    params = llm.sampler_params(**options)
    out = jaxllm.rollout(
        llm.model, [PROMPT], None, params, seed, max_tokens=most, stop_tokens=[EOS]
    )
    assert out.tokens[0, : out.lengths[0]].tolist() == expected.tokens
