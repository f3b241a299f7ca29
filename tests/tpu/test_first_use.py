"""The TPU's part in the first-use check: what it asks to have tried, and its fall back on xla."""

from dataclasses import replace

import jax.numpy as jnp
import pytest

from jaxllm.kernels.interface import Heads, Needs
from tests.equality import assert_equal
from tests.kernel_support import PLATFORM, Rows, normal, product
from tests.tpu.support import TPU, XLA

NEEDS = Needs(frozenset({("bf16", 70, 64)}), frozenset({Heads(2, 1, 16)}), "bf16")


@pytest.mark.skipif(PLATFORM != "tpu", reason="the trials at full size are for real hardware")
def test_every_kernel_passes_on_this_device():
    matrices = {(kind, 4096, inputs) for kind in ("bf16", "q4_k") for inputs in (4096, 14336)}
    assert not TPU.checked(Needs(matrices, {Heads(32, 8, 128)}, "bf16")).failed


@pytest.mark.sweep
def test_every_kernel_passes_for_a_tiny_model():
    assert not TPU.checked(NEEDS).failed


def test_each_tile_of_rows_is_tried():
    assert TPU.linear_sizes("bf16", 4096, 4096) == (1, 32, 64, 128, 256, 1024)
    assert TPU.linear_sizes("f32", 4096, 14336) == (1, 32, 64, 256)


@pytest.mark.skipif(PLATFORM != "cpu", reason="needs a device that cannot compile Pallas")
def test_kernels_that_do_not_compile_are_replaced():
    compiled = replace(TPU, interpret=False)
    checked = compiled.checked(NEEDS)
    replaced = f"xla {XLA.version} for attention, bf16 weights, norms"
    assert checked.revision == f"{compiled.revision}, {replaced}"
    rows, tokens = Rows(40, 2, 1, 16, 16, jnp.dtype("bfloat16")), [(0, 39)]
    assert_equal(rows.attend(checked, tokens, 1), rows.attend(XLA, tokens, 1))
    operands = "bf16", (70, 64), normal(1, 64), [0, 1]
    assert_equal(product(checked, *operands), product(XLA, *operands))
    operands = normal(1, 64), normal(64), None, 1e-5, 1
    assert_equal(checked.norm(*operands), XLA.norm(*operands))


def test_a_cache_that_the_kernel_cannot_read_goes_to_xla_untried():
    rows, tokens = Rows(40, 2, 1, 16, 16, jnp.dtype("float16")), [(0, 39)]
    assert_equal(rows.attend(TPU, tokens, 1), rows.attend(XLA, tokens, 1))
    trials = TPU.trials(NEEDS._replace(cache_type="f16"))
    assert "attention" not in [trial.kernel for trial in trials]
