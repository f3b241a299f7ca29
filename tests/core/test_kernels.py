"""Every back end against NumPy in float64, and every instruction set against the others."""

import itertools
import math
import threading
import time

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxllm.checkpoints.weights.codes import values as values_of
from jaxllm.kernels import CpuKernels, FastCpuKernels, XlaKernels, first_use
from jaxllm.kernels.cpu import library
from jaxllm.kernels.interface import AttentionParams, Placement, SamplerKernels
from jaxllm.kernels.interface.layers import Activated, LayerKernels, Normed
from jaxllm.kernels.quantized import DISTINCT, FORMATS
from jaxllm.models import rope
from jaxllm.models.config import Rope
from tests.equality import assert_equal
from tests.tiers import tiered

CPU = [CpuKernels(name) for name in library.instruction_sets()]
XLA = XlaKernels()
PLAIN = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
USUAL = [*PLAIN, "q8_0", "q4_0", "q2_k", "q4_k", "q6_k", "fp8_g128"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def on_cpu(compute):
    """The result of the C++ kernels, which must be the same on every instruction set."""
    first, *others = (jax.tree.map(np.asarray, compute(kernels)) for kernels in CPU)
    for other in others:
        jax.tree.map(assert_equal, other, first)
    return first


def both(compute):
    return on_cpu(compute), jax.tree.map(np.asarray, compute(XLA))


def random_weights(kind, *shape):
    """A tensor and its values, which tests/formats holds to independent decoders."""
    tensor = first_use.random_weights(kind, *shape)
    return tensor, np.float64(values_of(tensor))


def rounded_to_int8(x):
    blocks = x.reshape(len(x), -1, 32)
    peak = np.abs(blocks).max(-1, keepdims=True)
    return (np.rint(blocks * (np.float32(127) / peak)) * peak.astype(float) / 127).reshape(x.shape)


@pytest.mark.parametrize("kind", tiered([*PLAIN, *FORMATS], [*USUAL, "iq4_xs", "nvfp4div_g64"]))
def test_linear_multiplies_each_run_of_rows_by_its_own_matrix(kind):
    tensor, values = random_weights(kind, 4, 70, 77 if kind in PLAIN else 512)
    x, bounds = normal(40, values.shape[-1]), np.array([0, 1, 1, 4, 35], np.int32)
    cpu, xla = both(lambda k: jax.jit(k.linear)(x, k.pack(tensor), bounds))
    floating = kind in PLAIN or FORMATS[kind].floating
    for result, inputs in (cpu, x if floating else rounded_to_int8(x)), (xla, x):
        expected = np.zeros((40, 70))
        for matrix, rows in enumerate(map(slice, bounds, bounds[1:])):
            expected[rows] = inputs[rows] @ values[matrix].T
        np.testing.assert_allclose(result, expected, rtol=0, atol=2e-6 * np.abs(expected).max())


@pytest.mark.parametrize("kind", tiered([*PLAIN, *DISTINCT], USUAL))
def test_a_row_gives_the_same_bits_among_any_number_of_others(kind):
    tensor, values = random_weights(kind, 96, 256)
    x = normal(64, 256)
    for kernels in [*CPU, XLA]:
        matrix, linear = kernels.pack(tensor), jax.jit(kernels.linear)
        whole = np.asarray(linear(x, matrix, np.array([0, 64], np.int32)))
        for count in (*range(1, 18), 33, 63):
            part = np.asarray(linear(np.roll(x, -1, 0), matrix, np.array([0, count], np.int32)))
            assert_equal(part[:count], whole[1 : count + 1])
    looked_up = jax.jit(lambda matrix: matrix.rows(jnp.array([95, 0, 33])))(CPU[0].pack(tensor))
    assert_equal(looked_up, values[[95, 0, 33]].astype(np.float32))


@pytest.mark.parametrize("kind", ["bf16", "q4_k", "fp8_g128"])
def test_a_fused_product_rounds_as_the_separate_kernels_do(kind):
    tensor, _ = random_weights(kind, 2, 70, 256)
    x, factor, (weight, bias) = normal(12, 256), normal(12, 256, seed=1), normal(2, 256, seed=2)
    residual, bounds = normal(12, 70, seed=3), np.array([0, 1, 11], np.int32)
    norms = Normed(x, weight, None, 1e-5), Normed(x, weight, bias, 1e-5)
    for kernels in [*CPU, FastCpuKernels()]:
        for inputs in (x, *norms, Activated("silu", x, factor), Activated("gelu", x, None)):
            arguments = inputs, [kernels.pack(tensor)], bounds, residual
            [fused] = kernels.fused_linears(*arguments)
            [separate] = LayerKernels.fused_linears(kernels, *arguments)
            assert_equal(np.asarray(fused), np.asarray(separate))


def test_extreme_8_bit_codes_do_not_overflow_a_product():
    tensor, _ = random_weights("q8_0", 32, 64)
    signs = np.random.default_rng(0).choice(np.float32([-1, 1]), (8, 64))
    signs[0], signs[1] = -1, 1
    for code, count in itertools.product((-128, 127), (1, 8)):

        def product(kernels, code=code, count=count):
            matrix = kernels.pack(tensor)
            low, d = matrix.planes["low"], matrix.planes["d"]
            codes = np.full(low.nbytes, code, np.int8).view(low.dtype).reshape(low.shape)
            ones = np.ones(d.shape, np.float16).view(d.dtype)
            matrix = matrix.replace(planes={"low": codes, "d": ones})
            return kernels.linear(127 * signs, matrix, np.array([0, count], np.int32))[:count]

        assert (on_cpu(product) == 127 * code * signs[:count].sum(1, keepdims=True)).all()


def test_weights_that_were_read_ahead_may_be_freed():
    kernels, x, bounds = CPU[-1], normal(1, 1024), np.array([0, 1], np.int32)
    linear, kept = jax.jit(kernels.linear), kernels.pack(normal(256, 1024))
    expected = np.asarray(linear(x, kept, bounds))
    library.set_threads(3)
    try:
        for outputs in 256, 9000, 256:  # so large that its memory goes back to the system
            linear(
                x, kernels.pack(np.ones((outputs, 1024), np.float32)), bounds
            ).block_until_ready()
            assert_equal(np.asarray(linear(x, kept, bounds)), expected)
    finally:
        library.set_threads(library.default_threads())


@pytest.mark.parametrize(("streams", "ahead"), [(2, 0), (4, 512), (7, 4096)])
def test_the_bandwidth_probe_reads_every_cache_line_once(streams, ahead):
    lines = np.random.default_rng(0).integers(0, 100, (280, 64), np.int8)
    assert library.read(lines, streams, ahead) == lines[:, 0].sum()


def test_fast_arithmetic_is_one_chain_over_bf16_inputs_with_each_pair_swapped():
    tensor, values = random_weights("bf16", 70, 78)
    x, expected = normal(21, 78), np.zeros((21, 70), np.float32)
    # A product of two bf16 values is exact in float32, so adding it is an FMA.
    for k in np.arange(78) ^ 1:
        expected += np.outer(
            np.float32(x[:, k].astype(ml_dtypes.bfloat16)), np.float32(values[:, k])
        )
    for kernels in map(FastCpuKernels, library.instruction_sets()):
        for count in 1, 2, 21:
            result = kernels.linear(x, kernels.pack(tensor), np.array([0, count], np.int32))
            assert_equal(np.asarray(result)[:count], expected[:count])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_rounding_to_int8_does_not_hide_a_bad_input(bad):
    tensor, _ = random_weights("q8_0", 32, 64)
    x = normal(1, 64)
    x[0, 37] = bad
    assert on_cpu(lambda k: np.isnan(k.linear(x, k.pack(tensor), np.array([0, 1], np.int32)))).all()


@pytest.mark.parametrize(
    ("dtype", "head_dim", "rope_dims", "window", "cap", "form"),
    [
        ("f32", 64, 64, None, None, "plain"),
        ("f16", 20, 12, 70, 3.0, "sinks"),
        ("bf16", 96, 0, 5, None, "plain"),
        pytest.param("f16", 576, 64, None, None, "latent", marks=pytest.mark.sweep),
    ],
)
def test_attention_follows_each_row(dtype, head_dim, rope_dims, window, cap, form):
    kv_heads, value_dim = (1, 0) if form == "latent" else (2, head_dim)
    sinks = np.float32([3, -2, 0, 5, -200, 200]) if form == "sinks" else None
    random = np.random.default_rng(0)
    cells = random.permutation(400).astype(np.int32).reshape(2, 200)
    pos = np.sort(random.integers(0, 300, (2, 200)).astype(np.int32))
    seq = np.array([1] * 90 + [0, 0], np.int32)
    column = np.array([*range(60, 150), 130, 0], np.int32)
    at = Placement(cells, pos, seq, column, np.int32(91))
    q, k, v = (normal(92, heads, head_dim, seed=i) for i, heads in enumerate([6, kv_heads, 2]))
    pools = [normal(400, kv_heads, head_dim, seed=seed).astype(PLAIN[dtype]) for seed in (3, 4)]
    v, pools[1] = v[:, :kv_heads, :value_dim], pools[1][..., :value_dim]
    for pool in pools:
        pool[cells[0, 131:]] = pool[cells[1, 150:]] = np.inf  # stale cells must not leak
    table = rope.table(Rope(rope_dims, 100.0) if rope_dims else None, 300)

    def attend(kernels, operands=(q, k, v, *pools, at)):
        def call(table, *operands):
            return kernels.attention(*operands, AttentionParams(table, 0.2, window, cap, sinks))

        return [x for x in jax.jit(call)(table, *operands) if x.size]

    def rotated(x, position):
        half = rope_dims // 2
        turn = np.exp(1j * position[..., None] * 100.0 ** (-np.arange(half) / max(half, 1)))
        z = (x[..., :half] + 1j * x[..., half:rope_dims]) * turn
        return np.concatenate([z.real, z.imag, x[..., rope_dims:]], -1)

    written = [pool.copy() for pool in pools]
    for pool, new in zip(written, (k, v), strict=True):
        pool[cells[seq, column][:91]] = new[:91].astype(pool.dtype)
    expected = np.zeros(q.shape)
    for t, (s, i) in enumerate(zip(seq[:91], column, strict=False)):
        seen = slice(max(0, i + 1 - (window or 999)), i + 1)
        keys, values = (
            np.repeat(x[cells[s, seen]].astype(float), 6 // kv_heads, 1) for x in written
        )
        scores = 0.2 * (rotated(keys, pos[s, seen, None]) * rotated(q[t], pos[s, i])).sum(-1)
        weights = np.exp(cap * np.tanh(scores / cap) if cap else scores)
        total = weights.sum(0) + (0 if sinks is None else np.exp(sinks.astype(float)))
        expected[t] = np.einsum("kh,khd->hd", weights / total, values if value_dim else keys)
    for kernels, (out, *new_pools) in zip((CPU[-1], XLA), both(attend), strict=True):
        np.testing.assert_allclose(out, expected, atol=3e-5)
        for pool, wanted in zip(new_pools, written[: 1 + bool(value_dim)], strict=True):
            assert pool.tobytes() == wanted.tobytes()
        if form != "plain":  # a later layer may read the pools, for only some of the tokens
            some = [0, 3, 89, 90]
            fewer = Placement(cells, pos, seq[some], column[some], np.int32(4))
            assert_equal(attend(kernels, (q[some], k[:0], v[:0], *written, fewer))[0], out[some])


@pytest.mark.parametrize("dtype", [np.float16, np.int8])
@pytest.mark.parametrize(("head_dim", "window"), [(64, None), (42, 600)])
def test_a_lone_token_on_a_long_row_gets_the_bits_of_a_prefill(dtype, head_dim, window):
    cells = np.random.default_rng(0).permutation(800).astype(np.int32)[None]
    column = np.arange(800, dtype=np.int32)
    q, k, v = (normal(800, heads, head_dim, seed=i) for i, heads in enumerate([10, 2, 2]))
    pool = np.zeros((800, 2, head_dim + 4 * (dtype == np.int8)), dtype)
    params = AttentionParams(rope.table(Rope(head_dim - 2, 100.0), 800), 0.2, window)
    params = params._replace(sinks=normal(10) + 5 if window else None)

    def attend(kernels, tokens, pools):
        at = Placement(cells, column[None], 0 * tokens, tokens, np.int32(len(tokens)))
        return kernels.attention(q[tokens], k[tokens], v[tokens], *pools, at, params)

    whole, *pools = on_cpu(lambda kernels: attend(kernels, column, [pool, pool]))
    for token in (512, 575, 576, 799):
        alone, *_ = on_cpu(lambda kernels, t=token: attend(kernels, column[t : t + 1], pools))
        assert_equal(alone[0], whole[token])


def test_an_8_bit_cell_holds_codes_and_then_a_scale_for_each_32():
    x = normal(1, 3, 40) * np.float32([[1], [1e-3], [0]])
    blocks = x[..., :32], x[..., 32:]
    scales = np.stack([np.abs(block).max(-1) / 127 for block in blocks], -1).astype(np.float16)
    steps = np.repeat(scales.astype(np.float32), [32, 8], -1)
    codes = np.rint(x / np.where(steps, steps, 1)).clip(-127, 127).astype(np.int8)
    zero, pool = np.zeros((1, 1), np.int32), np.zeros((1, 3, 44), np.int8)
    at, params = (
        Placement(zero, zero, zero[0], zero[0], np.int32(1)),
        AttentionParams(jnp.zeros((1, 0)), 1),
    )
    for out, stored, _ in both(
        lambda k: jax.jit(lambda *xs: k.attention(*xs, params))(0 * x, x, x, pool, pool, at)
    ):
        assert_equal(stored, np.concatenate([codes, scales.view(np.int8)], -1))
        assert_equal(out, codes * steps)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_the_cache_rounds_as_numpy_does(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(PLAIN[dtype]).astype(np.float32)
    every = np.sort(every[np.isfinite(every) & (np.abs(every) > 1e-30)])
    ties = every[:-1] / 2 + every[1:] / 2
    x = np.concatenate(
        [every, ties, np.nextafter(ties, 0), [65520, -1e38, 1e-10]], dtype=np.float32
    )
    x = np.resize(x, (1, -(-len(x) // 16), 16))
    zero, pool = np.zeros((1, 1), np.int32), np.zeros(x.shape, PLAIN[dtype])
    at = Placement(zero, zero, zero[0], zero[0], np.int32(1))

    def attend(kernels):
        params = AttentionParams(x[0, :, :0], 1)
        out, stored, _ = kernels.attention(0 * x, x, x, pool, pool, at, params)
        return np.where(np.isnan(out), 0, out), np.isnan(out), stored  # from a key that overflows

    out, _, stored = on_cpu(attend)
    with np.errstate(over="ignore"):
        assert stored.tobytes() == x.astype(PLAIN[dtype]).tobytes()
    whole = np.isfinite(stored.astype(np.float32)).all(-1)
    assert_equal(out[whole], stored[whole].astype(np.float32))


@pytest.mark.parametrize("layer_norm", [False, True])
def test_norm(layer_norm):
    x, weight, bias = normal(5, 3, 37) + 1, normal(37, seed=1), normal(37, seed=2)
    centred = x - x.mean(-1, keepdims=True, dtype=float) * layer_norm
    expected = centred / np.sqrt(np.mean(centred**2, -1, keepdims=True) + 0.01) * weight
    expected = (expected + bias * layer_norm) * (np.arange(5) < 4)[:, None, None]
    for result in both(
        lambda k: k.norm(x, weight, bias if layer_norm else None, 0.01, np.int32(4))
    ):
        np.testing.assert_allclose(result, expected, atol=2e-6)


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("exp", np.exp),
        ("log", np.log),
        ("tanh", np.tanh),
        ("silu", lambda x: x / (1 + np.exp(-x))),
        ("gelu_tanh", lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("softplus", lambda x: np.logaddexp(x, 0)),
        ("relu2", lambda x: np.maximum(x, 0) ** 2),
        ("gelu", lambda x: x / 2 * np.vectorize(math.erfc)(-x / np.sqrt(2))),
        ("quick_gelu", lambda x: x / (1 + np.exp(-1.702 * x))),
    ],
)
def test_functions(name, exact):
    x = np.linspace(-80, 80, 20_001, dtype=np.float32)
    x = np.exp(x) if name == "log" else x
    for result in both(lambda k: k.apply(name, x, np.full_like(x, 2))):
        slack = 0 if name in ("exp", "sigmoid", "softplus") else 3e-6
        np.testing.assert_allclose(result, 2 * exact(x.astype(float)), rtol=5e-7, atol=slack)


def test_weighted_sum():
    x, rows, shares = normal(12, 37), np.int32([[4, 0, 9], [11, 4, 2], [1, 1, 1]]), normal(3, 3)
    expected = np.einsum("tcs,tc->ts", x[rows].astype(float), shares) * [[1], [1], [0]]
    for result in both(lambda k: jax.jit(k.weighted_sum)(x, rows, shares, np.int32(2))):
        np.testing.assert_allclose(result, expected, atol=1e-6)


def test_sums_and_log_softmax():
    x = 5 * normal(3, 1003)
    for total in both(lambda k: k.total(x[0])):
        assert total == pytest.approx(x[0].sum(dtype=float), abs=1e-4)
    x[1, 7:] = -np.inf
    expected = x - np.log(np.exp(x.astype(float)).sum(1, keepdims=True))
    for result in both(lambda k: k.log_softmax(x)):
        np.testing.assert_allclose(result, expected, atol=4e-6)


PREFIX = {kernels: jax.jit(kernels.shortest_prefix) for kernels in [*CPU, XLA]}


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.sampled_from([1e-7, 1e-3, 1, 100]), st.integers(1, 600))
def test_shortest_prefix_equals_a_stable_sort(seed, spread, target):
    random = np.random.default_rng(seed)
    scores = (1 + spread * random.integers(-30, 30, 301)).astype(np.float32)
    scores[random.random(301) < 0.1] = -np.inf
    weights = random.integers(0, 4, 301).astype(np.int32)
    order = np.argsort(-scores, kind="stable")
    expected = np.zeros(301, bool)
    expected[order[: np.searchsorted(weights[order].cumsum(), target) + 1]] = True
    for kept in both(lambda k: PREFIX[k](scores, weights, np.int32(target))):
        assert_equal(kept, expected)


def test_both_back_ends_draw_with_the_same_noise():
    logits = normal(1001)
    keys = np.random.default_rng(0).integers(0, 2**32, (200, 2)).astype(np.uint32)
    cpu, xla = both(lambda k: jax.lax.map(lambda key: k.gumbel_argmax(logits, key), keys))
    assert_equal(cpu, xla)
    assert len(set(cpu.tolist())) > 100


def test_a_score_has_the_bits_of_log_softmax_and_the_first_of_equals_is_best():
    logits, tokens = normal(5, 1001), np.array([3, 1000, 7, 500, -1], np.int32)
    logits[:2, [3, 1000]], logits[2, 7] = 9, -np.inf
    for kernels in CPU:
        logprobs, best = kernels.score(logits, tokens)
        assert best.tolist() == [True, False, False, False, False]
        assert_equal(logprobs[:4], CPU[0].log_softmax(logits)[np.arange(4), tokens[:4]])
    twin = SamplerKernels.score(kernels, jnp.asarray(logits), jnp.asarray(tokens))
    jax.tree.map(assert_equal, tuple(twin), (logprobs, best))


def test_rope_tables_match_numpy():
    settings = Rope(64, 1e5)
    angles = (np.arange(9000, dtype=np.float32)[:, None] * rope.frequencies(settings)).astype(float)
    expected = np.concatenate([np.cos(angles), np.sin(angles)], 1)
    np.testing.assert_allclose(rope.table(settings, 9000), expected, atol=4e-8)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"proc": "0::/", "cpu.max": "max 100000"}, []),
        ({"proc": "0::/a/b", "a/b/cpu.max": "800000 100000", "a/cpu.max": "150000 100000"}, [8, 2]),
        ({"proc": "2:cpu:/x", "cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, [3]),
        ({"proc": "2:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
    ],
)
def test_container_quotas_are_found(tmp_path, files, cores):
    for name, text in files.items():
        path = tmp_path / ("proc/self/cgroup" if name == "proc" else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert list(library.cpu_quotas(tmp_path)) == cores


def test_callers_on_many_threads_get_their_own_results_and_then_the_workers_sleep():
    kernels = CPU[-1]
    matrix, bounds = kernels.pack(normal(512, 256)), np.array([0, 8], np.int32)
    linear, inputs = jax.jit(kernels.linear), normal(4, 8, 256)
    expected = [np.asarray(linear(x, matrix, bounds)) for x in inputs]
    agreed = []

    def call(index):
        for _ in range(200):
            agreed.append((linear(inputs[index], matrix, bounds) == expected[index]).all())

    library.set_threads(3)
    try:
        threads = [threading.Thread(target=call, args=[index]) for index in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert len(agreed) == 800 and all(agreed)
        before = sum(psutil.Process().cpu_times()[:2])
        time.sleep(0.5)
        assert sum(psutil.Process().cpu_times()[:2]) - before < 0.1
    finally:
        library.set_threads(library.default_threads())
