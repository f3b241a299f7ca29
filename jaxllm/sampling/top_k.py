"""Keeps the k likeliest tokens."""

from jaxllm.kernels.interface import SamplerKernels
from jaxllm.sampling.params import SamplerParams
from jaxllm.sampling.stage import Logits, Stage, best, only
from jaxllm.sampling.state import SamplerState


def apply(
    logits: Logits, params: SamplerParams, state: SamplerState, kernels: SamplerKernels
) -> Logits:
    return only(logits, best(logits, params.top_k, kernels))


STAGE = Stage(lambda params: params.top_k > 0, apply)
