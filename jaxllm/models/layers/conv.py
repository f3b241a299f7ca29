"""LFM2's gated convolution: a short convolution, with one gate before it and one after."""

from dataclasses import asdict, dataclass
from typing import Any

from jaxllm.kernels.interface.layers import Inputs
from jaxllm.kernels.interface.recurrent import ConvolutionShape
from jaxllm.models.layers import recurrent
from jaxllm.models.layers.kind import Mixer, SequenceState, Tensors, linear
from jaxllm.models.layers.ops import LayerWeights, MixerOps, Projected

_PROJECTIONS = ("input_gate", "output_gate", "input")


@dataclass(frozen=True)
class GatedConvolution(Mixer):
    channels: int
    width: int
    bias: bool = False

    @property
    def needs(self) -> tuple[ConvolutionShape]:
        return (ConvolutionShape(self.width, self.channels, self.bias, silu=False),)

    @property
    def state(self) -> SequenceState:
        return SequenceState(self.needs[0].state)

    def tensors(self, hidden: int) -> Tensors:
        tensors: Tensors = {}
        for name in _PROJECTIONS:
            tensors |= linear(name, self.channels, hidden, bias=self.bias)
        tensors |= recurrent.convolution_tensors(*self.needs)
        return tensors | linear("output", hidden, self.channels, bias=self.bias)

    def apply(
        self, ops: MixerOps, weights: LayerWeights, x: Inputs, state: Any
    ) -> tuple[Projected, Any]:
        before, after, y = ops.linears(x, [weights[name] for name in _PROJECTIONS])
        y, state = recurrent.convolve(ops, *self.needs, weights, before * y, state)
        return Projected(after * y, weights["output"]), state

    def multiplications(self, tokens: int) -> int:
        return tokens * self.width * self.channels

    def canonical(self) -> dict[str, Any]:
        return {"gated_convolution": asdict(self)}
