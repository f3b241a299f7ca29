"""A Flax model of your own design, on jaxllm's KV cache and samplers.

    python examples/own_model.py

It learns a sentence, byte by byte, with JAX's own attention. Then it continues two prompts at once
through the cache. Only the function that attends differs between the two.
"""

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn  # Flax 0.12.12's `nnx` cannot be imported beside JAX 0.12.2.

from jaxllm import kv, sampling

TEXT = b"the quick brown fox jumps over the lazy dog. "
LAYERS, HEADS, HEAD_DIM, CONTEXT = 2, 2, 16, len(TEXT)
WIDTH = HEADS * HEAD_DIM
OPTIMIZER = optax.adam(1e-2)


class Model(nn.Module):
    """Gated attention, and no feed-forward layers."""

    @nn.compact
    def __call__(self, tokens, positions, cache=None, at=None):
        embed = nn.Embed(256, WIDTH)
        x = embed(tokens) + nn.Embed(CONTEXT, WIDTH)(positions)
        for layer in range(LAYERS):
            inputs = nn.DenseGeneral((4, HEADS, HEAD_DIM))(nn.RMSNorm()(x))
            q, k, v, gate = jnp.unstack(inputs, axis=-3)
            if cache is None:
                y = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            else:
                cache, y = kv.attend(cache, at, layer, q, k, v)
            x += nn.DenseGeneral(WIDTH, axis=(-2, -1))(y * nn.silu(gate))
        return cache, embed.attend(x)


@jax.jit
def train_step(weights, moments, tokens):
    def loss(weights):
        _, logits = Model().apply(weights, tokens[:-1], jnp.arange(len(tokens) - 1))
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()

    updates, moments = OPTIMIZER.update(jax.grad(loss)(weights), moments)
    return optax.apply_updates(weights, updates), moments


@jax.jit
def step(weights, cache, tokens):
    """Appends `[batch, length]` tokens, padded on the left with -1, and gives the last logits."""
    seq = jnp.where(tokens >= 0, jnp.arange(len(tokens))[:, None], -1)
    cache, at, _ = kv.append(cache, tokens, seq)
    cache, logits = Model().apply(weights, tokens, at.positions, cache, at)
    return cache, logits[:, -1]


def generate(weights, prompts, params, max_tokens):
    batch, length = len(prompts), max(map(len, prompts))
    shape = {"layers": LAYERS, "kv_heads": HEADS, "head_dim": HEAD_DIM}
    cache = kv.KVCache.empty(sequences=batch, context=CONTEXT, cells=batch * CONTEXT, **shape)
    states = sampling.accept(sampling.init(params, seed=7, sample=range(batch)), prompts)
    tokens = jnp.array([[-1] * (length - len(prompt)) + prompt for prompt in prompts])
    drawn = []
    for _ in range(max_tokens):
        cache, logits = step(weights, cache, tokens)
        states, draw = sampling.sample(params, states, logits)
        states, tokens = sampling.accept(states, draw.token), draw.token[:, None]
        drawn.append(draw.token)
    return jnp.stack(drawn, 1).tolist()


def main():
    tokens = jnp.array(list(TEXT))
    weights = Model().init(jax.random.key(0), tokens, jnp.arange(len(tokens)))
    moments = OPTIMIZER.init(weights)
    for _ in range(100):
        weights, moments = train_step(weights, moments, tokens)

    prompts = [list(b"the"), list(b"the quick brown")]
    replies = generate(weights, prompts, sampling.SamplerParams(temperature=0.8, min_p=0.1), 24)
    texts = [bytes(prompt + reply) for prompt, reply in zip(prompts, replies, strict=True)]
    print(*texts, sep="\n")
    return texts


if __name__ == "__main__":
    main()
