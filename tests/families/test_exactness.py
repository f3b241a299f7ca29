"""The exactness contract, for every kind of layer in the newer families."""

import functools

import chex
import numpy as np
import pytest

import jaxllm
from jaxllm.diagnostics.verify import verify
from jaxllm.diagnostics.verify_probe import Probe
from jaxllm.kernels.cpu import library
from jaxllm.kernels.cuda import CudaKernels
from tests.core.test_exactness import among_others, in_chunks
from tests.cuda.support import cuda
from tests.equality import assert_equal
from tests.families.catalog import names
from tests.support import random_tokens
from tests.tiers import tiered

TEXT = random_tokens(300)


def each_kind(test=None):
    return pytest.mark.parametrize("name", names(test, lambda tiny: tiny.exact))


def logits(folder, length=None, sizes=(256,), cache_type="f16", **settings):
    model = jaxllm.load(folder, context=512, progress=False, **settings).model
    return in_chunks(model, model.new_cache(3, cache_type=cache_type), TEXT[:length], sizes)


@pytest.fixture(scope="module")
def expected(tiny):
    return functools.cache(lambda name: logits(tiny(name)))


@each_kind("chunks")
def test_chunks_and_neighbours(tiny, load, expected, name):
    for size in (1, 7):
        assert_equal(logits(tiny(name), sizes=[size]), expected(name), f"in chunks of {size}")
    model = load(name, context=512).model
    assert_equal(among_others(model, model.new_cache(3, cache_type="f16"), TEXT), expected(name))


@pytest.mark.parametrize("backend", tiered(["cpu", "xla"], ["cpu"]))
def test_late_layers_give_the_same_when_they_run_only_for_the_wanted_tokens(load, backend):
    model = load("gemma4", context=512, backend=backend).model
    tokens, seq = np.int32(TEXT[:64]), np.int32([1] * 20 + [0] * 40 + [-1] * 4)

    def wanted(outputs):
        batch = jaxllm.Batch(tokens, seq, np.int32(outputs))
        return jaxllm.step(model, model.new_cache(3), batch)

    (whole_cache, whole), places = wanted(range(64)), [59, 3, 19, 3, 41, 20]
    cache, some = wanted([*places, -1, -1])
    assert_equal(some.logits[:6], np.asarray(whole.logits)[places])
    chex.assert_trees_all_equal(cache, whole_cache)


@each_kind()
def test_the_plain_jax_twins_are_close_and_exact(tiny, name):
    settings = {"length": 32, "cache_type": "f32"}
    twin = logits(tiny(name), sizes=[16], backend="xla", **settings)
    assert_equal(logits(tiny(name), sizes=[7], backend="xla", **settings), twin)
    assert twin == pytest.approx(logits(tiny(name), sizes=[16], **settings), abs=1e-3)


@each_kind()
@pytest.mark.parametrize("devices", [2, 4])
def test_devices(on_four_devices, tiny, expected, name, devices):
    run = functools.partial(logits, tiny(name), 32, [16], tensor_parallel=devices)
    assert_equal(on_four_devices(run), expected(name)[:32])


@each_kind()
def test_portable_cuda_kernels(tiny, expected, monkeypatch, name):
    monkeypatch.setattr(CudaKernels, "checked", lambda self, needs: self)  # none may be replaced
    assert_equal(logits(tiny(name), 20, [16, 1], backend=cuda()), expected(name)[:20])


OTHER_FAMILIES = ["qwen3.5-moe", "qwen3-next", "granite4-moe", "glm4-moe-lite", "olmo2"]


@pytest.mark.sweep
@pytest.mark.parametrize("name", [*names(where=lambda tiny: tiny.exact), *OTHER_FAMILIES])
def test_verify(load, monkeypatch, name):
    """Cold, reused, pre-empted, restored, drafted and scored, and on every instruction set."""
    monkeypatch.setattr("jaxllm.engine.core.burst_length", lambda model: 0)  # slow to compile
    verdicts = verify(Probe.fitting(load(name, context=256), 56, 8, seed=0))
    excused = {"new process"} | (
        {"instruction sets"} if not library.instruction_sets()[1:] else set()
    )
    assert [x for x in verdicts if x.result != "same" and x.check not in excused] == []
