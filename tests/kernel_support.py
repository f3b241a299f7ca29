"""Random operands for any back end's kernels, and ways to run them."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm import steps
from jaxllm.kernels.first_use import normal, random_weights
from jaxllm.kernels.interface import AttentionParams, Placement
from jaxllm.models import rope
from jaxllm.models.build import build_model
from jaxllm.models.config import Rope
from jaxllm.models.families import model_config

PLATFORM = jax.default_backend()
SHAPE = {
    "model_type": "llama",
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
}


def assert_close(actual, expected, share):
    """Within a share of the largest expected value."""
    assert np.isfinite(expected).all() and np.abs(expected).max() > 0
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * np.abs(expected).max())


def random_model(kernels, **settings):
    config = model_config(SHAPE | settings)
    shapes = config.tensor_shapes()

    def read(name):
        noise = normal(*shapes[name], seed=list(shapes).index(name))
        return (noise / 8).astype(jnp.bfloat16) if noise.ndim > 1 else 1 + noise / 5

    return build_model(config, read, kernels, 64)


def prefill(model, tokens):
    """The cache, which has room for a second sequence, and every token's logits."""
    cache = model.new_cache(2, cache_type="bf16")
    cache, out = steps.prefill(model, cache, tokens, all_logits=True)
    return cache, np.asarray(out.check().logits)


def product(kernels, kind, shape, x, bounds):
    matrix = kernels.pack(random_weights(kind, *shape))
    return np.asarray(_linear(kernels, x, matrix, np.int32(bounds)))


def run(seq, start, end):
    """Some neighbouring tokens of one sequence, for `Rows.attend`."""
    return [(seq, column) for column in range(start, end)]


def layouts(length):
    """Cells for two rows: at random, and in runs that start and end anywhere."""
    random = np.random.default_rng(0)
    runs = np.split(np.arange(2 * length), np.sort(random.integers(0, 2 * length, length // 20)))
    random.shuffle(runs)
    return random.permutation(2 * length), np.concatenate(runs)


class Rows:
    """Two sequences' queries, keys and values, which any step can be cut from."""

    def __init__(self, length, heads, kv_heads, head_dim, rope_dims, dtype, window=None, cap=None):
        self.dtype, self.options, self.sinks = dtype, (window, cap), None
        sizes = enumerate([heads, kv_heads, kv_heads])
        self.q, self.k, self.v = (normal(2, length, n, head_dim, seed=i) for i, n in sizes)
        # The first row's positions are a run, and the second's jump and repeat.
        jumps = np.sort(np.random.default_rng(0).integers(0, length, length))
        self.pos = np.int32([np.arange(length), jumps])
        self.table = rope.table(Rope(rope_dims, 100.0) if rope_dims else None, length)

    def attend(self, kernels, tokens, size, cells=None, kv_heads=None):
        """The results for `tokens`, each a sequence and a column, in a step padded to `size`."""
        _, length, all_heads, head_dim = self.k.shape
        kv_heads = kv_heads or all_heads
        cells = np.arange(2 * length) if cells is None else cells
        seq, column = np.int32([*tokens, *[(-1, 0)] * (size - len(tokens))]).T
        lengths = [column[seq == row].max(initial=-1) + 1 for row in range(2)]
        listed = np.arange(length) < np.array(lengths)[:, None]
        rows = np.where(listed, cells.reshape(2, length), -1).astype(np.int32)

        def pool(x):
            """Infinite wherever the step must write, or must not read."""
            shape = kernels.cell_shape(kv_heads, head_dim)
            flat = np.full((cells.max() + 1, np.prod(shape)), np.inf, self.dtype)
            flat[rows[listed], : kv_heads * head_dim] = x[listed].reshape(listed.sum(), -1)
            flat[rows[seq, column][: len(tokens)]] = np.inf
            return flat.reshape(-1, *shape)

        q = self.q[:, :, : self.q.shape[2] // all_heads * kv_heads]
        k, v = self.k[:, :, :kv_heads], self.v[:, :, :kv_heads]
        at = Placement(rows, np.where(listed, self.pos, -1), seq, column, np.int32(len(tokens)))
        new = (x[seq, column] for x in (q, k, v))
        sinks = None if self.sinks is None else self.sinks[: q.shape[2]]
        operands = self.table, sinks, *new, pool(k), pool(v), at
        out = np.asarray(_attention(kernels, self.options, *operands))
        assert not out[len(tokens) :].any()
        return out[: len(tokens)]


_linear = jax.jit(lambda kernels, *operands: kernels.linear(*operands), static_argnums=0)
_attention = jax.jit(
    lambda kernels, options, table, sinks, *xs: kernels.attention(
        *xs, AttentionParams(table, 0.2, *options, sinks)
    )[0],
    static_argnums=(0, 1),
)
