"""Keeps the k likeliest tokens."""

from jaxllm.kernels import Kernels
from jaxllm.sampling.params import SamplerParams
from jaxllm.sampling.stage import Logits, Stage, best, only
from jaxllm.sampling.state import SamplerState


def apply(logits: Logits, params: SamplerParams, state: SamplerState, kernels: Kernels) -> Logits:
    return only(logits, best(logits, params.top_k, kernels))


STAGE = Stage(lambda params: params.top_k > 0, apply)
