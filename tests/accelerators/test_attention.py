"""The accelerators' attention against `xla`, and the exactness contract."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu

from jaxllm.kernels import InexactKernels, XlaKernels
from jaxllm.kernels.cells import DTYPES
from jaxllm.kernels.gpu import attention as gpu_attention
from jaxllm.kernels.tpu import TpuKernels
from jaxllm.kernels.tpu import attention as tpu_attention
from tests.accelerators.support import PLATFORM, Rows, assert_close, each_back_end
from tests.equality import assert_equal

XLA = XlaKernels(PLATFORM)
LONG = max(gpu_attention.SPAN, tpu_attention.SPAN) + 52


def run(seq, start, end):
    return [(seq, column) for column in range(start, end)]


def layouts(length):
    """Cells at random, and in runs that start and end anywhere."""
    random = np.random.default_rng(0)
    runs = np.split(np.arange(2 * length), np.sort(random.integers(0, 2 * length, length // 20)))
    random.shuffle(runs)
    return random.permutation(2 * length), np.concatenate(runs)


@each_back_end
@pytest.mark.parametrize(
    ("dtype", "heads", "head_dim", "rope_dims", "window", "cap"),
    [("float32", 6, 20, 12, None, 3.0), (None, 2, 96, 0, 5, None)],
)
def test_attention_agrees_with_xla(kernels, dtype, heads, head_dim, rope_dims, window, cap):
    dtype = dtype or DTYPES[kernels.cache_type]
    rows = Rows(400, heads, 2, head_dim, rope_dims, jnp.dtype(dtype), window, cap)
    tokens = [*run(1, 240, 330), (0, 398), (1, 330), (0, 399)]
    result, expected = (rows.attend(k, tokens, 96, layouts(400)[1]) for k in (kernels, XLA))
    assert_close(result, expected, max(jnp.finfo(dtype).eps, 1e-5))


@each_back_end
def test_a_token_has_the_same_bits_in_any_step_and_layout_and_beside_any_heads(kernels):
    """The window is long enough to cross the edges of both back ends' spans."""
    rows = Rows(LONG, 4, 2, 16, 16, jnp.dtype("bfloat16"), 330)
    tokens = [*run(0, LONG - 70, LONG), *run(1, 0, 3), *run(1, 250, 270)]
    whole = rows.attend(kernels, tokens, 128)
    assert_close(whole, rows.attend(XLA, tokens, 128), jnp.finfo(jnp.bfloat16).eps)
    for cells in layouts(LONG):
        assert_equal(rows.attend(kernels, tokens[9:], 128, cells), whole[9:])
        for chosen in [69], [70], [0, 92], [76, 17, 18, 19]:
            part = rows.attend(kernels, [tokens[i] for i in chosen], 4, cells)
            assert_equal(part, whole[chosen])
    alone = rows.attend(kernels, tokens[68:71], 4, kv_heads=1)
    assert_equal(alone, whole[68:71, :2])


def test_an_xla_head_has_the_same_bits_among_any_number_of_others():
    rows, tokens = Rows(300, 4, 4, 16, 16, jnp.dtype("bfloat16")), [(0, 299), (1, 7)]
    alone = rows.attend(XLA, tokens, 4, kv_heads=1)
    assert_equal(alone, rows.attend(XLA, tokens, 4)[:, :1])


@pytest.mark.skipif(PLATFORM != "cpu", reason="only the interpreter watches memory")
def test_the_tpu_copies_stay_in_bounds_and_are_awaited(capsys):
    """This interpreter copies only when asked to wait, and fills fresh memory with NaN."""
    watched = TpuKernels(interpret=tpu.InterpretParams(detect_races=True))
    rows, tokens = Rows(260, 2, 1, 16, 16, jnp.dtype("float32")), [(0, 259), (1, 1)]
    cells = np.roll(np.arange(520), 250)  # one run ends with the pool
    assert_close(rows.attend(watched, tokens, 4, cells), rows.attend(XLA, tokens, 4), 1e-5)
    assert "RACE" not in capsys.readouterr().out


@pytest.mark.parametrize("size", [2, 40])
def test_inexact_attention_agrees_with_xla(size):
    rows = Rows(100, 4, 2, 16, 12, jnp.dtype("float32"), 30, 3.0)
    tokens = [(1, 99), *run(0, 50, 48 + size)]
    result, expected = (rows.attend(k, tokens, size) for k in (InexactKernels(PLATFORM), XLA))
    assert_close(result, expected, 1e-5)
