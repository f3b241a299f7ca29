"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

from dataclasses import replace

from jaxllm.errors import ModelError
from jaxllm.models.config import Layer, ModelConfig
from jaxllm.models.families.common import attentions, biases, decoder, experts
from jaxllm.models.families.conversions import Rows
from jaxllm.models.families.family import (
    EXPERT_KEYS,
    GGUF,
    HUGGING_FACE,
    WINDOW_KEYS,
    Family,
    Gguf,
    register,
)
from jaxllm.models.families.rope_scaling import ORIGINAL
from jaxllm.models.families.settings import Settings, to_float32
from jaxllm.models.layers.mlp import Mlp
from jaxllm.models.layers.router import Router


def _config(settings: Settings, context: int | None) -> ModelConfig:
    if settings.number("swiglu_alpha", 1.702) != to_float32(1.702):
        raise ModelError("a swiglu_alpha other than 1.702 is not supported")
    mixers = attentions(settings, context, lambda i: i % 2 == 0, sinks=True, **biases(settings))
    each = Mlp(settings.size("intermediate_size"), "quick_gelu", bias=True)
    each = replace(each, limit=settings.number("swiglu_limit"))
    ffn = experts(settings, each, router=Router(bias=True))
    return decoder(settings, [Layer(mixer, ffn) for mixer in mixers])


_DEFAULTS = {
    "attention_bias": True,
    "head_dim": 64,
    "num_experts_per_tok": 4,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL: 4096},
    "sliding_window": 128,
    "swiglu_limit": 7.0,
}
_FUSED = "mlp.experts.gate_up_proj"  # in which the rows of the two alternate
_NAMES = HUGGING_FACE.also(
    {"self_attn.sinks": "sinks", "mlp.router": "router"},
    experts={_FUSED: "gate up", "mlp.experts.down_proj": "down"},
    transposed_experts=True,
    convert={
        (_FUSED, "gate"): Rows(lambda rows, layer: rows[:, ::2]),
        (_FUSED, "up"): Rows(lambda rows, layer: rows[:, 1::2]),
    },
)
_GGUF = Gguf(
    "gpt-oss",
    WINDOW_KEYS | EXPERT_KEYS | {"expert_feed_forward_length": "intermediate_size"},
    GGUF.also({"attn_sinks": "sinks", "post_attention_norm": "mlp_norm"}),
    omitted=lambda keys: {"rope.scaling.yarn_truncate": False},
)
register(Family("gpt_oss", _config, _DEFAULTS, _NAMES, _GGUF))
