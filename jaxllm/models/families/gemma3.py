"""Gemma 3's language model: Gemma 2, with norms on Q and K and another rope under its windows."""

from collections.abc import Container, Mapping
from typing import Any

from jaxllm.models.config import ModelConfig
from jaxllm.models.families import gemma2
from jaxllm.models.families.common import rope
from jaxllm.models.families.family import PATTERN_KEYS, Family, Gguf, register
from jaxllm.models.families.settings import Settings

_DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window_pattern": 6,
}


def _config(settings: Settings, context: int | None) -> ModelConfig:
    local = rope(settings, context, "sliding_attention")
    return gemma2.config(settings, context, local, qk_norm=True)


def _implied(given: Settings, tensors: Container[str]) -> dict[str, Any]:
    window = {"sliding_window": given.values.get("sliding_window")}  # here it has no default
    return gemma2.implied(given, tensors, depth_of_27b=62) | window


def _omitted(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Ollama's files with a vision tower leave out the rope that all the sizes with one have."""
    if "mm.tokens_per_image" not in keys:
        return {}
    return {"rope.freq_base": 1e6, "rope.scaling.factor": 8.0}


_KEYS = gemma2.KEYS | PATTERN_KEYS
_KEYS |= {"rope.global.freq_base": "rope_theta", "rope.local.freq_base": "rope_local_base_freq"}
_GGUF = Gguf("gemma3", _KEYS, gemma2.GGUF_NAMES, _implied, omitted=_omitted)
register(Family("gemma3_text", _config, _DEFAULTS, gemma2.NAMES, _GGUF, multimodal_type="gemma3"))
