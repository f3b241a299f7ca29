"""The TPU's attention against `xla`, the exactness contract, and the copies that feed it."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu

from jaxllm.kernels.interface import Placement
from jaxllm.kernels.tpu import copies, pipeline, schedule
from tests.equality import assert_equal
from tests.kernel_support import PLATFORM, Rows, assert_close, layouts, run
from tests.tpu.support import TPU, XLA


@pytest.mark.parametrize(
    ("dtype", "heads", "head_dim", "rope_dims", "window", "cap"),
    [
        ("float32", 6, 20, 12, None, 3.0),
        pytest.param("bfloat16", 2, 96, 0, 5, None, marks=pytest.mark.sweep),
        pytest.param("float32", 24, 256, 192, 100, None, marks=pytest.mark.sweep),
    ],
)
def test_attention_agrees_with_xla(dtype, heads, head_dim, rope_dims, window, cap):
    rows = Rows(400, heads, 2, head_dim, rope_dims, jnp.dtype(dtype), window, cap)
    tokens = [(0, 397), *run(1, 240, 330), (0, 398), (1, 330), (0, 399)]
    result, expected = (rows.attend(k, tokens, 96, layouts(400)[1]) for k in (TPU, XLA))
    assert_close(result, expected, max(jnp.finfo(dtype).eps, 1e-5))


@pytest.mark.sweep
def test_a_token_has_the_same_bits_in_any_step_and_layout():
    """The window spans up to three blocks, and the row's first lies outside it."""
    rows = Rows(820, 4, 2, 16, 16, jnp.dtype("bfloat16"), 330)
    tokens = [*run(0, 750, 820), *run(1, 0, 3), *run(1, 250, 270)]
    whole = rows.attend(TPU, tokens, 128)
    assert_close(whole, rows.attend(XLA, tokens, 128), jnp.finfo(jnp.bfloat16).eps)
    for cells in layouts(820):
        assert_equal(rows.attend(TPU, tokens[9:], 128, cells), whole[9:])
        for chosen in [69], [70], [0, 92], [76, 17, 18, 19], [17, 18, 76], [70, 0, 71, 1]:
            part = rows.attend(TPU, [tokens[i] for i in chosen], 4, cells)
            assert_equal(part, whole[chosen])


@pytest.mark.sweep
def test_a_head_has_the_same_bits_among_any_number_of_others():
    rows = Rows(300, 8, 4, 16, 16, jnp.dtype("bfloat16"))
    tokens = [(0, 299), (1, 257), (1, 258)]
    whole = rows.attend(TPU, tokens, 4)
    assert_equal(rows.attend(TPU, tokens, 4, kv_heads=1), whole[:, :2])
    assert_equal(rows.attend(TPU, tokens[2:], 1, kv_heads=2), whole[2:, :4])


@pytest.mark.sweep
def test_resident_angles_give_the_bits_of_fetched_ones(monkeypatch):
    """The second row leaves the plain positions in its second block."""
    rows, tokens = Rows(600, 2, 1, 16, 16, jnp.dtype("float32")), [(0, 599), (1, 599)]
    rows.pos[1] = np.minimum(np.arange(600), np.arange(600) // 2 + 150)
    expected = rows.attend(TPU, tokens, 2)
    assert_close(expected, rows.attend(XLA, tokens, 2), 1e-5)
    monkeypatch.setattr(pipeline, "RESIDENT_BYTES", pipeline.BLOCK * 512)  # for one block
    assert_equal(rows.attend(replace(TPU, page_size=8), tokens, 2), expected)  # traced anew


@pytest.mark.sweep
def test_a_pool_smaller_than_the_largest_copy():
    rows, tokens = Rows(5, 2, 1, 16, 16, jnp.dtype("float32")), [(1, 4)]
    assert_close(rows.attend(TPU, tokens, 1), rows.attend(XLA, tokens, 1), 1e-5)


def test_a_page_is_one_run_wherever_it_starts_in_the_row():
    row = np.int32([5, 6, 7, *range(96, 112), *range(200, 300), 32])
    cells, following = np.divmod(copies.marked(row, 300), 64)
    assert_equal(cells, row)
    assert_equal(following[[0, 2, 3, 19, 83, 119]] + 1, [3, 1, 16, 64, 36, 1])


def test_decoding_sequences_share_one_pipeline_and_one_copy_of_their_angles():
    lengths, columns = np.int32([600, 10, 513]), np.arange(768, dtype=np.int32)
    rows = np.where(columns < lengths[:, None], columns, -1)
    at = jax.device_put(Placement(rows, rows, np.arange(3), lengths - 1, np.int32(3)))
    pieces, count = schedule.pieces(at, schedule.alone(at), 1, pipeline.BLOCK, None)
    assert count == 3 and pieces.turn.tolist() == [0, 3, 4, 7, 7]
    assert_equal(pieces.plain, lengths)
    pool = jnp.zeros((768, 2, 128))
    sources = pipeline.Sources.of(pool, pool, jnp.zeros((768, 128)), at)
    assert sources.resident(pieces).tolist() == [0, 600]


@pytest.mark.skipif(PLATFORM == "tpu", reason="only the interpreter watches memory")
@pytest.mark.parametrize("copying", ["on_wait", pytest.param("eager", marks=pytest.mark.sweep)])
def test_the_copies_stay_in_bounds_and_are_awaited(capsys, copying):
    """This interpreter fills fresh memory with NaN, and copies as late or as early as it may."""
    watching = tpu.InterpretParams(detect_races=True, dma_execution_mode=copying)
    rows = Rows(260, 2, 1, 16, 16, jnp.dtype("float32"))
    tokens = [(0, 257), (1, 1), (0, 258), (0, 259), (1, 2), (1, 3)]
    cells = np.roll(np.arange(520), 250)  # one run ends with the pool
    result = rows.attend(replace(TPU, interpret=watching), tokens, 8, cells)
    assert_close(result, rows.attend(XLA, tokens, 8), 1e-5)
    assert not capsys.readouterr().out  # of a race, or of a semaphore left above zero
