"""Everything about a model's mathematics, whatever its family or file format."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Rope:
    """Rotary embedding of the pairs (j, j + dims/2) in a head's first `dims` values.

    Every kind of scaling comes down to a divisor for each frequency and one magnitude.
    """

    dims: int
    theta: float
    divisors: tuple[float, ...] | None = None  # dims/2 values, rounded to float32
    magnitude: float = 1.0


@dataclass(frozen=True)
class LayerConfig:
    """What may differ from one layer to the next."""

    rope: Rope | None
    window: int | None = None  # a token sees this many tokens of its row, itself included
    sparse: bool = False  # a mixture of experts takes the place of the MLP


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int
    ffn_size: int
    renormalize: bool = True  # the chosen experts' weights sum to one


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    ffn_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerConfig, ...]
    trained_context: int
    norm_eps: float
    attention_scale: float
    tied: bool = False
    norm: Literal["rms", "layer"] = "rms"  # a layer norm has a bias too
    activation: Literal["silu", "gelu_tanh"] = "silu"
    gated: bool = True
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False  # an RMS norm over each head of Q and K
    post_norms: bool = False  # norms on the outputs of attention and MLP
    learned_positions: bool = False
    embedding_scale: float = 1.0
    attention_cap: float | None = None
    logit_cap: float | None = None
    experts: Experts | None = None

    def canonical(self) -> str:
        """The settings as text. Defaults are left out, so new fields keep old digests valid."""

        def given(part: Any) -> dict[str, Any]:
            return {
                field.name: getattr(part, field.name)
                for field in dataclasses.fields(part)
                if getattr(part, field.name) != field.default
            }

        return json.dumps(self, default=given, sort_keys=True)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of every tensor. Matrices are [outputs, inputs].

        Norm weights are plain factors, so a family that stores `w - 1` adds the one on reading.
        """
        hidden = self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {"embedding.weight": (self.vocab_size, hidden)}

        def linear(name: str, *shape: int, bias: bool = False) -> None:
            shapes[f"{name}.weight"] = shape
            if bias:
                shapes[f"{name}.bias"] = shape[:1]

        def norm(name: str, size: int = hidden) -> None:
            linear(name, size, bias=self.norm == "layer")

        if self.learned_positions:
            linear("positions", self.trained_context, hidden)
        for index, layer in enumerate(self.layers):
            at = f"layers.{index}"
            norm(f"{at}.attention_norm")
            linear(f"{at}.query", self.heads * self.head_dim, hidden, bias=self.qkv_bias)
            linear(f"{at}.key", self.kv_heads * self.head_dim, hidden, bias=self.qkv_bias)
            linear(f"{at}.value", self.kv_heads * self.head_dim, hidden, bias=self.qkv_bias)
            linear(f"{at}.output", hidden, self.heads * self.head_dim, bias=self.output_bias)
            if self.qk_norm:
                norm(f"{at}.query_norm", self.head_dim)
                norm(f"{at}.key_norm", self.head_dim)
            norm(f"{at}.mlp_norm")
            stack: tuple[int, ...] = ()
            width = self.ffn_size
            if layer.sparse and self.experts:
                stack, width = (self.experts.count,), self.experts.ffn_size
                linear(f"{at}.router", self.experts.count, hidden)
            if self.gated:
                linear(f"{at}.gate", *stack, width, hidden, bias=self.mlp_bias)
            linear(f"{at}.up", *stack, width, hidden, bias=self.mlp_bias)
            linear(f"{at}.down", *stack, hidden, width, bias=self.mlp_bias)
            if self.post_norms:
                norm(f"{at}.attention_post_norm")
                norm(f"{at}.mlp_post_norm")
        norm("final_norm")
        if not self.tied:
            linear("head", self.vocab_size, hidden)
        return shapes
