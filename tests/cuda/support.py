"""Where JAX has a GPU, these tests run on it. Elsewhere the kernels run on the host shim."""

import copy
import functools

import jax
import numpy as np
import pytest

from jaxllm.kernels import CpuKernels
from jaxllm.kernels.cuda import CudaKernels
from jaxllm.kernels.cuda.driver import local_card
from scripts.checks.cuda import host
from tests.equality import assert_equal

ON_GPU = jax.default_backend() == "gpu"
sweep = functools.partial(pytest.param, marks=pytest.mark.sweep)
host_only = pytest.mark.skipif(ON_GPU, reason="this is a test of the mock driver")


@functools.cache
def cuda(fast=False, architecture=90, cores=6):
    """With so few cores, small problems take the tiles that large ones would."""
    if ON_GPU and architecture != 90:
        pytest.skip("a real card has only its own architecture")
    if not ON_GPU:
        return CudaKernels(fast=fast, card=host.card(architecture, cores))
    card = copy.copy(local_card())
    card.cores = cores
    return CudaKernels(fast=fast, card=card)


def on_cpu(compute):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, compute(CpuKernels()))


def assert_cpu_bits(compute, kernels=None):
    """`compute` takes kernels, and gives arrays."""
    expected = on_cpu(compute)
    jax.tree.map(assert_equal, compute(kernels or cuda()), expected)
    return expected
