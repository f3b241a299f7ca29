"""Everything about a model's mathematics, whatever its family or file format."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from jaxllm.kernels.interface import Heads
from jaxllm.models import canonical
from jaxllm.models.layers.kind import FeedForward, Mixer, SequenceState, Tensors, linear, norm
from jaxllm.models.rope import Rope

DEFAULT_CONTEXT = 8192  # at most, unless the user asks for more


@dataclass(frozen=True)
class Layer:
    """Each half reads the residual stream through a norm, and adds its output to it."""

    mixer: Mixer
    ffn: FeedForward
    post_norms: bool = False  # each output passes through a norm too

    def tensors(self, hidden: int, norm_bias: bool) -> Tensors:
        tensors = norm("attention_norm", hidden, norm_bias) | self.mixer.tensors(hidden)
        tensors |= norm("mlp_norm", hidden, norm_bias) | self.ffn.tensors(hidden)
        for name in ("attention_post_norm", "mlp_post_norm") if self.post_norms else ():
            tensors |= norm(name, hidden, norm_bias)
        return tensors

    def canonical(self) -> dict[str, Any]:
        return self.mixer.canonical() | self.ffn.canonical() | {"post_norms": self.post_norms}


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

    @property
    def has_sequence_state(self) -> bool:
        """If so, a sequence can only grow: it cannot be cut back or shifted, or lend a prefix."""
        return any(isinstance(layer.mixer.state, SequenceState) for layer in self.layers)

    @property
    def cell_heads(self) -> list[Heads]:
        """Of each layer that keeps cells, in the order of the cache's pools."""
        return [x.mixer.state for x in self.layers if isinstance(x.mixer.state, Heads)]

    @property
    def head_shapes(self) -> frozenset[Heads]:
        return frozenset(self.cell_heads)

    @property
    def ropes(self) -> list[Rope | None]:
        """Each one once."""
        return list(dict.fromkeys(layer.mixer.rope for layer in self.layers))

    def tensors(self) -> Tensors:
        """Norm weights are plain factors: a family that stores `w - 1` adds the one on reading."""
        hidden, norm_bias = self.hidden_size, self.norm == "layer"
        tensors = linear("embedding", self.vocab_size, hidden)
        if self.learned_positions:
            tensors |= linear("positions", self.trained_context, hidden, quantizable=False)
        for index, layer in enumerate(self.layers):
            own = layer.tensors(hidden, norm_bias)
            tensors |= {f"layers.{index}.{name}": spec for name, spec in own.items()}
        tensors |= norm("final_norm", hidden, norm_bias)
        return tensors if self.tied else tensors | linear("head", self.vocab_size, hidden)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: spec.shape for name, spec in self.tensors().items()}

    def prefill_operations(self, tokens: int) -> float:
        """The multiplications and additions for a prompt, with logits for its last token only."""
        weights = sum(
            math.prod(spec.shape) * spec.share
            for name, spec in self.tensors().items()
            if name.startswith("layers.") and spec.part == "panels"
        )
        mixing = sum(layer.mixer.multiplications(tokens) for layer in self.layers)
        return 2 * (tokens * weights + mixing + self.vocab_size * self.hidden_size)

    def canonical(self) -> str:
        """The settings as fingerprints hash them."""
        model = {name: getattr(self, name) for name in canonical.OF_THE_MODEL}
        layers, unused = ([x.canonical() for x in xs] for xs in (self.layers, self.unused))
        return canonical.text(model, layers, unused)
