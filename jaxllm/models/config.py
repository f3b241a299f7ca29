"""Everything about a model's mathematics, whatever its family or file format."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from jaxllm.display import brief
from jaxllm.kernels.interface import Heads
from jaxllm.models import canonical
from jaxllm.models.layers.kind import FeedForward, Mixer, SequenceState, Tensors, linear, norm
from jaxllm.models.layers.layer import Layer
from jaxllm.models.layers.layer_inputs import LayerInputs
from jaxllm.models.rope import Rope

__all__ = ["DEFAULT_CONTEXT", "Layer", "ModelConfig"]

DEFAULT_CONTEXT = 8192  # at most, unless the user asks for more


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    layers: tuple[Layer, ...]
    trained_context: int
    norm_eps: float
    tied: bool = False
    norm: Literal["rms", "layer"] = "rms"  # a layer norm has a bias too
    learned_positions: bool = False
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    unused: tuple[FeedForward, ...] = ()  # in no layer, but in the model's released fingerprint
    default_context: int = field(default=DEFAULT_CONTEXT, compare=False)  # or less, if trained so
    default_cache_type: str | None = field(default=None, compare=False)  # else the back end's
    logit_scale: float = 1.0
    layer_inputs: LayerInputs | None = None

    def __repr__(self) -> str:
        sizes = {"hidden_size": self.hidden_size, "vocab_size": self.vocab_size}
        return brief(self, layers=len(self.layers), **sizes, trained_context=self.trained_context)

    @property
    def mixers(self) -> dict[int, Mixer]:
        """By layer, for the layers that have one."""
        return {index: layer.mixer for index, layer in enumerate(self.layers) if layer.mixer}

    def owners(self, sort: type[Heads | SequenceState]) -> dict[int, Mixer]:
        """By layer, the mixers that write the cache's pools, or its states, in the cache's order.

        A mixer with a `source` owns nothing: it reads that layer's pool, through the same window.
        """
        sorts = Heads if sort is Heads else SequenceState | list
        mixers = self.mixers.items()
        return {i: x for i, x in mixers if x.source is None and isinstance(x.state, sorts)}

    @property
    def sequence_states(self) -> list[SequenceState]:
        """Of each of the cache's states. A layer may have several."""
        declared: list[Any] = [mixer.state for mixer in self.owners(SequenceState).values()]
        return [x for own in declared for x in (own if isinstance(own, list) else [own])]

    @property
    def has_sequence_state(self) -> bool:
        """If so, a sequence can only grow, or return to a snapshot."""
        return bool(self.owners(SequenceState))

    @property
    def cell_heads(self) -> list[Heads]:
        """Of each of the cache's pools."""
        return [cast(Heads, mixer.state) for mixer in self.owners(Heads).values()]

    @property
    def cell_windows(self) -> list[int | None]:
        """How far back each of the cache's pools is read."""
        return [mixer.window for mixer in self.owners(Heads).values()]

    @property
    def head_shapes(self) -> frozenset[Heads]:
        return frozenset(self.cell_heads)

    @property
    def ropes(self) -> list[Rope | None]:
        """Each one once. None stands for the layers that have none."""
        return list(dict.fromkeys(layer.rope for layer in self.layers))

    def tensors(self) -> Tensors:
        """Norm weights are plain factors: a family that stores `w - 1` adds the one on reading."""
        hidden, norm_bias = self.hidden_size, self.norm == "layer"
        tensors = linear("embedding", self.vocab_size, hidden)
        if self.learned_positions:
            tensors |= linear("positions", self.trained_context, hidden, quantizable=False)
        if self.layer_inputs:
            tensors |= self.layer_inputs.tensors(self.vocab_size, hidden, len(self.layers))
        for index, layer in enumerate(self.layers):
            own = layer.tensors(hidden, norm_bias)
            tensors |= {f"layers.{index}.{name}": spec for name, spec in own.items()}
        tensors |= norm("final_norm", hidden, norm_bias)
        return tensors if self.tied else tensors | linear("head", self.vocab_size, hidden)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: spec.shape for name, spec in self.tensors().items()}

    def prefill_operations(self, tokens: int) -> float:
        """The multiplications and additions for a prompt, with logits for its last token only."""
        last_writer = max(self.owners(Heads) | self.owners(SequenceState), default=-1)
        total: float = self.vocab_size * self.hidden_size
        for index, layer in enumerate(self.layers):
            count = tokens if index <= last_writer else 1
            matrices = [
                x for x in layer.tensors(self.hidden_size, False).values() if x.part == "panels"
            ]
            total += count * sum(math.prod(x.shape) * x.share for x in matrices)
            total += layer.mixer.multiplications(count) if layer.mixer else 0
        return 2 * total

    def canonical(self) -> str:
        """The settings as fingerprints hash them."""
        model = {name: getattr(self, name) for name in canonical.OF_THE_MODEL}
        layers, unused = ([x.canonical() for x in xs] for xs in (self.layers, self.unused))
        return canonical.text(model, layers, unused)
