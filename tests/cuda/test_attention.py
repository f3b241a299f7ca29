"""Portable attention against the CPU's bits; fast attention against it, and against itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.kernels.cells import DTYPES, encode
from jaxllm.kernels.first_use import normal
from jaxllm.kernels.interface import AttentionParams, Placement
from tests.cuda.support import assert_cpu_bits, cuda, on_cpu, sweep
from tests.equality import assert_equal
from tests.kernel_support import Rows, assert_close, layouts, run

# A chunk beside decodes; a few decodes, which walk their rows; one, whose blocks are shared out.
STEPS = [([*run(1, 120, 160), (0, 199), (1, 160)], 64), ([(0, 199), (1, 63)], 16), ([(1, 190)], 1)]


@pytest.mark.parametrize(
    ("cache", "heads", "head_dim", "rope_dims", "window", "cap", "form"),
    [
        ("f16", (4, 2), 64, 64, None, None, "plain"),
        ("q8_0", (6, 2), 40, 12, 70, 3.0, "sinks"),
        ("f32", (1, 1), 7, 0, 5, None, "read only"),
        ("bf16", (12, 1), 32, 16, 100, None, "latent"),
        sweep("q8_0", (8, 2), 128, 128, None, None, "plain"),
        sweep("f32", (2, 1), 256, 64, 130, 50.0, "plain"),
        sweep("f16", (2, 1), 512, 512, None, None, "read only"),
        sweep("q8_0", (3, 1), 576, 64, None, None, "latent"),
    ],
)
def test_attention_has_the_cpus_bits(cache, heads, head_dim, rope_dims, window, cap, form):
    random = np.random.default_rng(0)
    cells = random.permutation(400).astype(np.int32).reshape(2, 200)
    pos = np.sort(random.integers(0, 300, (2, 200)).astype(np.int32))
    rope, history = normal(300, rope_dims), normal(2, 400, heads[1], head_dim, seed=3)
    history[:, ::7] *= 1e-6  # which is subnormal in f16
    history[:, ::11] *= 1e-38
    pools = on_cpu(lambda _: encode(jnp.asarray(history), DTYPES[cache]))
    pools = [pools[0], pools[1][..., :0]] if form == "latent" else pools
    sinks = 3 * normal(heads[0]) if form == "sinks" else None

    for tokens, size in STEPS:
        seq, column = np.int32([*tokens, *[(-1, 0)] * (size - len(tokens))]).T
        at = Placement(cells, pos, seq, column, np.int32(len(tokens)))
        q, k, v = (normal(size, n, head_dim, seed=i) for i, n in enumerate([*heads, heads[1]]))
        q[::3] *= 30  # so that weights underflow
        k[1::5] *= 1e-6
        k, v = {"latent": (k, v[..., :0]), "read only": (k[:0], v[:0])}.get(form, (k, v))

        def attend(kernels, operands=(q, k, v, *pools, at)):
            def call(rope, *operands):
                return kernels.attention(*operands, AttentionParams(rope, 0.2, window, cap, sinks))

            return [x for x in jax.jit(call)(rope, *operands) if x.size]

        assert_cpu_bits(attend)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "rope_dims", "window", "cap", "share"),
    [
        ("float16", 64, 64, None, None, 2e-3),
        ("bfloat16", 32, 16, 70, 3.0, 2e-2),
        sweep("float16", 128, 128, 100, None, 2e-3),
        sweep("float16", 256, 0, None, 30.0, 2e-3),
        sweep("float16", 576, 64, None, None, 4e-3),
    ],
)
def test_tensor_cores_are_close_and_give_a_token_the_same_bits_in_any_step(
    dtype, head_dim, rope_dims, window, cap, share
):
    kernels, rows = cuda(True), Rows(200, 6, 2, head_dim, rope_dims, jnp.dtype(dtype), window, cap)
    rows.sinks = 3 * normal(6) if window else None
    tokens = [*run(1, 120, 200), *run(0, 0, 10), (0, 199)]
    whole = rows.attend(kernels, tokens, 128)
    assert_close(whole, on_cpu(lambda cpu: rows.attend(cpu, tokens, 128)), share)
    scattered, in_runs = layouts(200)
    for some, size, cells in [
        (run(1, 125, 150), 128, scattered),
        ([(1, 199), (0, 199)], 16, in_runs),
        ([(1, 191)], 1, scattered),
        ([(0, 0)], 1, None),
    ]:
        assert_equal(rows.attend(kernels, some, size, cells), whole[list(map(tokens.index, some))])
    assert_equal(rows.attend(kernels, tokens[-1:], 1, kv_heads=1), whole[-1:, :3])
