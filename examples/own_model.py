"""A Flax model of your own design, on jaxllm's KV cache and samplers.

    python examples/own_model.py

It learns a sentence, byte by byte, with JAX's own attention. Then it continues two prompts at once
through the cache. Only the function that attends differs between the two.
"""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxllm import kv, sampling

TEXT = b"the quick brown fox jumps over the lazy dog. "
LAYERS, HEADS, HEAD_DIM, CONTEXT = 2, 2, 16, len(TEXT)
WIDTH = HEADS * HEAD_DIM


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.inputs = nnx.LinearGeneral(WIDTH, (4, HEADS, HEAD_DIM), rngs=rngs)
        self.output = nnx.LinearGeneral((HEADS, HEAD_DIM), WIDTH, axis=(-2, -1), rngs=rngs)


class Model(nnx.Module):
    """Gated attention, and no feed-forward layers."""

    def __init__(self, rngs):
        self.embed = nnx.Embed(256, WIDTH, rngs=rngs)
        self.place = nnx.Embed(CONTEXT, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in range(LAYERS)])

    def __call__(self, tokens, positions, cache=None, at=None):
        x = self.embed(tokens) + self.place(positions)
        for layer, block in enumerate(self.blocks):
            q, k, v, gate = jnp.unstack(block.inputs(block.norm(x)), axis=-3)
            if cache is None:
                y = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            else:
                cache, y = kv.attend(cache, at, layer, q, k, v)
            x += block.output(y * nnx.silu(gate))
        return cache, self.embed.attend(x)


@nnx.jit
def train_step(model, optimizer, tokens):
    def loss(model):
        _, logits = model(tokens[:-1], jnp.arange(len(tokens) - 1))
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()

    optimizer.update(model, nnx.grad(loss)(model))


@jax.jit
def step(model, cache, tokens):
    """Appends `[batch, length]` tokens, padded on the left with -1, and gives the last logits."""
    seq = jnp.where(tokens >= 0, jnp.arange(len(tokens))[:, None], -1)
    cache, at, _ = kv.append(cache, tokens, seq)
    cache, logits = model(tokens, at.positions, cache, at)
    return cache, logits[:, -1]


def generate(model, prompts, params, max_tokens):
    batch, length = len(prompts), max(map(len, prompts))
    shape = {"layers": LAYERS, "kv_heads": HEADS, "head_dim": HEAD_DIM}
    cache = kv.KVCache.empty(sequences=batch, context=CONTEXT, cells=batch * CONTEXT, **shape)
    states = sampling.accept(sampling.init(params, seed=7, sample=range(batch)), prompts)
    tokens = jnp.array([[-1] * (length - len(prompt)) + prompt for prompt in prompts])
    drawn = []
    for _ in range(max_tokens):
        cache, logits = step(model, cache, tokens)
        states, draw = sampling.sample(params, states, logits)
        states, tokens = sampling.accept(states, draw.token), draw.token[:, None]
        drawn.append(draw.token)
    return jnp.stack(drawn, 1).tolist()


def main():
    model = Model(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    for _ in range(100):
        train_step(model, optimizer, jnp.array(list(TEXT)))

    prompts = [list(b"the"), list(b"the quick brown")]
    replies = generate(model, prompts, sampling.SamplerParams(temperature=0.8, min_p=0.1), 24)
    texts = [bytes(prompt + reply) for prompt, reply in zip(prompts, replies, strict=True)]
    print(*texts, sep="\n")
    return texts


if __name__ == "__main__":
    main()
