"""Keeps the k likeliest tokens."""

from jaxllm.kernels.interface import SamplerKernels
from jaxllm.sampling.stage import MOST, Logits, Setting, Stage, best, only
from jaxllm.sampling.state import Params, SamplerState

SETTINGS = [Setting("top_k", 0, -1, MOST, "Keeps so many of the best tokens; 0 is off.")]


def apply(logits: Logits, params: Params, state: SamplerState, kernels: SamplerKernels) -> Logits:
    return only(logits, best(logits, params.top_k, kernels))


STAGE = Stage("top_k", "k", SETTINGS, lambda params: params.top_k > 0, apply)
