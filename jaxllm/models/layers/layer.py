"""A layer: a few residual blocks, each of which reads the stream and adds its output to it."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from jaxllm.models.layers.kind import FeedForward, Mixer, Tensors, norm
from jaxllm.models.rope import Rope


class Block(NamedTuple):
    name: str  # of the point at its output
    kind: Mixer | FeedForward
    norm: str | None  # the names of the norms on its input and on its output
    post_norm: str | None


@dataclass(frozen=True)
class Layer:
    mixer: Mixer | None = None
    ffn: FeedForward | None = None
    extra: FeedForward | None = None  # a third block, after the other two
    norms: Literal["before", "after", "both"] = "before"  # on each block's input, or its output
    parallel: bool = False  # every block reads the stream as it entered the layer
    multiplier: float = 1.0  # of each block's output
    scaled: bool = False  # a learned scalar multiplies the stream as it leaves

    @property
    def rope(self) -> Rope | None:
        return self.mixer.rope if self.mixer else None

    @property
    def blocks(self) -> list[Block]:
        prefixes = {"mixer": "attention", "ffn": "mlp", "extra": "extra"}
        return [
            Block(
                name,
                kind,
                f"{prefix}_norm" if self.norms != "after" and kind.normed_input else None,
                f"{prefix}_post_norm" if self.norms != "before" else None,
            )
            for name, prefix in prefixes.items()
            if (kind := getattr(self, name))
        ]

    def halves(self) -> list["Layer"]:
        """Its mixer, and then the blocks that treat each token by itself, if those come after."""
        if self.parallel or not (self.mixer and self.ffn):
            return [self]
        return [replace(self, ffn=None, extra=None, scaled=False), replace(self, mixer=None)]

    def tensors(self, hidden: int, norm_bias: bool) -> Tensors:
        def optional(name: str | None) -> Tensors:
            return norm(name, hidden, norm_bias) if name else {}

        tensors: Tensors = {}
        for block in self.blocks:
            tensors |= optional(block.norm) | block.kind.tensors(hidden)
        for block in self.blocks:
            tensors |= optional(block.post_norm)
        return tensors | (norm("scalar", 1) if self.scaled else {})

    def canonical(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in ("parallel", "multiplier", "scaled")}
        settings |= {"pre_norms": self.norms != "after", "post_norms": self.norms != "before"}
        for block in self.blocks:
            settings |= block.kind.canonical()
        return settings
