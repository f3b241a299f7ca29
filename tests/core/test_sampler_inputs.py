"""Seeds, batches and transforms, as the pure samplers take them."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

from jaxllm import sampling
from jaxllm.kernels.cpu import CpuKernels
from jaxllm.sampling import SamplerParams
from jaxllm.sampling.transforms import traced
from tests.core.test_draws import AtOnce
from tests.equality import assert_equal

PARAMS, BIG = SamplerParams(), 2**40 + 7


def key(seed, **more):
    return sampling.init(PARAMS, seed, window=4, **more).key.tolist()


def test_every_spelling_of_a_seed_is_that_seed():
    small, big = key(7), key(BIG)
    assert small != big
    for seed in np.int64(BIG), np.uint64(BIG), np.array(BIG), [256, 7], jnp.uint32([256, 7]):
        assert key(seed) == big
    keys = jax.random.key(7), jax.random.PRNGKey(7), jax.random.key(7, impl="rbg")
    for seed in *keys, np.int64(7), np.uint8(7), jnp.int32(7), (jnp.uint32(0), 7):
        assert key(seed) == small
    assert key(np.int64([BIG, 7, 7])) == key([[256, 7], [0, 7], [0, 7]]) == [big, small, small]
    assert key([2**64 - 1, 7], batch=2) == [key(np.uint64(2**64 - 1)), small]
    assert key(7, sample=[0, 1]) == [small, key(7, sample=1)]
    assert jax.vmap(lambda x: sampling.init(PARAMS, 7, x).key)(np.arange(1)).tolist() == [small]
    assert key([7, 8], sample=[0, 1]) == [small, key(8, sample=1)]
    pair = jax.random.split(keys[0])
    assert jax.jit(lambda x: sampling.init(PARAMS, x).key)(pair).tolist() == [*map(key, pair)]


class Boost(struct.PyTreeNode):
    token: int
    amount: float

    def __call__(self, logits, state):
        return logits.at[self.token].add(self.amount)


@pytest.mark.sweep
@pytest.mark.parametrize("kernels", [CpuKernels(), AtOnce()], ids=["in turn", "at once"])
def test_a_batch_samples_as_its_rows_alone(kernels):
    random = np.random.default_rng(0)
    shared = {"repeat_penalty": 2.0, "logit_bias": np.float32(random.normal(size=64))}
    own = {"temperature": [0.5, 0, 2], "top_k": [5, 0, 0], "mirostat": [0, 0, 2]}
    prompts, logits = [[1, 2, 3], [], [4]], np.float32(random.normal(size=(3, 64)))
    more = {"mask": np.uint32([2**32 - 2, 77]), "transform": Boost(3, 1.5), "kernels": kernels}

    def run(params, seed, prompt, logits):
        state = sampling.accept(sampling.init(params, seed, window=4), prompt)
        state, draw = sampling.sample(params, state, logits, **more)
        return (
            sampling.accept(state, draw.token),
            draw,
            sampling.process(params, state, logits, **more),
        )

    together = run(SamplerParams(**shared, **own), [5, 6, 7], prompts, logits)
    for row in range(3):
        params = SamplerParams(**shared, **{name: x[row] for name, x in own.items()})
        expected = run(params, 5 + row, prompts[row] or [-1], logits[row])
        jax.tree.map(lambda x, y, row=row: assert_equal(x[row], y), together, expected)


@dataclass
class Plain:
    values: object

    def __call__(self, logits, state):
        return logits + self.values[0]


def inside_a_branch(values):
    def transform(logits, state):
        return jax.lax.cond(
            state.mu > 0, lambda: jax.jit(lambda: logits + values[0])(), lambda: logits
        )

    return transform


HOLDERS = {
    "attribute": Plain,
    "closure": lambda values: lambda logits, _: logits + values[0],
    "partial": lambda values: functools.partial(lambda x, logits, _: logits + x[0], values),
    "pytree": lambda values: jax.tree_util.Partial(lambda x, logits, _: logits + x[0], values),
    "branch": inside_a_branch,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_transform_is_what_it_computes_when_it_is_given(holder):
    state, zeros = sampling.init(PARAMS, 0, window=4), np.zeros(2000, np.float32)
    for values in [0.1], np.full((1, 2000), 0.1, np.float32):
        transform = HOLDERS[holder](values)
        before, again = (traced(transform, 2000, 4) for _ in range(2))
        assert before.program == again.program and before.record() == again.record()
        old, new = np.float32(0.1), np.nextafter(np.float32(0.1), np.float32(1))
        if isinstance(values, list):
            values[0] = float(new)
        else:
            values[0, 1000] = new
        after = traced(transform, 2000, 4)
        assert (after.program == before.program) == (holder == "pytree")
        assert after.record() != before.record()
        assert (before(zeros, state)[1000], after(zeros, state)[1000]) == (old, new)


@pytest.mark.sweep
def test_a_transform_may_capture_tracers_and_keys_and_hold_sizes():
    state, zeros = sampling.init(PARAMS, 0, window=4), np.zeros(64, np.float32)
    noise = jax.random.key(1)

    def first(count, logits, _):
        return logits.at[:count].add(jax.random.uniform(noise, (count,)) + 1)

    @jax.jit
    def run(by):
        return sampling.process(PARAMS, state, zeros, transform=lambda logits, _: logits + by)[0]

    assert (run(1.0), run(2.0)) == (1, 2)
    for count in 2, 3:
        transform = jax.tree_util.Partial(first, count)
        assert (sampling.process(PARAMS, state, zeros, transform=transform) > 0).sum() == count
