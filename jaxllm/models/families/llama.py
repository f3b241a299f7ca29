"""Llama 1 to 3, and the many models of its shape, such as SmolLM2."""

from dataclasses import replace

from jaxllm.models.config import Layer, ModelConfig
from jaxllm.models.families.common import attentions, biases, decoder, mlp
from jaxllm.models.families.family import GGUF, Family, Gguf, register
from jaxllm.models.families.settings import Settings

GGUF_NAMES = replace(GGUF, rope_pairs=True)


def _config(settings: Settings, context: int | None) -> ModelConfig:
    mixers = attentions(settings, context, **biases(settings))
    ffn = mlp(settings, bias=settings.flag("mlp_bias"))
    return decoder(settings, [Layer(mixer, ffn) for mixer in mixers])


_DEFAULTS = {"max_position_embeddings": 2048}
register(Family("llama", _config, _DEFAULTS, gguf=Gguf("llama", names=GGUF_NAMES)))
