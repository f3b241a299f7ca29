"""A state that sums up a whole row is never cut back, shifted, or taken from a file."""

import pytest

import jaxllm
from tests.core.test_toy_family import head_sizes, load  # noqa: F401
from tests.support import outcome, random_tokens

OPTIONS = {"seed": 3, "ignore_eos": True}


def test_drafts_and_shifts_are_refused(load):  # noqa: F811
    with pytest.raises(jaxllm.InputError, match="recurrent state cannot take a draft back"):
        load(draft_ngram=True)
    for options in {"context_shift": True}, {"group_factor": 2}:
        with pytest.raises(jaxllm.InputError, match="recurrent state, so its context cannot"):
            load().generate([5], **options)


def test_a_saved_text_is_evaluated_afresh(load, tmp_path, caplog):  # noqa: F811
    prompt, cache = random_tokens(9), jaxllm.PromptCache(tmp_path / "cache", save_all=True)
    [whole] = load().generate(prompt, max_tokens=6, **OPTIONS)
    [first] = load().generate(prompt, max_tokens=3, prompt_cache=cache, **OPTIONS)
    [rest] = load().generate(None, max_tokens=3, prompt_cache=cache)
    [again] = load().generate(prompt, max_tokens=6, prompt_cache=cache.path, **OPTIONS)
    assert first.logprobs + rest.logprobs == whole.logprobs and outcome(again) == outcome(whole)
    assert rest.cached_tokens == again.cached_tokens == 0 and "evaluating afresh" in caplog.text


def test_a_row_whose_burst_ran_past_a_stop_string_serves_the_next_request(load):  # noqa: F811
    llm, prompt = load(), random_tokens(9)
    [whole] = llm.generate(prompt, max_tokens=14, **OPTIONS)
    stop = next(x for x in whole.text[3:] if x.isascii())
    for _ in range(9):  # more than there are rows
        [cut] = llm.generate(prompt, max_tokens=14, stop=stop, **OPTIONS)
        assert len(cut.tokens) < 14 and cut.logprobs == whole.logprobs[: len(cut.tokens)]
