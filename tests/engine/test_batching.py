"""A request gives the same result alone, among others, and with a draft."""

import concurrent.futures
import random

import jax.numpy as jnp
import pytest

import jaxllm
from tests.support import assert_table_is_the_devices, outcome, random_tokens, set_burst

SAMPLERS = [
    {},
    {"temperature": 0},
    {"temperature": 0.3, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
    {"repeat_penalty": 1.4, "presence_penalty": 0.3, "repeat_last_n": -1, "temperature": 0.2},
    {"dry_multiplier": 1.5, "temperature": 0.1},
    {"mirostat": 1, "mirostat_tau": 2},
    {"mirostat": 2, "mirostat_tau": 3},
    {"typical_p": 0.6, "xtc_probability": 0.5, "xtc_threshold": 0.03, "samplers": "xyt"},
    {"top_n_sigma": 1, "dynatemp_range": 0.5, "logit_bias": {1: 3, 70: False}},
]
EXTRAS = [
    {},
    {"ignore_eos": True},
    {"stop": ["e ", "the"]},
    {"top_logprobs": 3},
    {"regex": "(ab|[c-f]{2})+\\."},
    {"json_schema": {"type": "array", "items": {"type": "boolean"}, "minItems": 4}},
    {"context_shift": True, "ignore_eos": True},
    {"context_shift": True, "keep": 7, "discard": 0.125, "ignore_eos": True},
    {"group_factor": 2, "group_width": 16},
]


def random_request(rng):
    options = rng.choice(SAMPLERS) | rng.choice(EXTRAS)
    longest = 90 if options.get("context_shift") else 50
    prompt = random_tokens(90, rng.randrange(2))[: rng.randint(1, longest)]
    prompt += random_tokens(rng.randrange(4), rng.random().as_integer_ratio()[0])
    return {"prompt": prompt, "max_tokens": rng.randint(0, 70), "seed": rng.randrange(3), **options}


@pytest.mark.parametrize(
    ("seed", "engine"),
    [
        (0, {}),
        pytest.param(1, {"cells": 64, "batch_size": 3}, marks=pytest.mark.sweep),
        (2, {"cells": 64, "batch_size": 16, "draft_ngram": True, "draft_min": 4}),
        (3, {"cells": 64, "draft": "twin", "draft_min": 3}),
        (4, {"draft": "twin"}),
        pytest.param(
            5,
            {"slots": 3, "cells": 101, "batch_size": 16, "draft": "stranger", "draft_min": 2},
            marks=pytest.mark.sweep,
        ),
    ],
)
def test_random_traffic_gives_every_request_its_solo_result(load, tiny, alone, seed, engine):
    drafts = {"twin": tiny(), "stranger": tiny(seed=1), None: None}
    llm = load(**engine | {"draft": drafts[engine.get("draft")]})
    rng, streams, cancelled = random.Random(seed), [], set()
    for _ in range(40):
        request = random_request(rng)
        streams.append((request, llm.stream(**request)))
        for _ in range(rng.choice([0, 0, 1, 12])):
            next(rng.choice(streams[-6:])[1], None)
        assert_table_is_the_devices(llm.engine)
        if rng.random() < 0.15:
            cancelled.add(index := rng.randrange(len(streams)))
            streams[index][1].close()

    results = [stream.completion() for _, stream in streams]
    for index, ((request, _), result) in enumerate(zip(streams, results, strict=True)):
        expected = alone(**request)
        if result.finish_reason == "cancelled":
            assert index in cancelled
            assert result.logprobs == expected.logprobs[: len(result.tokens)]
        else:
            assert outcome(result) == outcome(expected), request
            assert result.top_logprobs == expected.top_logprobs
    llm.engine.evict()
    stats = llm.engine.stats()
    assert (stats.running, stats.waiting, stats.used) == (0, 0, 0)
    assert stats.preemptions or engine.get("cells") != 64
    assert any(result.cached_tokens for result in results)
    if "draft_min" in engine:
        drafted, kept = (
            sum(x.timings.get(key, 0) for x in results) for key in ("draft_n", "draft_n_accepted")
        )
        assert 0 < kept < drafted


@pytest.mark.parametrize("backend", ["cpu", pytest.param("xla", marks=pytest.mark.sweep)])
def test_alone_or_among_63_others(load, backend):
    llm = load(slots=64, backend=backend)
    set_burst(llm.engine, 0)
    requests = [{"prompt": [4 + i], "seed": i, **SAMPLERS[i % 9]} for i in range(64)]
    together = llm.generate(requests, max_tokens=8)
    for request, result in zip(requests, together, strict=True):
        assert outcome(llm.generate([request], max_tokens=8)[0]) == outcome(result)


@pytest.mark.parametrize("length", [1, 2, 8])
@pytest.mark.parametrize("penalty", [1, 1.3])
def test_an_unrelated_draft_changes_no_token(load, tiny, alone, length, penalty):
    llm = load(draft=tiny(seed=1), draft_min=length, draft_max=length)
    options = {"max_tokens": 40, "seed": 1, "repeat_penalty": penalty, "ignore_eos": True}
    [result] = llm.generate(["Once upon"], **options)
    assert outcome(result) == outcome(alone("Once upon", **options))
    assert result.timings["draft_n"] > result.timings["draft_n_accepted"]


def test_a_model_as_its_own_draft_is_always_right_even_when_sampling(load, tiny):
    llm = load(draft=tiny(), draft_min=3)
    [result] = llm.generate(["Once upon"], max_tokens=40, seed=1, mirostat=2, ignore_eos=True)
    assert result.timings["draft_n"] == result.timings["draft_n_accepted"] > 20


def test_a_draft_with_another_vocabulary_is_refused(load):
    with pytest.raises(jaxllm.InputError, match="another vocabulary"):
        load(draft="HuggingFaceTB/SmolLM2-135M-Instruct")


def test_samples_share_one_prefill_and_each_replays_alone(llm, alone):
    prompt, options = random_tokens(30, 11), {"max_tokens": 12, "seed": 5, "mirostat": 2}
    results = llm.generate([prompt], n=5, **options)
    assert [x.cached_tokens for x in results[1:]] == [29] * 4
    assert len({tuple(x.tokens) for x in results}) == 5
    for sample, result in enumerate(results):
        assert outcome(result) == outcome(alone(prompt, sample=sample, **options))


def test_seeds_decide_and_are_reported(llm, alone):
    requests = [
        {"prompt": "The", "seed": seed, "ignore_eos": True} for seed in (1, 2, 1, None, None)
    ]
    for results in (
        llm.generate(requests, max_tokens=20),
        [alone(**x, max_tokens=20) for x in requests],
    ):
        texts = [tuple(x.tokens) for x in results]
        assert [x.seed for x in results[:3]] == [1, 2, 1]
        assert texts[0] == texts[2] and len(set(texts)) == 4
        assert outcome(
            alone("The", seed=results[4].seed, max_tokens=20, ignore_eos=True)
        ) == outcome(results[4])


def test_a_shifted_row_is_no_prefix(llm, alone):
    prompt = random_tokens(40, 12)
    llm.generate([prompt], max_tokens=60, context_shift=True, keep=5, ignore_eos=True)
    again = [*prompt[:20], 9, 9]
    [result] = llm.generate([again], max_tokens=10, seed=1)
    assert result.cached_tokens == 5
    assert outcome(result) == outcome(alone(again, max_tokens=10, seed=1))


def test_a_burst_evicts_no_prefix_for_cells_that_it_does_not_need(load):
    llm, prompt = load(cells=64), random_tokens(40)
    for each in prompt, [7, 8, 9], prompt:
        [result] = llm.generate([each], max_tokens=3, ignore_eos=True)
    assert result.cached_tokens == 39


def test_threads_share_the_engine(llm, alone):
    requests = [random_request(random.Random(seed)) for seed in range(12)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: llm.generate([x], errors="return")[0], requests))
    assert [outcome(x) for x in results] == [outcome(alone(**x)) for x in requests]


def test_one_failing_request_leaves_the_others_alone(llm, alone):
    def dies_later(logits, state):
        return jnp.where((state.history >= 0).sum() > 5, -jnp.inf, logits)

    good = {"prompt": [5, 6], "max_tokens": 20, "seed": 3, "ignore_eos": True}
    bad = [good | {"regex": "ab"}, good | {"transform": dies_later}]
    *failed, result = llm.generate([*bad, good], errors="return")
    assert all(x.finish_reason == "error" and "no token is allowed" in x.error for x in failed)
    assert outcome(result) == outcome(alone(**good))
    with pytest.raises(jaxllm.InputError, match="no token is allowed"):
        llm.generate(bad[0])
