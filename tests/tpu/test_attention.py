"""The TPU's attention against `xla`, and the exactness contract."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu

from jaxllm.kernels.tpu import TpuKernels
from jaxllm.kernels.tpu import attention as tpu_attention
from tests.equality import assert_equal
from tests.kernel_support import PLATFORM, Rows, assert_close, layouts, run
from tests.tpu.support import TPU, XLA

LONG = tpu_attention.SPAN + 52


@pytest.mark.parametrize(
    ("dtype", "heads", "head_dim", "rope_dims", "window", "cap"),
    [("float32", 6, 20, 12, None, 3.0), ("bfloat16", 2, 96, 0, 5, None)],
)
def test_attention_agrees_with_xla(dtype, heads, head_dim, rope_dims, window, cap):
    rows = Rows(400, heads, 2, head_dim, rope_dims, jnp.dtype(dtype), window, cap)
    tokens = [*run(1, 240, 330), (0, 398), (1, 330), (0, 399)]
    result, expected = (rows.attend(k, tokens, 96, layouts(400)[1]) for k in (TPU, XLA))
    assert_close(result, expected, max(jnp.finfo(dtype).eps, 1e-5))


def test_a_token_has_the_same_bits_in_any_step_and_layout_and_beside_any_heads():
    """The window is long enough to cross the edges of both back ends' spans."""
    rows = Rows(LONG, 4, 2, 16, 16, jnp.dtype("bfloat16"), 330)
    tokens = [*run(0, LONG - 70, LONG), *run(1, 0, 3), *run(1, 250, 270)]
    whole = rows.attend(TPU, tokens, 128)
    assert_close(whole, rows.attend(XLA, tokens, 128), jnp.finfo(jnp.bfloat16).eps)
    for cells in layouts(LONG):
        assert_equal(rows.attend(TPU, tokens[9:], 128, cells), whole[9:])
        for chosen in [69], [70], [0, 92], [76, 17, 18, 19]:
            part = rows.attend(TPU, [tokens[i] for i in chosen], 4, cells)
            assert_equal(part, whole[chosen])
    alone = rows.attend(TPU, tokens[68:71], 4, kv_heads=1)
    assert_equal(alone, whole[68:71, :2])


@pytest.mark.skipif(PLATFORM != "cpu", reason="only the interpreter watches memory")
def test_the_tpu_copies_stay_in_bounds_and_are_awaited(capsys):
    """This interpreter copies only when asked to wait, and fills fresh memory with NaN."""
    watched = TpuKernels(interpret=tpu.InterpretParams(detect_races=True))
    rows, tokens = Rows(260, 2, 1, 16, 16, jnp.dtype("float32")), [(0, 259), (1, 1)]
    cells = np.roll(np.arange(520), 250)  # one run ends with the pool
    assert_close(rows.attend(watched, tokens, 4, cells), rows.attend(XLA, tokens, 4), 1e-5)
    assert "RACE" not in capsys.readouterr().out
