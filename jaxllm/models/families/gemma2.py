"""Gemma 2: a window in every other layer, norms on each half's output, and capped scores."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from jaxllm.models.config import Layer, ModelConfig
from jaxllm.models.families.common import attentions, biases, decoder, depth, mlp
from jaxllm.models.families.family import GGUF, HUGGING_FACE, WINDOW_KEYS, Family, Gguf, register
from jaxllm.models.families.settings import Settings, to_float32
from jaxllm.models.rope import Rope

DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_NORMS = {
    "post_attention_layernorm": "attention_post_norm",
    "pre_feedforward_layernorm": "mlp_norm",
    "post_feedforward_layernorm": "mlp_post_norm",
}
NAMES = HUGGING_FACE.also(_NORMS, norms_less_one=True)
GGUF_NAMES = GGUF.also(
    {"post_attention_norm": "attention_post_norm", "post_ffw_norm": "mlp_post_norm"}
)
KEYS = WINDOW_KEYS | {"attention.sliding_window_pattern": "sliding_window_pattern"}
KEYS |= {name: name for name in _CAPS}


def config(
    settings: Settings, context: int | None, local_rope: Rope | None = None, **changes: Any
) -> ModelConfig:
    period = settings.size("sliding_window_pattern", 2)
    changes |= biases(settings)
    changes["scale"] = to_float32(settings.number("query_pre_attn_scalar") ** -0.5)
    changes["cap"] = settings.optional_number("attn_logit_softcapping")
    mixers = attentions(settings, context, lambda index: (index + 1) % period != 0, **changes)
    mixers = [replace(x, rope=local_rope) if local_rope and x.window else x for x in mixers]
    return decoder(
        settings,
        [Layer(mixer, mlp(settings, "hidden_activation"), norms="both") for mixer in mixers],
        embedding_scale=to_float32(settings.size("hidden_size") ** 0.5),
        logit_cap=settings.optional_number("final_logit_softcapping"),
    )


def implied(given: Settings, tensors: Container[str], depth_of_27b: int = 46) -> dict[str, Any]:
    # The 27B model scales attention by another width, and only its depth gives it away.
    even_split = given.size("hidden_size") // given.size("num_attention_heads")
    width = even_split if depth(given) == depth_of_27b else given.size("head_dim")
    return {"query_pre_attn_scalar": width}


_GGUF = Gguf("gemma2", KEYS, GGUF_NAMES, implied)
register(Family("gemma2", config, DEFAULTS | _CAPS, NAMES, _GGUF))
