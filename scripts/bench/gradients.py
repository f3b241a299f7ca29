"""Times a training step through `jaxllm.logprobs` beside the same step in plain XLA.

    python -m scripts.bench.gradients -m HuggingFaceTB/SmolLM2-135M-Instruct -b 8 -n 128

The plain step is a Llama as one would write it in JAX, with float32 master weights, and products
in float32 on a CPU and in bf16 elsewhere. It is timed both keeping and recomputing its layers.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import jaxllm
from jaxllm.kernels.xla import normalized
from jaxllm.kernels.xla.attention import rotate
from jaxllm.models.model import Model


def exact_loss(weights: dict[str, Array], model: Model, tokens: Array) -> Array:
    return -jaxllm.logprobs(model.with_params(weights), tokens).mean()


def plain_loss(weights: dict[str, Array], model: Model, tokens: Array, recompute: bool) -> Array:
    config, angles = model.config, model.ropes[0][: tokens.shape[1] - 1]
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16

    def norm(x: Array, name: str) -> Array:
        return normalized(x, config.norm_eps, weights[f"{name}.weight"])

    def linear(x: Array, name: str) -> Array:
        matrix = weights[f"{name}.weight"].astype(dtype)
        return jnp.dot(x.astype(dtype), matrix.T, preferred_element_type=jnp.float32)

    def layer(prefix: str, x: Array) -> Array:
        y, heads = norm(x, prefix + "attention_norm"), (*x.shape[:2], -1, angles.shape[1])
        q, k, v = (linear(y, prefix + name).reshape(heads) for name in ("query", "key", "value"))
        q, k = (jax.vmap(rotate, (0, None))(each, angles) for each in (q, k))
        y = jax.nn.dot_product_attention(*(a.astype(dtype) for a in (q, k, v)), is_causal=True)
        x += linear(y.reshape(*x.shape[:2], -1), prefix + "output")
        y = norm(x, prefix + "mlp_norm")
        y = jax.nn.silu(linear(y, prefix + "gate")) * linear(y, prefix + "up")
        return x + linear(y, prefix + "down")

    x = weights["embedding.weight"][tokens[:, :-1]]
    for index in range(len(config.layers)):
        run = partial(layer, f"layers.{index}.")
        x = (jax.checkpoint(run) if recompute else run)(x)
    logits = linear(norm(x, "final_norm"), "embedding" if config.tied else "head")
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], 2).mean()


def seconds(runs: dict[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """Medians, taken in turns after one run of each."""

    def once(run: Callable[[], Any]) -> float:
        start = time.perf_counter()
        jax.block_until_ready(run())
        return time.perf_counter() - start

    rounds = [{name: once(run) for name, run in runs.items()} for _ in range(repeats + 1)]
    return {name: statistics.median(each[name] for each in rounds[1:]) for name in runs}


@click.command(help=__doc__)
@click.option("-m", "--model", "name", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("-b", "--batch", default=8)
@click.option("-n", "--length", default=128, help="Scored tokens in each row.")
@click.option("-r", "--repeats", default=3)
def main(name: str, batch: int, length: int, repeats: int) -> None:
    llm = jaxllm.load(name, context=max(length, 64), progress=False)
    model, weights = llm.model, llm.model.params()
    tokens = np.random.default_rng(0).integers(0, model.config.vocab_size, (batch, length + 1))
    losses = {
        "jaxllm": exact_loss,
        "plain XLA": partial(plain_loss, recompute=False),
        "plain XLA, recomputing": partial(plain_loss, recompute=True),
    }
    operands = weights, model, jnp.asarray(tokens)
    steps = {
        k: jax.jit(jax.value_and_grad(x)).lower(*operands).compile() for k, x in losses.items()
    }
    values = {label: float(step(*operands)[0]) for label, step in steps.items()}
    if not np.isclose(values["jaxllm"], values["plain XLA"], rtol=1e-2):
        raise click.ClickException(f"the plain step is only for Llama's layers: losses {values}")
    times = seconds({label: partial(step, *operands) for label, step in steps.items()}, repeats)
    for label, step in steps.items():
        scratch = step.memory_analysis().temp_size_in_bytes / 1e6  # type: ignore[union-attr]
        share = times[label] / times["plain XLA"]
        click.echo(f"{label:24}{times[label]:8.3f} s {share:5.2f}x {scratch:7.0f} MB of scratch")


if __name__ == "__main__":
    main()
