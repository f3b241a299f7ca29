"""Sinks and latents on the back ends whose arithmetic is their own."""

import numpy as np
import pytest

from jaxllm.kernels import InexactKernels
from jaxllm.kernels.accelerator import AcceleratorKernels
from jaxllm.kernels.first_use import fault
from jaxllm.kernels.interface import Heads, Needs
from tests.cuda.support import cuda
from tests.equality import assert_equal
from tests.families.test_exactness import logits
from tests.kernel_support import PLATFORM
from tests.tpu.support import TPU

pytestmark = pytest.mark.sweep
KERNELS = {
    "inexact": lambda: InexactKernels(PLATFORM),
    "tpu": lambda: TPU,
    "gpu": lambda: cuda(True),
}


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("name", ["deepseek-v3", "gpt-oss"])
def test_a_model_is_close_to_the_cpus(tiny, monkeypatch, name, backend):
    for kind in AcceleratorKernels, type(cuda()):
        monkeypatch.setattr(kind, "checked", lambda self, needs: self)  # none may be replaced

    def run(size, **settings):
        return logits(tiny(name), 16, [size], cache_type="bf16", **settings)

    whole = run(16, backend=KERNELS[backend]())
    assert np.median(np.abs(whole - run(16))) < 0.02
    if backend == "gpu":
        assert_equal(run(1, backend=KERNELS[backend]()), whole)


@pytest.mark.parametrize("fast", [False, True])
def test_a_latent_passes_its_first_use_trial(fast):
    kernels, needs = cuda(fast), Needs({("f32", 32, 32)}, {Heads(2, 1, 32, latent=True)}, "f16")
    [trial] = [x._replace(sizes=(4, 1)) for x in kernels.trials(needs) if x.kernel == "attention"]
    standard = kernels.reference("attention"), kernels.tolerance("attention", "f16")
    assert fault(trial, kernels, *standard) is None
