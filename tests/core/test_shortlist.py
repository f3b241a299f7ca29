"""The shortlist against the same samplers on the whole vocabulary."""

from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
import pytest

from jaxllm import sampling
from jaxllm.kernels import CpuKernels
from jaxllm.sampling import SamplerParams, chain, common, shortlist
from tests.equality import assert_equal

VOCAB = 9001  # its last block is not whole
SETTINGS = {
    "temperature": [0.0, 0.8, 1.0],
    "top_k": [0, 1, 40, 64, 65],
    "top_p": [1.0, 0.95, 0.3],
    "min_p": [0.0, 0.05],
}


@dataclass(frozen=True)
class Whole(CpuKernels):
    sums_in_lanes = False


def cases(count):
    """Logits that are flat or peaked, with many ties or none, and with nearly all masked."""
    rng = np.random.default_rng(0)
    for seed in range(count):
        logits = rng.standard_normal(VOCAB) * rng.choice([0.1, 1, 5])
        logits = rng.choice([logits, logits.round() + 0.0]).astype(np.float32)
        logits[rng.random(VOCAB) < rng.choice([0, 0.998])] = -np.inf
        logits[-1] = rng.choice([logits[-1], logits.max()])
        params = SamplerParams(**{name: rng.choice(x).item() for name, x in SETTINGS.items()})
        yield params.with_fixed_types(), logits, seed


def test_the_stages_leave_the_same_logits():
    @jax.jit
    def both(params, logits):
        arguments = logits, common.specialized(params), None, CpuKernels()
        results = shortlist.run_stages(*arguments), common.run_stages(*arguments)
        return shortlist.suffices(params), *results

    results = [both(params, logits) for params, logits, _ in cases(80)]
    listed = [pair for suffices, *pair in results if suffices]
    assert 40 < len(listed) < len(results)
    for short, whole in listed:
        assert_equal(short, whole)


@pytest.mark.sweep
def test_draws_are_the_same_with_a_mask_a_bias_and_other_samplers():
    assert shortlist.pays(VOCAB, CpuKernels())
    rng = np.random.default_rng(1)
    draws = [jax.jit(partial(chain.draw, kernels=x)) for x in (CpuKernels(), Whole())]
    for params, logits, seed in cases(50):
        other = [{}, {}, {"repeat_penalty": 1.5}, {"min_keep": 100}, {"mirostat": 2}][seed % 5]
        bias = rng.standard_normal(VOCAB, np.float32) * (seed % 2)
        params = params.replace(logit_bias=bias, **other).with_fixed_types()
        state = sampling.accept(sampling.init(params, seed), [int(logits.argmax())])
        mask = rng.integers(2**32, size=-(-VOCAB // 32), dtype=np.uint32)
        jax.tree.map(assert_equal, *(draw(params, state, logits, mask, None) for draw in draws))
    for logits[5000] in np.nan, -np.nan, np.inf:
        greedy = params.replace(temperature=0, mirostat=0).with_fixed_types()
        assert draws[0](greedy, state, logits, mask, None)[1].token == -1
