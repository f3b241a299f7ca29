"""Norms and the sampler's operations have the CPU's bits, for a row alone or among others."""

from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxllm.kernels.first_use import normal
from jaxllm.kernels.interface import Function
from tests.cuda.support import assert_cpu_bits, cuda, sweep

EDGES = np.float32([0, -0.0, 1e-39, -1e-39, 1.2e-38, 1e-30, -87.2, -86.9, 87.9, 88.1, 1, 1e30])


def each_row(kernels, compute, *operands):
    if kernels.rows_at_once:
        return jax.jit(jax.vmap(compute))(*operands)
    return jax.jit(lambda *operands: lax.map(lambda row: compute(*row), operands))(*operands)


@pytest.mark.parametrize("shape", [(3, 77), (3, 2, 16), (3, 9001), sweep((3, 4096))])
def test_norms(shape):
    x, (weight, bias) = normal(*shape) + 1, normal(2, shape[-1], seed=1)
    x[1] *= 1e-20  # whose squares are subnormal
    for offsets in None, bias:
        assert_cpu_bits(lambda k, b=offsets: k.norm(x, weight, b, 1e-5, np.int32(2)))


@pytest.mark.parametrize("function", [*get_args(Function)[:5], *map(sweep, get_args(Function)[5:])])
def test_functions(function):
    x = np.concatenate([EDGES, 10 * normal(588)]).reshape(4, -1)
    x = np.abs(x) if function == "log" else x
    assert_cpu_bits(lambda k: k.apply(function, x, normal(*x.shape), np.int32(3)))
    assert_cpu_bits(lambda k: k.apply(function, x[0]))


def test_weighted_sum():
    x, rows, shares = normal(9, 300), np.int32([[4, 0, 8], [7, 4, 2], [1, 1, 1]]), normal(3, 3)
    assert_cpu_bits(lambda k: k.weighted_sum(x, rows, shares, np.int32(2)))


def test_products_divisions_and_roots():
    x, y = np.stack([np.concatenate([EDGES, normal(300)])] * 3), normal(3, 312, seed=1)

    def compute(kernels):
        def row(x, y):
            products = kernels.multiply_add(x, y, x), kernels.multiply_add(x, y[0], 2)
            return *products, kernels.divide(x, y), kernels.divide(1, y[1]), kernels.sqrt(abs(x))

        return each_row(kernels, row, x, y), kernels.multiply_add(x, y[:, :1], y[0])

    assert_cpu_bits(compute)


@pytest.mark.parametrize("size", [1, 50, 17_003])
def test_sums_and_draws(size):
    x, keys = 8 * normal(4, size), np.random.default_rng(0).integers(0, 2**32, (4, 2), np.uint32)
    x[1, 1::2] = x[2, :-1] = -np.inf

    def compute(kernels):
        def row(x, key):
            return kernels.total(x), kernels.log_softmax(x), kernels.gumbel_argmax(x, key)

        return each_row(kernels, row, x, keys)

    assert_cpu_bits(compute)


def test_a_draw_from_nothing_is_in_range():
    rows, keys = np.float32([[-np.inf] * 50, [np.nan] * 50]), np.ones((2, 2), np.uint32)
    assert each_row(cuda(), cuda().gumbel_argmax, rows, keys).tolist() == [0, 0]


@pytest.mark.parametrize("size", [5, 9001])
def test_the_shortest_prefix(size):
    random = np.random.default_rng(0)
    scores = np.stack([normal(size), np.rint(normal(size)), np.zeros(size, np.float32)] * 2)
    scores[3, ::2] = -np.inf
    weights = random.integers(0, 3, scores.shape, np.int32) * (scores > -np.inf)
    weights[:, 1] = 1
    targets = jnp.maximum(weights.sum(1) * np.array([0.3, 0.5, 0.7, 1, 0, 2]), 1).astype(np.int32)
    targets = np.asarray(targets)
    kept = assert_cpu_bits(lambda k: each_row(k, k.shortest_prefix, scores, weights, targets))
    assert kept[-1].all() and not kept[0].all()
