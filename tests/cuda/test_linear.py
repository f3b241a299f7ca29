"""Portable products against the CPU's bits; fast ones against float64, and against themselves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.checkpoints.weights.codes import values
from jaxllm.kernels.first_use import normal, random_weights
from jaxllm.kernels.interface import Activated, Normed
from jaxllm.kernels.quantized import DISTINCT, FORMATS
from tests.cuda.support import assert_cpu_bits, cuda, sweep
from tests.equality import assert_equal
from tests.kernel_support import assert_close, product
from tests.tiers import tiered

KINDS = ["f32", "f16", "bf16", "q8_0", "q4_0", "q5_0", "q4_k", "q5_k", "q6_k"]
OTHERS = [*(kind for kind in DISTINCT if kind not in KINDS), "fp8_g32", "uint4_g32", "nvfp4_g64"]
STEPS = [(1, 70), (3, 70), (13, 70), (16, 400), (70, 33), (64, 400), (130, 260)]  # every tile


def depth(kind):
    """Several steps, of which the last is short."""
    return 333 if kind not in FORMATS else 1280 if FORMATS[kind].block > 32 else 1184


@pytest.mark.parametrize(
    ("kind", "tokens", "outputs"),
    [
        (pytest.param if (i - j) % 4 == 0 or tokens == 1 else sweep)(kind, tokens, outputs)
        for i, kind in enumerate(KINDS)
        for j, (tokens, outputs) in enumerate(STEPS)
    ],
)
def test_products_have_the_cpus_bits(kind, tokens, outputs):
    x, real = normal(tokens, depth(kind)), max(tokens - 2, 1)
    assert_cpu_bits(lambda k: product(k, kind, (outputs, depth(kind)), x, [0, real]))


@pytest.mark.parametrize(
    ("kind", "tokens", "outputs"),
    tiered(
        # Each meets both kinds of tile. Those with the most arithmetic of their own meet all.
        [
            (kind, *step)
            for i, kind in enumerate(OTHERS)
            for step in (STEPS if kind in ("q2_k", "fp8_g128") else (STEPS[i % 2], STEPS[2]))
        ],
        [("q2_k", 3, 70), ("iq4_xs", 13, 70), ("fp8_g128", 1, 70)],
    ),
)
def test_the_other_formats_have_the_cpus_bits(kind, tokens, outputs):
    test_products_have_the_cpus_bits(kind, tokens, outputs)


@pytest.mark.sweep
def test_fp8_on_tensor_cores_is_close_and_gives_a_row_the_same_bits_in_any_tile():
    kernels, kind, x = cuda(True), "fp8_g32", normal(130, 288) * 1e6  # too large for float16
    whole = product(kernels, kind, (400, 288), x, [0, 130])
    assert_close(whole, np.float64(x) @ values(random_weights(kind, 400, 288)).T, 5e-4)
    for tokens in 1, 16, 40:
        assert_equal(product(kernels, kind, (400, 288), x[-tokens:], [0, tokens]), whole[-tokens:])


@pytest.mark.parametrize("kind", ["bf16", "q4_k", sweep("q8_0")])
def test_a_ring_of_stages_goes_round_several_times(kind):
    x = normal(1, 16384)
    assert_cpu_bits(lambda k: product(k, kind, (40, 16384), x, [0, 1]), cuda(architecture=90))


@pytest.mark.parametrize("kind", ["f32", "q8_0", sweep("bf16"), sweep("q5_k")])
def test_subnormals_are_flushed_as_on_the_cpu(kind):
    scales = np.float32([1e-38, 1e-39, 3e-37, 1e-30, 0, 1e-29, 1e30, 1])[:, None]
    x = normal(8, 256) * scales
    expected = assert_cpu_bits(lambda k: product(k, kind, (64, 256), x, [0, 8]).view(np.int32))
    assert not (expected[1] << 1).any() and expected[7].all()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_rounding_to_int8_does_not_hide_a_bad_input(bad):
    x = normal(1, 1184)
    x[0, 37] = bad
    assert np.isnan(product(cuda(), "q8_0", (70, 1184), x, [0, 1])).all()


@pytest.mark.parametrize("kind", ["bf16", "q4_0"])
@pytest.mark.parametrize("bounds", [[0, 1, 1, 20, 75], [0, 0, 1, 1, 1, 3, 3, 3, 3], [0, 0, 0]])
def test_each_expert_multiplies_its_own_rows(kind, bounds):
    x, shape = normal(bounds[-1] + 1, 96), (len(bounds) - 1, 40, 96)
    assert_cpu_bits(lambda k: product(k, kind, shape, x, bounds))


@pytest.mark.parametrize("kinds", [("bf16",) * 3, ("q4_k", "q4_k", "q6_k")])
@pytest.mark.parametrize("tokens", [1, sweep(20)])
def test_fusing_keeps_every_rounding(kinds, tokens):
    x, factor, residual = normal(tokens, 512), normal(tokens, 512, seed=1), normal(tokens, 70)
    weight, bias = normal(2, 512, seed=2)

    def fused(kernels):
        matrices = [kernels.pack(random_weights(k, 70 - 20 * i, 512)) for i, k in enumerate(kinds)]

        def run(x, factor, weight, bias, residual, matrices, bounds):
            return [
                kernels.fused_linears(Normed(x, weight, None, 1e-5), matrices, bounds),
                kernels.fused_linears(Normed(x, weight, bias, 1e-5), matrices[:1], bounds),
                kernels.fused_linears(Activated("silu", x, factor), matrices[:1], bounds, residual),
                kernels.fused_linears(Activated("gelu_tanh", x, None), matrices[:1], bounds),
            ]

        bounds = np.int32([0, min(tokens, 17)])
        return jax.jit(run)(x, factor, weight, bias, residual, matrices, bounds)

    assert_cpu_bits(fused)


@pytest.mark.parametrize("kind", tiered([*KINDS, "q3_k", "mxfp4", "fp8_g32"], KINDS))
def test_an_embedding_is_read_from_the_panels(kind):
    def look_up(kernels):
        matrix = kernels.pack(random_weights(kind, 70, depth(kind)))
        return jax.jit(kernels.look_up, static_argnums=2)(
            matrix, np.int32([69, 0, 35]), depth(kind)
        )

    assert_cpu_bits(look_up)


@pytest.mark.parametrize(
    ("kind", "architecture"), [("bf16", 90), ("f16", 80), sweep("f16", 90), sweep("bf16", 120)]
)
def test_tensor_cores_are_close_and_give_a_row_the_same_bits_in_any_tile(kind, architecture):
    kernels, x = cuda(True, architecture), normal(130, 333)
    weights = random_weights(kind, 700, 333)
    whole = product(kernels, kind, (700, 333), x, [0, 130])
    assert_close(whole, x.astype(weights.dtype).astype(float) @ weights.astype(float).T, 1e-5)
    for tokens, outputs in (1, 70), (16, 33), (64, 400), (65, 64):
        part = product(kernels, kind, (outputs, 333), x[-tokens:], [0, tokens])
        assert_equal(part, whole[-tokens:, :outputs])


def test_tensor_cores_add_a_residual_and_clear_the_padding():
    kernels, x, residual = cuda(True), normal(70, 128), normal(70, 96, seed=1)
    matrix, bounds = kernels.pack(random_weights("bf16", 96, 128)), jnp.int32([0, 66])
    [fused] = jax.jit(kernels.fused_linears)(x, [matrix], bounds, residual)
    plain = jax.jit(kernels.linear)(x, matrix, bounds)
    assert_equal(fused, residual + plain)
    assert plain[:66].all() and not plain[66:].any()
