"""GGUF metadata, translated to the spelling of a Hugging Face `config.json`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxllm.checkpoints.checkpoint import Inventory
from jaxllm.checkpoints.tensors import FLOATS
from jaxllm.errors import ModelError
from jaxllm.models.families.llama import LARGEST_HEAD, MOST_LAYERS
from jaxllm.models.families.settings import Settings

_FAMILIES = {
    "llama": "llama",
    "smollm3": "smollm3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
    "phi3": "phi3",
    "gpt2": "gpt2",
}
_SHAPE = {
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
_WINDOW = {"attention.sliding_window": "sliding_window"}
_EXPERTS = {"expert_count": "num_experts", "expert_used_count": "num_experts_per_tok"}
_GEMMA = _WINDOW | {
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
_KEYS = {
    "llama": _SHAPE | _WINDOW | _EXPERTS,
    "smollm3": _SHAPE | {"attention.rope_pattern": "no_rope_layers"},
    "qwen3moe": _SHAPE | _EXPERTS | {"expert_feed_forward_length": "moe_intermediate_size"},
    "gemma2": _SHAPE | _GEMMA,
    "gemma3": _SHAPE | _GEMMA | {"rope.freq_base_swa": "rope_local_base_freq"},
    "phi3": _SHAPE | _WINDOW,
    "gpt2": {
        "context_length": "n_positions",
        "embedding_length": "n_embd",
        "feed_forward_length": "n_inner",
        "block_count": "n_layer",
        "attention.head_count": "n_head",
        "attention.layer_norm_epsilon": "layer_norm_epsilon",
    },
}
_ZERO_IS_OFF = ("sliding_window", "num_experts", "num_experts_per_tok", "final_logit_softcapping")
_YARN = {
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
# The tensors' shapes say the same, or the mathematics does not depend on it.
_REDUNDANT = {"vocab_size", "attention.value_length", "rope.scaling.finetuned"}
# Gemma's 27B models scale attention by another width. GGUF tells them apart only by their depth.
_GEMMA_27B = {("gemma2", 46), ("gemma3", 62)}


def translate(metadata: Mapping[str, Any], tensors: Inventory) -> dict[str, Any]:
    architecture = Settings(metadata).text("general.architecture")
    if architecture not in _FAMILIES:
        supported = ", ".join(_FAMILIES)
        raise ModelError(f"unsupported architecture {architecture!r}; supported: {supported}")
    prefix = f"{architecture}."
    unread = {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}
    keys = _KEYS.get(architecture, _SHAPE)
    values = {name: unread.pop(key) for key, name in keys.items() if key in unread}
    values |= {name: None for name in _ZERO_IS_OFF if values.get(name) == 0}
    values["model_type"] = _FAMILIES[architecture]
    values["vocab_size"] = tensors.take("token_embd.weight").shape[0]
    values["tie_word_embeddings"] = "output.weight" not in tensors
    if architecture != "gpt2":
        values = _defaults(Settings(values)) | values
        values["rope_scaling"] = _rope(unread, tensors, Settings(values))
        values |= _implied(architecture, Settings(values), tensors)
    # A zero or false is how GGUF turns a feature off.
    if unknown := [key for key, value in unread.items() if value and key not in _REDUNDANT]:
        raise ModelError(f"the model's setting {prefix + unknown[0]!r} is not supported")
    return values


def _defaults(given: Settings) -> dict[str, Any]:
    """GGUF's defaults, which are the same for every family."""
    heads = given.size("num_attention_heads")
    return {
        "num_key_value_heads": heads,
        "head_dim": given.size("hidden_size") // heads,
        "rope_theta": 10_000.0,
        "original_max_position_embeddings": given.size("max_position_embeddings", most=2**30),
    }


def _implied(architecture: str, given: Settings, tensors: Inventory) -> dict[str, Any]:
    """Settings that have no key, and follow from the architecture or from the tensors."""
    depth = given.size("num_hidden_layers", most=MOST_LAYERS)
    implied: dict[str, Any] = {
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }
    if architecture == "llama" and "num_experts" in given:
        implied["model_type"] = "mixtral"
    elif architecture == "llama" and "sliding_window" in given:
        implied["model_type"] = "mistral"
    elif architecture == "qwen3moe":
        dense = [index for index in range(depth) if f"blk.{index}.ffn_up.weight" in tensors]
        implied |= {"mlp_only_layers": dense, "norm_topk_prob": True}
    elif architecture.startswith("gemma"):
        even_split = given.size("hidden_size") // given.size("num_attention_heads")
        is_27b = (architecture, depth) in _GEMMA_27B
        implied["query_pre_attn_scalar"] = even_split if is_27b else given.size("head_dim")
        if isinstance(pattern := given.values.get("sliding_window_pattern"), list):
            types = ["sliding_attention" if slides else "full_attention" for slides in pattern]
            implied |= {"layer_types": types, "sliding_window_pattern": None}
        if architecture == "gemma3" and "sliding_window" not in given:
            implied["sliding_window"] = None
    return implied


def _rope(unread: dict[str, Any], tensors: Inventory, given: Settings) -> dict[str, Any]:
    head_dim = given.size("head_dim", most=LARGEST_HEAD)
    dims = Settings(unread).size("rope.dimension_count", head_dim)
    unread.pop("rope.dimension_count", None)
    rope: dict[str, Any] = {"partial_rotary_factor": dims / head_dim}
    kind = unread.pop("rope.scaling.type", "linear")
    factor = unread.pop("rope.scaling.factor", None) or unread.pop("rope.scale_linear", None) or 1

    if "rope_freqs.weight" in tensors:  # Llama 3's scaling: a longrope with one set of factors
        short = long = _factors(tensors, "rope_freqs.weight", dims)
    elif "rope_factors_long.weight" in tensors:
        short = _factors(tensors, "rope_factors_short.weight", dims)
        long = _factors(tensors, "rope_factors_long.weight", dims)
    elif kind == "none":
        return rope
    else:
        if kind == "yarn":
            rope |= {name: unread.pop(key) for key, name in _YARN.items() if key in unread}
            if unread.pop("rope.scaling.yarn_ext_factor", 1) != 1:
                raise ModelError("a yarn_ext_factor other than 1 is not supported")
        return rope | {"rope_type": kind, "factor": factor}
    if kind not in ("none", "longrope") and factor != 1:
        raise ModelError(f"{kind!r} rope scaling on top of stored rope factors is not supported")
    magnitude = unread.pop("rope.scaling.attn_factor", 1.0)
    factors = {"short_factor": short, "long_factor": long, "attention_factor": magnitude}
    return rope | factors | {"rope_type": "longrope"}


def _factors(tensors: Inventory, name: str, dims: int) -> list[float]:
    tensor = tensors.take(name)
    if tensor.kind not in FLOATS or tensor.shape != (dims // 2,):
        raise ModelError(f"tensor {name} has shape {tensor.shape}, but needs {dims // 2} floats")
    return np.asarray(tensor.read(), np.float32).tolist()
