"""What is special to the `xla` back end and to the inexact one."""

import jax.numpy as jnp
import pytest

from jaxllm.kernels import InexactKernels, XlaKernels, choose
from tests.equality import assert_equal
from tests.kernel_support import (
    PLATFORM,
    Rows,
    assert_close,
    normal,
    prefill,
    product,
    random_model,
    run,
)

XLA = XlaKernels(PLATFORM)
TOKENS = list(range(5, 21))


def test_an_xla_head_has_the_same_bits_among_any_number_of_others():
    rows, tokens = Rows(300, 4, 4, 16, 16, jnp.dtype("bfloat16")), [(0, 299), (1, 7)]
    alone = rows.attend(XLA, tokens, 4, kv_heads=1)
    assert_equal(alone, rows.attend(XLA, tokens, 4)[:, :1])


@pytest.mark.parametrize("size", [2, 40])
def test_inexact_attention_agrees_with_xla(size):
    rows = Rows(100, 4, 2, 16, 12, jnp.dtype("float32"), 30, 3.0)
    tokens = [(1, 99), *run(0, 50, 48 + size)]
    result, expected = (rows.attend(k, tokens, size) for k in (InexactKernels(PLATFORM), XLA))
    assert_close(result, expected, 1e-5)


def test_inexact_is_close_to_xla_and_named_apart():
    inexact, xla = choose("auto", inexact=True), XlaKernels(PLATFORM)
    assert inexact == InexactKernels(PLATFORM) and inexact.name == "inexact"
    ours, theirs = (prefill(random_model(kernels), TOKENS)[1] for kernels in (inexact, xla))
    assert_close(ours, theirs, 2**-6)
    operands = "q4_k", (3, 70, 256), normal(16, 256), [1, 2, 2, 12]
    assert_close(product(inexact, *operands), product(xla, *operands), 1e-5)
