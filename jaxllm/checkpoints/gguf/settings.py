"""GGUF metadata, translated to the spelling of a Hugging Face `config.json`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxllm.checkpoints.checkpoint import Inventory
from jaxllm.checkpoints.weights import FLOATS
from jaxllm.errors import ModelError
from jaxllm.models.families.common import FULL, LARGEST_HEAD, SLIDING, depth
from jaxllm.models.families.family import FAMILIES, Gguf
from jaxllm.models.families.settings import Settings

_ZERO_IS_OFF = ("sliding_window", "num_experts", "num_experts_per_tok", "final_logit_softcapping")
_YARN = {
    "rope.scaling.attn_factor": "attn_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
# The tensors' shapes say the same, or the mathematics does not depend on it.
_REDUNDANT = {"vocab_size", "attention.value_length", "rope.scaling.finetuned"}
_REDUNDANT |= {"attention.value_length_swa", "rope.dimension_sections"}
_REDUNDANT |= {"mrope_sections", "rope.mrope_section", "rope.mrope_interleaved"}
# Of a multimodal model, which text never passes through.
_TOWERS = ("vision.", "audio.", "mm.", "vision_", "image_token_", "video_token_")
# The settings that a file may give as a list, with a zero for each layer that has no use for it.
_PER_LAYER = ["num_attention_heads", "num_key_value_heads"]
_PER_LAYER += ["intermediate_size", "moe_intermediate_size", "num_experts_per_tok"]
_STILL = 1e29  # a rope frequency that is divided by more is meant to be zero


def family_of(metadata: Mapping[str, Any]) -> tuple[str, Gguf]:
    """Its `model_type`, and how GGUF spells it."""
    architecture = Settings(metadata).text("general.architecture")
    known = {name: family.gguf for name, family in FAMILIES.items() if family.gguf}
    fitting = [
        (name, x)
        for name, x in known.items()
        if x.architecture == architecture
        and (not x.marker or metadata.get(f"{architecture}.{x.marker}"))
    ]
    if not fitting:
        supported = ", ".join(sorted({x.architecture for x in known.values()}))
        raise ModelError(f"unsupported architecture {architecture!r}; supported: {supported}")
    return max(fitting, key=lambda family: len(family[1].keys))


def translate(metadata: Mapping[str, Any], gguf: Gguf, tensors: Inventory) -> dict[str, Any]:
    prefix = f"{gguf.architecture}."
    unread = {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}
    unread = {k: v for k, v in (gguf.omitted(unread) | unread).items() if not k.startswith(_TOWERS)}
    values = {name: unread.pop(key) for key, name in gguf.keys.items() if key in unread}
    values |= _per_layer(Settings(values))
    values |= {name: None for name in _ZERO_IS_OFF if values.get(name) == 0}
    values["vocab_size"] = tensors.take("token_embd.weight").shape[0]
    values["tie_word_embeddings"] = "output.weight" not in tensors
    if "rope.freq_base" in gguf.keys:
        values = _defaults(Settings(values), tensors) | values
        values["rope_scaling"] = _rope(unread, tensors, Settings(values))
    values |= gguf.implied(Settings(values), tensors)
    # A zero or false is how GGUF turns a feature off.
    if unknown := [key for key, value in unread.items() if value and key not in _REDUNDANT]:
        raise ModelError(f"the model's setting {prefix + unknown[0]!r} is not supported")
    return values


def _per_layer(given: Settings) -> dict[str, Any]:
    """Lists become each one's largest value, and a `per_layer_config` for the other layers."""
    values: dict[str, Any] = {}
    for name in _PER_LAYER:
        if isinstance(given.values.get(name), list):
            sizes = [Settings({name: x}).count(name) for x in given.items(name, depth(given))]
            values[name] = max(sizes) or None
            for index, size in enumerate(sizes):
                if size != max(sizes):
                    changes = values.setdefault("per_layer_config", {}).setdefault(str(index), {})
                    changes[name] = size or None
    if isinstance(pattern := given.values.get("sliding_window_pattern"), list):
        types = [SLIDING if slides else FULL for slides in pattern]
        values |= {"layer_types": types, "sliding_window_pattern": None}
    return values


def _defaults(given: Settings, tensors: Inventory) -> dict[str, Any]:
    """GGUF's defaults, which are the same for every family with rope."""
    heads = given.size("num_attention_heads")
    return {
        "num_key_value_heads": heads,
        "head_dim": given.size("hidden_size") // heads,
        "rope_theta": 10_000.0,
        "original_max_position_embeddings": given.size("max_position_embeddings", most=2**30),
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }


def _rope(unread: dict[str, Any], tensors: Inventory, given: Settings) -> dict[str, Any]:
    head_dim = given.size("head_dim", most=LARGEST_HEAD)
    dims = Settings(unread).size("rope.dimension_count", head_dim)
    unread.pop("rope.dimension_count", None)
    rope: dict[str, Any] = {"partial_rotary_factor": dims / head_dim}
    kind = unread.pop("rope.scaling.type", "linear")
    factor = unread.pop("rope.scaling.factor", None) or unread.pop("rope.scale_linear", None) or 1

    if "rope_freqs.weight" in tensors:  # Llama 3's scaling: a longrope with one set of factors
        short = long = _factors(tensors, "rope_freqs.weight", dims)
        turning = short.count(1)
        if factor == 1 and dims == head_dim and min(short[turning:], default=0) > _STILL:
            return {"rope_type": "proportional", "partial_rotary_factor": 2 * turning / dims}
    elif "rope_factors_long.weight" in tensors:
        short = _factors(tensors, "rope_factors_short.weight", dims)
        long = _factors(tensors, "rope_factors_long.weight", dims)
    elif kind == "none":
        return rope
    else:
        if kind == "yarn":
            rope |= _yarn(unread)
        return rope | {"rope_type": kind, "factor": factor}
    if kind not in ("none", "longrope") and factor != 1:
        raise ModelError(f"{kind!r} rope scaling on top of stored rope factors is not supported")
    magnitude = unread.pop("rope.scaling.attn_factor", 1.0)
    factors = {"short_factor": short, "long_factor": long, "attention_factor": magnitude}
    return rope | factors | {"rope_type": "longrope"}


def _yarn(unread: dict[str, Any]) -> dict[str, Any]:
    rope = {name: unread.pop(key) for key, name in _YARN.items() if key in unread}
    if unread.pop("rope.scaling.yarn_ext_factor", 1) != 1:
        raise ModelError("a yarn_ext_factor other than 1 is not supported")
    # llama.cpp's converter writes either of two settings here. `attention_factor` is the whole
    # magnitude, which YaRN never lowers. `attn_factor` multiplies it, and is used to lower it.
    if (key := "rope.scaling.yarn_attn_factor") in unread:
        value = Settings({key: unread.pop(key)}).number(key)
        name = "attn_factor" if value < 1 else "attention_factor"
        rope[name] = value * Settings(rope).number("attn_factor", 1.0)
    return rope


def _factors(tensors: Inventory, name: str, dims: int) -> list[float]:
    tensor = tensors.take(name)
    if tensor.kind not in FLOATS or tensor.shape != (dims // 2,):
        raise ModelError(f"tensor {name} has shape {tensor.shape}, but needs {dims // 2} floats")
    return np.asarray(tensor.read(), np.float32).tolist()
