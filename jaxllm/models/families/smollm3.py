"""SmolLM3: Llama, with no rope in some layers."""

from dataclasses import replace

from jaxllm.models.config import Layer, ModelConfig
from jaxllm.models.families.common import attentions, biases, decoder, depth, mlp
from jaxllm.models.families.family import GGUF_KEYS, Family, Gguf, register
from jaxllm.models.families.llama import GGUF_NAMES
from jaxllm.models.families.settings import Settings


def _config(settings: Settings, context: int | None) -> ModelConfig:
    interval = settings.size("no_rope_layer_interval", 4)
    rotates = [(index + 1) % interval for index in range(depth(settings))]
    if "no_rope_layers" in settings:  # despite its name, 1 marks a layer with rope
        rotates = settings.items("no_rope_layers", len(rotates))
    slides = (lambda index: not rotates[index]) if settings.flag("use_sliding_window") else None
    mixers = attentions(settings, context, slides, **biases(settings))
    mixers = [x if keep else replace(x, rope=None) for x, keep in zip(mixers, rotates, strict=True)]
    ffn = mlp(settings, bias=settings.flag("mlp_bias"))
    return decoder(settings, [Layer(mixer, ffn) for mixer in mixers])


_GGUF = Gguf("smollm3", GGUF_KEYS | {"attention.rope_pattern": "no_rope_layers"}, GGUF_NAMES)
register(Family("smollm3", _config, {"rope_theta": 2e6, "tie_word_embeddings": True}, gguf=_GGUF))
