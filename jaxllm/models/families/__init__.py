"""Model families: from settings spelled as in a Hugging Face `config.json` to a `ModelConfig`.

Other file formats translate their settings into that spelling, so each family is written once, in
one file that registers it when it is imported.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxllm.errors import ModelError
from jaxllm.models.config import ModelConfig
from jaxllm.models.families import (  # noqa: F401
    deepseek,
    gemma2,
    gemma3,
    gemma4,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    lfm2,
    llama,
    ministral3,
    mistral,
    nemotron_h,
    olmo,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    smollm3,
)
from jaxllm.models.families.family import FAMILIES
from jaxllm.models.families.settings import Settings

__all__ = ["BUILT_IN", "FAMILIES", "model_config", "text_settings"]

BUILT_IN = FAMILIES.copy()  # before a user can register any

# Each of these changes the mathematics, when set, in a way that the decoder does not have.
_UNSUPPORTED = (
    "add_cross_attention",
    "rope_interleaved",
    "scale_attn_by_inverse_layer_idx",
    "use_bidirectional_attention",
)

# Thinking models need room. The first families keep the default that they were released with.
_LONG_CONTEXT = 32_768
_FIRST_FAMILIES = (
    *("llama", "smollm3", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"),
    *("gemma2", "gemma3_text", "phi3", "gpt2"),
)


def text_settings(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's settings, which a multimodal model keeps one level down."""
    kind = values.get("model_type")
    if not (inside := [name for name, x in FAMILIES.items() if kind and x.multimodal_type == kind]):
        return values
    text = Settings(values).section("text_config")
    return {**values, **text.given, "model_type": text.text("model_type", inside[-1])}


def model_config(values: Mapping[str, Any], context: int | None = None) -> ModelConfig:
    """The model that `values` describe. `context` matters only to longrope."""
    given = Settings(values)
    if not (family := FAMILIES.get(kind := given.text("model_type"))):
        supported = ", ".join(sorted(FAMILIES))
        raise ModelError(f"unsupported architecture {kind!r}; supported: {supported}")
    for name in _UNSUPPORTED:
        if values.get(name) and values[name] != "vision":  # which only images would meet
            raise ModelError(f"the model's setting {name} is not supported")
    for changes in given.layers().values():
        if unknown := changes.given.keys() - set(family.per_layer):
            raise ModelError(f"the model's {min(unknown)} cannot differ from layer to layer")
    if not given.flag("is_causal", True):
        raise ModelError("the model's attention is not causal, so it cannot generate text")
    settings = Settings({**family.defaults, **values})
    if kind in _FIRST_FAMILIES:
        return family.config(settings, context)
    return replace(family.config(settings, context or _LONG_CONTEXT), default_context=_LONG_CONTEXT)
