"""Divides the logits by a temperature, which may follow their entropy. Zero keeps the best."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxllm.kernels.interface import SamplerKernels
from jaxllm.sampling.rows import when
from jaxllm.sampling.stage import Logits, Setting, Stage, entropy, highest, only
from jaxllm.sampling.state import Params, SamplerState

SETTINGS = [
    Setting(
        "temperature",
        1.0,
        0.0,
        1e6,
        "Divides the logits; 0 is greedy.",
        "--temp --temperature",
        ("temp",),
    ),
    Setting("dynatemp_range", 0.0, 0.0, 1e6, "How far entropy moves the temperature; 0 is off."),
    Setting("dynatemp_exponent", 1.0, 0.0, 1e6, "The power of that entropy.", "--dynatemp-exp"),
]


def active(params: Params) -> Bool[Array, ""]:
    return (params.temperature != 1) | (params.dynatemp_range > 0)


def apply(logits: Logits, params: Params, state: SamplerState, kernels: SamplerKernels) -> Logits:
    temperature = when(
        params.dynatemp_range > 0, lambda: _dynamic(logits, params, kernels), params.temperature
    )
    peak = highest(logits)

    def first_best() -> Logits:
        ids = jnp.arange(len(logits))
        return only(logits, ids == jnp.where(logits == peak, ids, len(ids)).min())

    def scaled() -> Logits:
        return (logits - peak) * kernels.divide(1, jnp.maximum(temperature, 1e-30))

    return lax.cond(temperature > 0, scaled, first_best)


def _dynamic(logits: Logits, params: Params, kernels: SamplerKernels) -> Float[Array, ""]:
    log_p = kernels.log_softmax(logits)
    most = kernels.apply("log", jnp.maximum((logits > -jnp.inf).sum(), 2).astype(jnp.float32))
    spread = entropy(log_p, kernels.apply("exp", log_p), kernels)
    share = jnp.maximum(kernels.divide(spread, most), 1e-30)
    weight = kernels.apply("exp", params.dynatemp_exponent * kernels.apply("log", share))
    low = jnp.maximum(params.temperature - params.dynatemp_range, 0)
    return kernels.multiply_add(params.temperature + params.dynatemp_range - low, weight, low)


STAGE = Stage("temperature", "t", SETTINGS, active, apply, aliases=("temp",))
