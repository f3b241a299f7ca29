"""What a family declares: its settings, and what each file format calls them and its tensors."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jaxllm.models.config import ModelConfig
from jaxllm.models.families.conversions import Conversion
from jaxllm.models.families.settings import Settings


@dataclass(frozen=True)
class TensorNames:
    """Tables from a file's names to the decoder's, without the layer's number, weight or bias.

    A tensor that holds several of the decoder's lists them in the order of its rows; those that
    a layer lacks are passed over. Where two entries give the same tensor, a file may have either.
    """

    layers: str  # what stands before a layer's number
    linears: Mapping[str, str]  # those that take adapters. Training draws them in this order
    others: Mapping[str, str]
    experts: Mapping[str, str] = field(default_factory=dict)  # `{}` is one expert's number
    transposed: bool = False  # a layer's matrices are stored as [inputs, outputs]
    transposed_experts: bool = False  # likewise the stacks of experts, unless they are quantized
    norms_less_one: bool = False  # a norm's factor is stored as `w - 1`
    rope_pairs: bool = False  # Q and K are stored for a rope that rotates (2j, 2j + 1)
    # By entry, in place of `transposed` and `norms_less_one`, and before a fused tensor is split.
    # By (entry, one of the decoder's names), a conversion takes that part out of the whole.
    convert: Mapping[str | tuple[str, str], Conversion] = field(default_factory=dict)
    # Whether a tensor may be left unread, from its name in the file, less any `model.` before it.
    unused: Callable[[str, ModelConfig], bool] = lambda name, config: False
    # For a tensor of a multi-token prediction head, its name if that head were a model by itself.
    mtp: Callable[[str, ModelConfig], str | None] = lambda name, config: None

    def also(self, others: Mapping[str, str], **changes: Any) -> "TensorNames":
        """With more entries in `others`, which override any of the same name."""
        return replace(self, others={**self.others, **others}, **changes)


HUGGING_FACE = TensorNames(
    layers="model.layers",
    linears={
        "self_attn.o_proj": "output",
        "mlp.down_proj": "down",
        "self_attn.q_proj": "query",
        "self_attn.k_proj": "key",
        "self_attn.v_proj": "value",
        "mlp.gate_proj": "gate",
        "mlp.up_proj": "up",
    },
    others={
        "embed_tokens": "embedding",
        "input_layernorm": "attention_norm",
        "self_attn.q_norm": "query_norm",
        "self_attn.k_norm": "key_norm",
        "post_attention_layernorm": "mlp_norm",
        "mlp.gate": "router",
        "norm": "final_norm",
        "lm_head": "head",
    },
    experts={f"mlp.experts.{{}}.{name}_proj": name for name in ("gate", "up", "down")}
    | {"mlp.experts.gate_up_proj": "gate up", "mlp.experts.down_proj": "down"},
)
GGUF = TensorNames(
    layers="blk",
    linears={"attn_q": "query", "attn_k": "key", "attn_v": "value", "attn_qkv": "query key value"}
    | {"attn_output": "output", "ffn_gate": "gate", "ffn_up": "up", "ffn_down": "down"},
    others={
        "token_embd": "embedding",
        "attn_norm": "attention_norm",
        "attn_q_norm": "query_norm",
        "attn_k_norm": "key_norm",
        "ffn_norm": "mlp_norm",
        "ffn_gate_inp": "router",
        "output_norm": "final_norm",
        "output": "head",
    },
    experts={f"ffn_{x}{end}": x for end in ("_exps", ".{}") for x in ("gate", "up", "down")},
)
GGUF_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.causal": "is_causal",
    "rope.freq_base": "rope_theta",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
WINDOW_KEYS = GGUF_KEYS | {"attention.sliding_window": "sliding_window"}
PATTERN_KEYS = WINDOW_KEYS | {
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "rope.freq_base_swa": "rope_local_base_freq",
}
EXPERT_KEYS = {"expert_count": "num_experts", "expert_used_count": "num_experts_per_tok"}


@dataclass(frozen=True)
class Gguf:
    architecture: str
    keys: Mapping[str, str] = field(default_factory=GGUF_KEYS.copy)  # to config.json's spelling
    names: TensorNames = GGUF
    # Settings that have no key, from those that have and from the names of the file's tensors.
    implied: Callable[[Settings, Container[str]], dict[str, Any]] = lambda given, tensors: {}
    marker: str | None = None  # a key that tells this family from others of its architecture
    # The keys that some converters leave out, from those that the file has.
    omitted: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda keys: {}


@dataclass(frozen=True)
class Family:
    model_type: str
    # From settings spelled as in a config.json, and the context, which matters only to longrope.
    config: Callable[[Settings, int | None], ModelConfig]
    # A config.json may leave out whatever equals its family's defaults in transformers.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    names: TensorNames = HUGGING_FACE
    gguf: Gguf | None = None
    multimodal_type: str | None = None  # of a model that holds this one as its `text_config`
    per_layer: tuple[str, ...] = ()  # the settings that it reads through `Settings.layer`


FAMILIES: dict[str, Family] = {}


def register(family: Family) -> None:
    """From now on, models of this family open, in every format."""
    FAMILIES[family.model_type] = family
