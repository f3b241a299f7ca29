"""OLMo 2, whose norms follow each block, and OLMo 3, which adds windows with an unscaled rope."""

from dataclasses import replace

from jaxllm.models.config import Layer, ModelConfig
from jaxllm.models.families import gemma2
from jaxllm.models.families.common import SLIDING, attentions, biases, decoder, mlp, rope
from jaxllm.models.families.family import HUGGING_FACE, PATTERN_KEYS, Family, Gguf, register
from jaxllm.models.families.settings import Settings

_DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 2048}
_NORMS = {
    "post_attention_layernorm": "attention_post_norm",
    "post_feedforward_layernorm": "mlp_post_norm",
}


def _config(settings: Settings, context: int | None) -> ModelConfig:
    period = settings.size("sliding_window_pattern", 4)
    windowed = settings.text("model_type") == "olmo3"
    slides = (lambda index: (index + 1) % period != 0) if windowed else None
    norms = {"qk_norm": True, "norm_across_heads": True}
    mixers = attentions(settings, context, slides, **norms, **biases(settings))
    local = rope(settings, context, SLIDING)
    if SLIDING not in settings.section("rope_parameters"):  # transformers 5 at first saved just one
        local = replace(local, divisors=None, magnitude=1.0)
    mixers = [replace(x, rope=local) if x.window else x for x in mixers]
    return decoder(settings, [Layer(mixer, mlp(settings), norms="after") for mixer in mixers])


_NAMES = HUGGING_FACE.also(_NORMS)
register(Family("olmo2", _config, _DEFAULTS, _NAMES, Gguf("olmo2", names=gemma2.GGUF_NAMES)))

_GGUF = Gguf("olmo2", PATTERN_KEYS, gemma2.GGUF_NAMES, marker="attention.sliding_window")
_DEFAULTS_OF_3 = _DEFAULTS | {"rope_theta": 5e5, "sliding_window": 4096}
register(Family("olmo3", _config, _DEFAULTS_OF_3, _NAMES, _GGUF))
