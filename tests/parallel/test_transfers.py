"""Decoding seldom waits for the host."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.engine.runner.runner import Runner
from jaxllm.engine.scheduler.lookahead import LONGEST_BURST
from tests.support import outcome, random_tokens, set_burst


@pytest.fixture
def transfers(monkeypatch):
    """Every array read from the device. A CPU's are read in place, unseen by JAX's guard."""
    seen, array_type = {}, type(jnp.zeros(1))

    def noting(read):
        def noted(x, *arguments, **details):
            if isinstance(x, array_type):
                seen[id(x)] = x
            return read(x, *arguments, **details)

        return noted

    for name in ("asarray", "array"):
        monkeypatch.setattr(np, name, noting(getattr(np, name)))
    monkeypatch.setattr(array_type, "_value", property(noting(array_type._value.fget)))
    return seen


@pytest.fixture
def rounds(monkeypatch):
    """How many decode steps each dispatch makes."""
    seen, run = [], Runner.run
    monkeypatch.setattr(
        Runner, "run", lambda self, plan: seen.append(plan.rounds) or run(self, plan)
    )
    return seen


def test_each_way_of_reading_is_counted(transfers):
    for read in (int, np.asarray, np.array, jax.device_get, lambda x: x.tolist()):
        read(jax.device_put(np.int32(1)))
    assert len(transfers) == 5


@pytest.mark.parametrize("burst", [1, 16])
def test_each_dispatch_makes_one_small_transfer(load, transfers, burst):
    llm = load()
    set_burst(llm.engine, burst)
    stream = llm.stream(random_tokens(8), max_tokens=33, seed=0, ignore_eos=True)
    next(stream)
    transfers.clear()
    assert len(list(stream)) == 32
    assert len(transfers) == 32 // burst
    assert max(x.nbytes for x in transfers.values()) <= 12 * LONGEST_BURST


@pytest.mark.parametrize(("stop", "dispatches"), [([], 1), (["never said"], 3)])
def test_text_that_nobody_reads_yet_comes_in_longer_bursts(load, rounds, stop, dispatches):
    llm = load()
    options = {"max_tokens": 49, "seed": 0, "ignore_eos": True, "stop": stop}
    streamed = llm.stream(random_tokens(8), **options).completion()
    rounds.clear()
    [out] = llm.generate([random_tokens(8)], **options)
    assert (out.tokens, out.logprobs) == (streamed.tokens, streamed.logprobs)
    assert rounds == [1] + [48 // dispatches] * dispatches


@pytest.mark.parametrize(
    ("neighbour", "length"), [({"top_logprobs": 3}, 24), ({"regex": "[a-z ]{300}"}, 2)]
)
def test_a_neighbour_does_not_turn_bursts_off(load, rounds, monkeypatch, neighbour, length):
    """Nor does a grammar sit out more than every other round."""
    monkeypatch.setattr("jaxllm.engine.runner.masks.CHEAP", 60)  # however busy the machine is
    llm, plain = load(), {"prompt": [5, 6], "max_tokens": 25, "seed": 0, "ignore_eos": True}
    other = plain | {"prompt": [7, 8], "ignore_eos": "regex" not in neighbour} | neighbour
    together = llm.generate([other, plain])
    assert rounds[: 1 + 24 // length] == [1] + [length] * (24 // length)
    set_burst(llm.engine, 0)
    for request, result in zip([other, plain], together, strict=True):
        [alone] = llm.generate([request])
        assert (outcome(result), result.top_logprobs) == (outcome(alone), alone.top_logprobs)
