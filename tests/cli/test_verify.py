"""`verify` passes an exact back end, and finds each kind of fault put into one."""

import itertools
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.diagnostics.verify import verify
from jaxllm.diagnostics.verify_probe import Probe, Token
from jaxllm.engine.runner.cache import DeviceCache
from jaxllm.kernels.cpu import CpuKernels, library
from tests.cli.conftest import SHAPE

SIZES = ("-p", 56, "-n", 8)


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """Bursts, and each further instruction set, would compile the model again."""
    best = library.instruction_sets()[-2:]
    monkeypatch.setattr(library, "instruction_sets", lambda: best)
    monkeypatch.setattr("jaxllm.engine.core.burst_length", lambda model: 0)


@pytest.fixture
def inject(monkeypatch):
    """Puts every step's logits off by some last bits, on the host, where it compiles nothing."""
    step = DeviceCache.step

    def put(fault):
        def faulty(cache, model, spans, max_outputs, watched=()):
            logits, seen = step(cache, model, spans, max_outputs, watched=watched)
            rows = [span.row for span in spans for _ in span.tokens]
            size = fault(rows=rows, cell=np.asarray(cache.kv.cells)[rows[-1], 0])
            return jnp.asarray(np.asarray(logits) * np.float32(1 + 2.0**-20 * size)), seen

        monkeypatch.setattr(DeviceCache, "step", faulty)

    return put


@pytest.mark.sweep
def test_the_real_back_end_passes(cli, tiny):
    records = cli("verify", "-m", tiny(), *SHAPE, *SIZES, "--json").records
    results = {record["check"]: record["result"] for record in records}
    several = len(library.instruction_sets()) > 1
    assert results.pop("instruction sets") == ("same" if several else "skipped")
    assert list(results.values()) == ["same"] * 15


@pytest.mark.sweep
def test_an_inexact_back_end_fails(load):
    @dataclass(frozen=True)
    class Inexact(CpuKernels):
        def fused_linears(self, x, matrices, bounds, residual=None):
            products = super().fused_linears(x, matrices, bounds, residual)
            return [y * jnp.where(bounds[-1] > 1, 1 + 2**-23, 1) for y in products]

    verdict = next(verify(Probe.fitting(load(backend=Inexact()), 8, 8, 0)))
    assert verdict[:2] == ("batch and neighbours", "differs")


@pytest.mark.parametrize(
    ("fault", "found", "unaffected"),
    [
        (lambda rows, **_: rows[-1], {"slot"}, {"prefill chunks", "cell layout"}),
        (
            lambda rows, **_: len(set(rows)) > 1,
            {"batch and neighbours", "your flags"},
            {"slot", "speculation"},
        ),
        (
            lambda rows, **_: len(rows),
            {"prefill chunks", "prefill against decode", "speculation", "scoring", "reused cache"},
            {"slot", "streaming"},
        ),
        (lambda cell, **_: cell, {"cell layout", "pool size, pre-emption"}, {"scoring"}),
    ],
    ids=["slot", "batch", "chunk", "cell"],
)
def test_a_fault_is_found_by_its_checks(load, inject, fault, found, unaffected):
    inject(fault)
    verdicts = list(verify(Probe.fitting(load(), 56, 8, 0)))
    assert found <= {each.check for each in verdicts if each.result == "differs"}
    assert unaffected <= {each.check for each in verdicts if each.result == "same"}


def test_every_check_can_fail_and_names_a_token(cli, tiny, inject, monkeypatch):
    calls = itertools.count()
    inject(lambda **_: next(calls))
    monkeypatch.setattr("jaxllm.cli.verify._in_new_process", lambda _: [Token(4, -1.0)])
    result = cli("verify", "-m", tiny(), *SHAPE, *SIZES)
    assert "not exact" in result.error
    rows = {line[:24].strip(): line[24:] for line in result.out.splitlines()}
    if len(library.instruction_sets()) == 1:
        del rows["instruction sets"]
    assert all(row.startswith("differs") and " of 8 is " in row for row in rows.values())
    assert "token 1 of 8 is 4 '!' with log-probability -1, not " in rows["new process"]


def test_the_new_process_reports_a_context_that_is_too_small(cli, tiny):
    assert "context (-c) of 12" in cli("verify", "-m", tiny(), "-c", 12, "-n", 8).error
