"""Pure sampling, with one state for each sequence.

    params = SamplerParams(temperature=0.8, top_k=40)
    state = accept(init(params, seed=7), prompt)
    state, draw = sample(params, state, logits)
    state = accept(state, draw.token)

Each function takes one sequence, or a batch with one more axis in front.
"""

from jaxllm.sampling.chain import Draw, process, sample
from jaxllm.sampling.params import SamplerParams, order
from jaxllm.sampling.stages.dry import Breakers
from jaxllm.sampling.state import SamplerState, accept, init
from jaxllm.sampling.transforms import Transform

__all__ = [
    "Breakers",
    "Draw",
    "SamplerParams",
    "SamplerState",
    "Transform",
    "accept",
    "init",
    "order",
    "process",
    "sample",
]
