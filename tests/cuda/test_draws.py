"""Whole draws of a step, all rows at once on the CUDA kernels, have the CPU's bits."""

import functools

import jax
import pytest

from jaxllm.sampling.batch import Draws
from tests.core.test_draws import random_step
from tests.cuda.support import assert_cpu_bits, sweep


@functools.cache
def compiled(kernels):
    return jax.jit(Draws.__call__, compiler_options=kernels.compiler_options)


@pytest.mark.parametrize("kind", [{"common": True}, sweep({"drafts": True})], ids="-".join)
def test_draws_have_the_cpus_bits(kind):
    def draw(seed, kernels):
        draws, states, logits = random_step(seed, **kind)
        return compiled(kernels)(draws.replace(kernels=kernels), states, logits)

    for seed in range(8):
        assert_cpu_bits(functools.partial(draw, seed))
