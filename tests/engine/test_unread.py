"""Streams that are held but not read."""

import random

import pytest

from jaxllm import PromptCache
from tests.support import outcome, random_tokens, set_burst

OPTIONS = {"seed": 1, "ignore_eos": True, "max_tokens": 40}
PROMPTS = [random_tokens(4, seed) for seed in range(9)]


@pytest.mark.parametrize("read", [0, 1])
def test_unread_streams_give_up_their_slots_and_resume_with_the_same_bits(load, alone, read):
    llm = load()
    set_burst(llm.engine, 0)
    streams = [llm.stream(prompt, **OPTIONS) for prompt in PROMPTS[:8]]
    assert all(map(next, streams * read))
    [out] = llm.generate(PROMPTS[8], **OPTIONS)
    assert outcome(out) == outcome(alone(PROMPTS[8], **OPTIONS))
    assert max(len(stream._output.chunks) for stream in streams) <= 3 * read
    assert llm.engine.stats().preemptions == read

    assert outcome(streams[0].completion()) == outcome(alone(PROMPTS[0], **OPTIONS))
    del streams
    assert llm.engine.stats().running == llm.engine.stats().waiting == 0


def test_streams_that_are_read_in_turn_share_their_steps(load, monkeypatch):
    llm, steps = load(), []
    set_burst(llm.engine, 0)
    step = llm.engine.step
    monkeypatch.setattr(llm.engine, "step", lambda: steps.append(step()))
    rounds = list(zip(*(llm.stream(prompt, **OPTIONS) for prompt in PROMPTS[:4]), strict=True))
    assert len(rounds) == 40 and len(steps) <= 44


@pytest.mark.sweep
def test_a_stream_that_has_lost_its_slot_still_saves_its_text(load, alone, tmp_path):
    llm, cache = load(), PromptCache(tmp_path / "text", save_all=True)
    with llm.stream(PROMPTS[0], prompt_cache=cache, **OPTIONS) as stream:
        head = [next(stream).token for _ in range(3)]
        llm.generate(PROMPTS[1:], **OPTIONS)
        assert llm.engine.stats().preemptions == 1
    made = cache.describe()["tokens"] - len(PROMPTS[0])
    [rest] = load().generate(None, prompt_cache=cache, max_tokens=40 - made)
    whole = alone(PROMPTS[0], **OPTIONS)
    assert (head, rest.logprobs) == (whole.tokens[:3], whole.logprobs[made:]) and made >= 3


@pytest.mark.sweep
@pytest.mark.parametrize("model", ["llama", "toy"])
def test_any_order_of_reading_gives_the_same_bits(load, stateful, model):
    llm = load(cells=64) if model == "llama" else stateful(bursts=True)
    prompts, rng = [PROMPTS[0] + random_tokens(2, seed) for seed in range(12)], random.Random(0)
    settings = [OPTIONS | ({"regex": "[a-z]+"} if n % 4 == 0 else {}) for n in range(12)]
    expected = [outcome(*llm.generate(x, **own)) for x, own in zip(prompts, settings, strict=True)]
    streams = [llm.stream(x, **own) for x, own in zip(prompts, settings, strict=True)]
    for _ in range(300):
        next(rng.choice(streams), None)
    assert llm.engine.stats().preemptions
    assert [outcome(stream.completion()) for stream in streams] == expected
