"""Qwen 2 and 2.5: Llama, with biases on Q, K and V, and perhaps a window in the later layers."""

from collections.abc import Callable

from jaxllm.models.config import Layer, ModelConfig
from jaxllm.models.families.common import attentions, decoder, mlp
from jaxllm.models.families.family import Family, Gguf, register
from jaxllm.models.families.settings import Settings

DEFAULTS = {"sliding_window": 4096, "max_window_layers": 28}


def slides(settings: Settings) -> Callable[[int], bool] | None:
    if not settings.flag("use_sliding_window"):
        return None
    first = settings.size("max_window_layers") if settings.values.get("max_window_layers") else 0
    return lambda index: index >= first


def _config(settings: Settings, context: int | None) -> ModelConfig:
    mixers = attentions(settings, context, slides(settings), qkv_bias=True)
    return decoder(settings, [Layer(mixer, mlp(settings)) for mixer in mixers])


register(Family("qwen2", _config, DEFAULTS, gguf=Gguf("qwen2")))
