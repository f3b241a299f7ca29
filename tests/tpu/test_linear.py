"""The TPU's matrix products, and its smaller kernels, against `xla`."""

import jax
import numpy as np
import pytest

from jaxllm.kernels import XlaKernels
from jaxllm.kernels.first_use import random_weights
from jaxllm.kernels.matrix import Matrix
from jaxllm.kernels.quantized import DISTINCT, FORMATS
from tests.equality import assert_equal
from tests.kernel_support import assert_close, normal, product
from tests.tiers import tiered
from tests.tpu.support import TPU, XLA

KINDS = ["f32", "f16", "bf16", *DISTINCT]


@pytest.mark.parametrize("kind", tiered(KINDS, [*KINDS[:6], "q2_k", "q4_k", "nvfp4_g128"]))
def test_each_run_of_rows_meets_its_own_matrix(kind):
    inputs = 77 if kind not in FORMATS else 512 if FORMATS[kind].block > 32 else 160
    operands = kind, (4, 300, inputs), normal(40, inputs), [1, 2, 2, 5, 35]
    result = product(TPU, *operands)
    assert_close(result, product(XLA, *operands), 1e-5)
    assert not result[0].any() and not result[35:].any()


def test_a_row_has_the_same_bits_in_any_step():
    kind, shape, x = "q8_0", (256, 2080), normal(600, 2080)
    whole = product(TPU, kind, shape, x, [0, 70])
    assert_close(whole, product(XLA, kind, shape, x, [0, 70]), 1e-5)
    for size in 1, 64:
        part = product(TPU, kind, shape, x[5 : 5 + size], [0, size])
        assert_equal(part, whole[5 : 5 + size])


@pytest.mark.parametrize("kernels", [TPU, XLA, XlaKernels("gpu")], ids=["tpu", "xla", "xla-gpu"])
def test_a_panel_has_the_same_bits_among_any_number_of_others(kernels):
    matrix, x = kernels.pack(random_weights("bf16", 1280, 1024)), normal(4, 1024)
    width, linear = matrix.planes["low"].shape[-1], jax.jit(kernels.linear)
    alone = Matrix({"low": matrix.planes["low"][:, -1:]}, "bf16", width)
    bounds = np.int32([0, 4])
    assert_equal(linear(x, alone, bounds), linear(x, matrix, bounds)[:, -width:])


def test_every_finite_float16_weight_is_read_exactly():
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    weights = every[np.isfinite(every)].reshape(-1, 64)
    matrix, bounds = TPU.pack(weights), np.int32([0, 64])
    read = jax.jit(TPU.linear)(np.eye(64, dtype=np.float32), matrix, bounds)
    assert_equal(read, weights.T.astype(np.float32))
    looked_up = jax.jit(Matrix.rows)(matrix, np.int32([900, 0]))
    assert_equal(looked_up, weights[[900, 0]])


def test_the_small_kernels_agree_with_xla_and_ignore_the_batch():
    weight, bias = normal(37, seed=1), normal(37, seed=2)

    def run(kernels, x, count):
        def compute(x, count):
            return [
                kernels.norm(x, weight, None, 0.01, count),
                kernels.norm(x, weight, bias, 0.01, count),
                kernels.apply("silu", x, x + 1, count),
                kernels.multiply_add(x, weight, bias),
                kernels.log_softmax(x),
            ]

        return np.stack(jax.jit(compute)(x, np.int32(count)))

    x = normal(200, 3, 37) + 1
    whole = run(TPU, x, 190)
    assert_close(whole, run(XLA, x, 190), 1e-6)
    assert_equal(run(TPU, x[189:190], 1), whole[:, 189:190])
