"""What a kind of layer declares: its tensors, its state, and how it is applied.

A kind is a frozen dataclass, so it can be static data under `jit`.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from jaxllm.kernels.interface import Heads, Part
from jaxllm.kernels.interface.layers import Inputs
from jaxllm.kernels.interface.recurrent import ConvolutionShape, RecurrenceShape
from jaxllm.models.layers.ops import Hidden, LayerWeights, MixerOps, Ops, Projected
from jaxllm.models.rope import Rope


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    part: Part  # a matrix is split over a mesh in "panels"; a vector stays "whole", as float32
    share: float = 1.0  # how much of it one token uses
    quantizable: bool = True


Tensors = dict[str, TensorSpec]  # names and order are hashed and stored, so they never change


def linear(name: str, *shape: int, bias: bool = False, **details: Any) -> Tensors:
    """A matrix of [outputs, inputs], or a stack of them."""
    weight = {f"{name}.weight": TensorSpec(shape, "panels", **details)}
    return weight | ({f"{name}.bias": TensorSpec(shape[:-1], "whole")} if bias else {})


def norm(name: str, size: int, bias: bool = False) -> Tensors:
    leaves = ("weight", "bias") if bias else ("weight",)
    return {f"{name}.{leaf}": TensorSpec((size,), "whole") for leaf in leaves}


class SequenceState(NamedTuple):
    """A float32 array for each sequence, as of its last token. It starts as zeros."""

    shape: tuple[int, ...]
    part: Part = "whole"  # or "heads", to split its first axis over a mesh


class LayerKind(ABC):
    normed_input = True  # if not, `apply` gets the stream itself, whatever the layer's norms

    @property
    def experts_chosen(self) -> int:
        """By each token. A kind that has any passes their numbers through `ops.tap`."""
        return 0

    @abstractmethod
    def tensors(self, hidden: int) -> Tensors: ...

    @abstractmethod
    def canonical(self) -> dict[str, Any]:
        """The settings as fingerprints hash them. Leave a new one out while it has its default."""


class Mixer(LayerKind):
    """The block of a layer in which a token sees those before it."""

    rope: Rope | None = None  # whose table `ops.rope` is
    window: int | None = None  # a token sees this many tokens of its row, itself included
    source: int | None = None  # an earlier layer whose cells it reads, as it keeps none itself

    @property
    @abstractmethod
    def state(self) -> Heads | SequenceState | list[SequenceState]:
        """What the cache keeps for it: keys and values for each token, or arrays for each sequence.

        `apply` takes and returns a pair of pools, one array, or a list of arrays to match.
        """

    @abstractmethod
    def apply(
        self, ops: MixerOps, weights: LayerWeights, x: Inputs, state: Any
    ) -> tuple[Hidden | Projected, Any]:
        """`state` is this layer's part of the cache, to pass to `ops.attend` or `ops.recur`."""

    @property
    def needs(self) -> tuple[ConvolutionShape | RecurrenceShape, ...]:
        """The shapes at which it calls the recurrent kernels, which a GPU checks at first use."""
        return ()

    def multiplications(self, tokens: int) -> int:
        """In a prompt of that length, apart from those by weights. Benchmarks report it."""
        return 0


class FeedForward(LayerKind):
    """A block that treats each token by itself."""

    @abstractmethod
    def apply(self, ops: Ops, weights: LayerWeights, x: Inputs) -> Hidden | Projected: ...
