"""Random traffic on models with recurrent state or sliding windows equals cold, solo runs."""

import random

import jax
import numpy as np
import pytest

from tests.engine.test_batching import EXTRAS
from tests.support import assert_table_is_the_devices, outcome, random_tokens, set_burst
from tests.tiers import tiered

CROWDED = {"cells": 256, "batch_size": 16}
ENGINES = {
    "crowded, n-gram": CROWDED | {"draft_ngram": True, "draft_min": 3},
    "bursts": {"bursts": True, "batch_size": 16},
    "twin draft": CROWDED | {"draft": "toy", "draft_min": 3},
    "recurrent draft": {"draft": "toy-recurrent", "draft_min": 2, "batch_size": 16},
}
CASES = [("toy", engine) for engine in ENGINES]
CASES += [(name, "crowded, n-gram") for name in ("toy-recurrent", "qwen3.5", "gemma4", "mistral")]


def random_request(rng, recurrent):
    options = rng.choice([x for x in EXTRAS if not (recurrent and "group_factor" in x)])
    options = options | rng.choice([{}, {"temperature": 0}])
    if options.get("context_shift"):
        options |= rng.choice([{}, {"keep": 150, "discard": 1}, {"keep": 200, "discard": 0.95}])
    length = rng.choice([5, 130, 200, 250, 280 if options.get("context_shift") else 60])
    prompt = random_tokens(280, rng.randrange(2))[:length]
    prompt += rng.choice([[], [1, 9], random_tokens(5, rng.randrange(1000))])
    return {"prompt": prompt, "max_tokens": rng.randint(0, 50), "seed": rng.randrange(3), **options}


def spoil_free_cells(engine):
    """Whatever reads a cell that was given back, even with a weight of zero, gives NaN."""
    with engine.paused() as core:
        cache, pools = core.cache(), core.scheduler.table.pools
        windows = core.runner.model.config.cell_windows
        values = [np.array(pool) for pool in cache.kv.values]
        for pool, window in zip(values, windows, strict=True):
            used = np.flatnonzero(pools[bool(window)].users)  # the device may reserve more cells
            pool[~np.isin(np.arange(len(pool)), used)] = np.nan
        cache.kv = cache.kv.replace(values=tuple(map(jax.numpy.array, values)))


@pytest.mark.parametrize(("name", "engine"), tiered(CASES, CASES[:1]))
def test_random_traffic_gives_every_request_its_solo_result(stateful, name, engine):
    llm, solo = stateful(name, **ENGINES[engine]), stateful(name, **CROWDED, bursts=True)
    solo.engine.inputs.window = None  # so it keeps every cell, in one pool
    set_burst(solo.engine, 0)
    rng, streams = random.Random(CASES.index((name, engine))), []
    for _ in range(30):
        request = random_request(rng, llm.model.config.has_sequence_state)
        streams.append((request, llm.stream(**request)))
        for _ in range(rng.choice([0, 0, 1, 12])):
            next(rng.choice(streams[-6:])[1], None)
            spoil_free_cells(llm.engine)
        assert_table_is_the_devices(llm.engine)
        if rng.random() < 0.15:
            rng.choice(streams)[1].close()

    results = [stream.completion() for _, stream in streams]
    for (request, _), result in zip(streams, results, strict=True):
        solo.engine.evict()
        [expected] = solo.generate([request], errors="return")
        if result.finish_reason == "cancelled":
            assert result.logprobs == expected.logprobs[: len(result.tokens)]
        else:
            assert outcome(result) == outcome(expected), request
    llm.engine.evict()
    assert_table_is_the_devices(llm.engine)
    assert not llm.engine.stats().used and any(result.cached_tokens for result in results)
    assert llm.engine.stats().preemptions or "cells" not in ENGINES[engine]
    if "draft_min" in ENGINES[engine]:
        drafted, kept = (
            sum(x.timings.get(key, 0) for x in results) for key in ("draft_n", "draft_n_accepted")
        )
        assert 0 < kept <= drafted and (kept == drafted) == (engine == "twin draft")
