"""Decoding seldom waits for the host."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.engine.burst import LONGEST, compiled_burst
from tests.support import random_tokens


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


def test_each_way_of_reading_is_counted(transfers):
    for read in (int, np.asarray, np.array, jax.device_get, lambda x: x.tolist()):
        read(jax.device_put(np.int32(1)))
    assert len(transfers) == 5


@pytest.mark.parametrize("burst", [1, 16])
def test_each_dispatch_makes_one_small_transfer(load, transfers, burst):
    llm = load()
    with llm._engine.locked() as stepper:
        stepper.burst = burst
    stream = llm.stream(random_tokens(8), max_tokens=33, seed=0, ignore_eos=True)
    next(stream)
    transfers.clear()
    assert len(list(stream)) == 32
    assert len(transfers) == 32 // burst
    assert max(x.nbytes for x in transfers.values()) <= 12 * LONGEST + 320  # draws, and counts


@pytest.mark.parametrize(("stop", "dispatches"), [([], 1), (["never said"], 3)])
def test_text_that_nobody_reads_yet_comes_in_longer_bursts(load, monkeypatch, stop, dispatches):
    llm, lengths = load(), []
    options = {"max_tokens": 49, "seed": 0, "ignore_eos": True, "stop": stop}
    streamed = llm.stream(random_tokens(8), **options).completion()
    monkeypatch.setattr(
        "jaxllm.engine.stepper.compiled_burst",
        lambda name: lambda *x: lengths.append(x[-1]) or compiled_burst(name)(*x),
    )
    [out] = llm.generate([random_tokens(8)], **options)
    assert (out.tokens, out.logprobs) == (streamed.tokens, streamed.logprobs)
    assert lengths == [48 // dispatches] * dispatches
