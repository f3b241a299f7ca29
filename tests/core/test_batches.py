"""Batches in the pure steps equal their rows alone, and `kv.attend` equals NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm import kv, steps
from tests.equality import assert_equal
from tests.support import random_tokens
from tests.tiers import tiered

ROWS = [random_tokens(length, seed) for seed, length in enumerate([15, 0, 9])]


def alone(model, tokens):
    return jaxllm.prefill(model, model.new_cache(3), tokens, all_logits=True)[1].logits


@pytest.mark.parametrize("name", tiered(["llama", "qwen3.5"], ["llama"]))
def test_a_batch_prefills_reorders_and_rests_as_its_rows_alone(load, name):
    model = load(name).model
    cache, out = jaxllm.prefill(model, model.new_cache(3), ROWS)
    first, last = alone(model, [*ROWS[0], 7]), alone(model, [*ROWS[2], 8, 9])
    assert_equal(out.check().logits, np.stack([first[14], 0 * first[0], last[8]]))

    cache = kv.reorder(cache, [2, 2, 0])
    cache, out = jaxllm.decode(model, cache, [8, 10**6, 7], [0, -1, 2])
    assert_equal(out.check().logits, np.stack([last[9], 0 * first[0], first[15]]))
    cache = kv.reorder(cache, [-1, 1, 0])
    cache, out = jaxllm.decode(model, cache, [ROWS[0][0], 8, 9], [0, 1, 2])
    assert_equal(out.check().logits, np.stack([first[0], last[9], last[10]]))
    cells = np.asarray(cache.cells)
    assert_equal(cache.users, np.bincount(cells[cells >= 0], minlength=len(cache.users)))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["gemma4", "lfm2"])
def test_a_padded_batch_goes_in_chunks_and_fails_as_a_whole(load, name, monkeypatch):
    model, lengths = load(name).model, np.int32([15, 0, 9])
    expected = np.zeros((3, 17, 320), np.float32)
    expected[0, :15], expected[2, :9] = alone(model, ROWS[0]), alone(model, ROWS[2])
    tokens = np.int32([row + [10**6] * (17 - len(row)) for row in ROWS])
    monkeypatch.setattr(steps, "chunk_size", lambda: 7)

    @jax.jit
    def run(model, cache, lengths):
        return jaxllm.prefill(model, cache, tokens, [2, 1, 0], lengths=lengths, all_logits=True)

    cache, out = run(model, model.new_cache(3, context=20), lengths)
    assert_equal(out.check().logits, expected)
    assert cache.lengths.tolist() == [9, 0, 15]
    for wrong, status in (lengths, "CONTEXT_FULL"), (np.int32([1, 18, 1]), "BAD_TOKEN"):
        after, out = run(model, cache, wrong)
        assert out.status == kv.Status[status] and np.isnan(out.logits[0, 0]).all()
        jax.tree.map(assert_equal, after, cache)


def attention_in_numpy(q, k, v, angles, window):
    def rotated(x):
        pairs = (x[..., :2] + 1j * x[..., 2:4]) * np.exp(1j * angles[: len(x), None])
        return np.concatenate([pairs.real, pairs.imag, x[..., 4:]], -1)

    scores = np.einsum("qhd,khd->hqk", rotated(q), rotated(k).repeat(2, 1)) / np.sqrt(q.shape[-1])
    age = np.subtract.outer(np.arange(len(q)), np.arange(len(q)))
    weights = np.exp(scores) * ((age >= 0) & (age < window))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v.repeat(2, 1))


def test_attend_equals_numpy_and_keeps_its_bits_wherever_the_padding_is():
    random, sizes = np.random.default_rng(0), {"layers": 2, "kv_heads": 2, "head_dim": 10}
    q, k, v = (np.float32(random.normal(size=(2, 12, heads, 10))) for heads in (4, 2, 2))
    angles = np.arange(12)[:, None] * [1, 0.1]
    rope = np.hstack([np.cos(angles), np.sin(angles)])
    empty = kv.KVCache.empty(sequences=2, context=16, cells=32, dtype=jnp.float32, **sizes)

    @jax.jit
    def run(cache, real):
        cache, at, _ = kv.append(cache, np.ones((2, 12), int), jnp.where(real, np.c_[:2], -1))
        return kv.attend(cache, at, 1, q, k, v, window=5, rope=rope)

    full, whole = run(empty, np.ones((2, 12), bool))
    for row in range(2):
        expected = attention_in_numpy(q[row], k[row], v[row], angles, 5)
        np.testing.assert_allclose(whole[row], expected, atol=1e-5)
    early = np.arange(12) < np.c_[[3, 8]]
    cache, first = run(empty, early)
    assert_equal(first, np.where(early[..., None, None], whole, 0))
    assert_equal(first + run(cache, ~early)[1], whole)
    for count in 1, 12:  # past the table, and past the context
        assert np.isnan(run(full, np.arange(12) < np.c_[[count, 0]])[1][0, 0]).all()


@pytest.mark.parametrize(
    ("cause", "layer", "heads", "rope"),
    [
        ("no 1", 1, (2, 2), 0),
        ("k and v", 0, (2, 1), 0),
        ("q must", 0, (3, 2), 0),
        ("rope", 0, (2, 2), 6),
    ],
)
def test_attend_checks_its_shapes(cause, layer, heads, rope):
    def run(q, k):
        cache = kv.KVCache.empty(sequences=1, context=4, cells=4, layers=1, kv_heads=2, head_dim=4)
        return kv.attend(*kv.append(cache, [5], 0)[:2], layer, q, k, k, rope=np.zeros((4, rope)))

    with pytest.raises(jaxllm.InputError, match=cause):
        jax.eval_shape(run, *(np.zeros((1, count, 4), np.float32) for count in heads))
