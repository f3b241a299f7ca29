"""Which kernels a device gets, what they call themselves, and how they fall back on xla."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxllm import InputError, kernels
from jaxllm.kernels import CpuKernels, XlaKernels
from jaxllm.kernels.cuda import SAMPLER, CudaKernels, driver, linear, trials
from jaxllm.kernels.interface import Heads, Needs
from scripts.checks.cuda import host
from tests.cuda.support import ON_GPU, cuda, host_only, sweep
from tests.kernel_support import assert_close, prefill, random_model

choose = kernels.choose.__wrapped__


def identity(chosen):
    return chosen.name, chosen.revision


@pytest.mark.parametrize(
    ("platform", "arguments", "cause"),
    [
        ("tpu", {"arithmetic": "portable"}, "a TPU has no portable arithmetic"),
        ("gpu", {"arithmetic": "portable", "backend": "xla"}, "the xla back end sums in XLA's own"),
        ("gpu", {"arithmetic": "fast", "inexact": True}, "inexact sums in XLA's own order"),
        ("gpu", {"arithmetic": "Quick"}, "must be portable or fast, not 'Quick'"),
    ],
)
def test_an_arithmetic_that_cannot_be_had_is_refused(monkeypatch, platform, arguments, cause):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    with pytest.raises(InputError, match=cause):
        choose(**arguments)


@pytest.fixture
def gpu(monkeypatch):
    """gpu(architecture) puts the mock driver where the real one would be found."""

    def install(architecture):
        mock = host.mock_driver()
        device = type("Device", (), {"local_hardware_id": mock.add_card(8, architecture, 1 << 17)})
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        monkeypatch.setattr(jax, "local_devices", lambda: [device])
        monkeypatch.setattr(driver.ctypes, "CDLL", lambda *_: mock)
        monkeypatch.setattr(driver, "launcher", lambda: mock)
        monkeypatch.setattr(driver.compiler, "nvrtc", lambda: None)
        driver.local_card.cache_clear()

    yield install
    driver.local_card.cache_clear()


@host_only
def test_a_gpu_is_fast_by_default_and_portable_under_the_cpus_name(gpu):
    gpu(89)
    assert identity(choose()) == identity(choose("gpu")) == ("gpu", "2, fast, sm_89")
    assert identity(choose(arithmetic="portable")) == identity(CpuKernels())


@host_only
def test_an_older_card_gets_xla_and_a_notice(gpu, caplog):
    gpu(75)
    assert choose("gpu", arithmetic="portable") == XlaKernels("gpu")
    [notice] = caplog.messages
    assert "this card is sm_75" in notice and notice.endswith("using the slower xla back end")


def test_every_fall_back_has_an_identity_of_its_own():
    failures = [set(), {"norms"}, {"attention"}, {SAMPLER}]
    all_kinds = [
        replace(cuda(fast), failed=frozenset(x)) for fast in (False, True) for x in failures
    ]
    assert len(set(map(identity, all_kinds))) == 8
    assert [x.name for x in all_kinds].count("cpu") == 1


@pytest.mark.parametrize("failed", [{"bf16 weights", SAMPLER}, sweep({"norms", "attention"})])
def test_a_model_runs_with_some_kernels_replaced(failed):
    tokens = list(range(9))
    _, replaced = prefill(random_model(replace(cuda(), failed=frozenset(failed))), tokens)
    assert_close(replaced, prefill(random_model(cuda()), tokens)[1], 2e-2)


@pytest.mark.parametrize("fast", [False, sweep(True)])
def test_the_kernels_pass_their_first_use_check(fast, caplog, monkeypatch):
    heads, hidden = (Heads(32, 8, 128), 4096) if ON_GPU else (Heads(1, 1, 16), 32)
    if not ON_GPU:
        monkeypatch.setattr(CudaKernels, "attention_sizes", lambda *_: (17, 1))
    matrices = frozenset({("bf16", 2 * hidden, hidden), ("q4_k", hidden, max(hidden, 256))})
    assert cuda(fast).checked(Needs(matrices, frozenset({heads}), "f16")) == cuda(fast)
    assert not caplog.messages


def test_a_wrong_product_and_a_graph_that_fails_are_noticed(caplog, monkeypatch):
    def refuse_graphs(chosen, sizes):
        if chosen.loops_in_graphs:
            raise RuntimeError("no conditional nodes")
        yield np.ones((1, 1))

    def off_by_a_bit(*arguments, multiply=linear.multiply):
        return [y * (1 + 2**-23) for y in multiply(*arguments)]

    monkeypatch.setattr(linear, "multiply", off_by_a_bit)
    monkeypatch.setattr(trials, "loop", refuse_graphs)
    chosen = replace(cuda(cores=5), failed=frozenset({SAMPLER, "norms"}))
    checked = chosen.checked(Needs(frozenset({("f32", 32, 32)}), frozenset(), "f16"))
    assert "f32 weights" in checked.failed and checked.name == "gpu"
    assert "xla_gpu_enable_command_buffer" not in checked.compiler_options
    product, graph = caplog.messages
    assert product.startswith("the gpu kernel for f32 weights differs from cpu by")
    assert "no conditional nodes" in graph
