"""Ministral 3: Mistral with YaRN, and queries that grow once a text passes the original context."""

from collections.abc import Container
from typing import Any

from jaxllm.errors import ModelError
from jaxllm.models.config import Layer, ModelConfig
from jaxllm.models.families.common import attentions, decoder, mlp
from jaxllm.models.families.family import WINDOW_KEYS, Family, Gguf, register
from jaxllm.models.families.llama import GGUF_NAMES
from jaxllm.models.families.rope_scaling import ORIGINAL
from jaxllm.models.families.settings import Settings
from jaxllm.models.layers.attention import QueryGrowth

_BETA = "llama_4_scaling_beta"
_DEFAULTS = {"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}


def _config(settings: Settings, context: int | None) -> ModelConfig:
    section = "rope_scaling" if "rope_scaling" in settings else "rope_parameters"
    if section not in settings:
        raise ModelError("the model's settings lack rope_parameters")
    scaling, growth = settings.section(section), None
    if scaling.values.get(_BETA):
        growth = QueryGrowth(scaling.number(_BETA), scaling.size(ORIGINAL))
    plain = {k: v for k, v in scaling.values.items() if k not in (_BETA, "max_position_embeddings")}
    settings = Settings(settings.values | {section: plain})
    mixers = attentions(settings, context, lambda _: True, query_growth=growth)
    return decoder(settings, [Layer(mixer, mlp(settings)) for mixer in mixers])


def _implied(given: Settings, tensors: Container[str]) -> dict[str, Any]:
    scaling = given.section("rope_scaling").values | {ORIGINAL: given.size(ORIGINAL)}
    if given.values.get("mscale_all_dim"):
        scaling |= {"mscale": 1.0, "mscale_all_dim": given.number("mscale_all_dim")}
    return {"rope_scaling": scaling | {_BETA: given.values.get(_BETA)}}


_KEYS = WINDOW_KEYS | {
    "attention.temperature_scale": _BETA,
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
}
_GGUF = Gguf("mistral3", _KEYS, GGUF_NAMES, _implied)
register(Family("ministral3", _config, _DEFAULTS, gguf=_GGUF, multimodal_type="mistral3"))
