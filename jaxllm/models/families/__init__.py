"""Model families: from settings spelled as in a Hugging Face `config.json` to a `ModelConfig`.

Other file formats translate their settings into that spelling, so each family is written once.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from jaxllm.errors import ModelError
from jaxllm.models.config import Experts, LayerConfig, ModelConfig
from jaxllm.models.families.llama import decoder, rope, with_attention_bias, with_windows
from jaxllm.models.families.settings import Settings, to_float32

MOST_EXPERTS = 1024


def _llama(settings: Settings, context: int | None) -> ModelConfig:
    config = with_attention_bias(decoder(settings, context), settings)
    return replace(config, mlp_bias=settings.flag("mlp_bias"))


def _smollm3(settings: Settings, context: int | None) -> ModelConfig:
    config = _llama(settings, context)
    depth, interval = len(config.layers), settings.size("no_rope_layer_interval", 4)
    rotates = [(index + 1) % interval for index in range(depth)]
    if "no_rope_layers" in settings:  # despite its name, 1 marks a layer with rope
        rotates = settings.items("no_rope_layers", depth)
    config = replace(config, layers=tuple(config.layers[0] if r else _NO_ROPE for r in rotates))
    if not settings.flag("use_sliding_window"):
        return config
    return with_windows(config, settings, lambda index: not rotates[index])


def _mistral(settings: Settings, context: int | None) -> ModelConfig:
    return with_windows(decoder(settings, context), settings, lambda _: True)


def _mixtral(settings: Settings, context: int | None) -> ModelConfig:
    config = _mistral(settings, context)
    experts = _experts(settings, config.ffn_size, renormalize=True)
    layers = tuple(replace(layer, sparse=True) for layer in config.layers)
    return replace(config, layers=layers, experts=experts)


def _qwen(settings: Settings, context: int | None) -> ModelConfig:
    config = decoder(settings, context)
    if not settings.flag("use_sliding_window"):
        return config
    first = settings.size("max_window_layers") if settings.values.get("max_window_layers") else 0
    return with_windows(config, settings, lambda index: index >= first)


def _qwen2(settings: Settings, context: int | None) -> ModelConfig:
    return replace(_qwen(settings, context), qkv_bias=True)


def _qwen3(settings: Settings, context: int | None) -> ModelConfig:
    return replace(with_attention_bias(_qwen(settings, context), settings), qk_norm=True)


def _qwen3_moe(settings: Settings, context: int | None) -> ModelConfig:
    config = _qwen3(Settings(settings.values | {"max_window_layers": 0}), context)
    width = settings.size("moe_intermediate_size")
    experts = _experts(settings, width, renormalize=settings.flag("norm_topk_prob"))
    step, dense = settings.size("decoder_sparse_step", 1), settings.items("mlp_only_layers")
    layers = tuple(
        replace(layer, sparse=index not in dense and (index + 1) % step == 0)
        for index, layer in enumerate(config.layers)
    )
    return replace(config, layers=layers, experts=experts)


def _gemma2(settings: Settings, context: int | None) -> ModelConfig:
    config = with_attention_bias(decoder(settings, context, "hidden_activation"), settings)
    period = settings.size("sliding_window_pattern", 2)
    return replace(
        with_windows(config, settings, lambda index: (index + 1) % period != 0),
        post_norms=True,
        embedding_scale=to_float32(config.hidden_size**0.5),
        attention_scale=to_float32(settings.number("query_pre_attn_scalar") ** -0.5),
        attention_cap=settings.optional_number("attn_logit_softcapping"),
        logit_cap=settings.optional_number("final_logit_softcapping"),
    )


def _gemma3(settings: Settings, context: int | None) -> ModelConfig:
    config = _gemma2(settings, context)
    local = rope(settings, context, "sliding_attention")
    layers = tuple(replace(layer, rope=local) if layer.window else layer for layer in config.layers)
    return replace(config, layers=layers, qk_norm=True)


def _gpt2(settings: Settings, context: int | None) -> ModelConfig:
    as_llama = {
        "vocab_size": settings.size("vocab_size"),
        "hidden_size": settings.size("n_embd"),
        "intermediate_size": settings.size("n_inner", 4 * settings.size("n_embd")),
        "num_attention_heads": settings.size("n_head"),
        "num_hidden_layers": settings.size("n_layer"),
        "max_position_embeddings": settings.size("n_positions"),
        "rms_norm_eps": settings.number("layer_norm_epsilon", 1e-5),
        "hidden_act": settings.text("activation_function", "gelu_new"),
        "tie_word_embeddings": settings.flag("tie_word_embeddings", True),
        "attention_bias": True,
        "mlp_bias": True,
    }
    config = _llama(Settings(as_llama), context)
    return replace(
        config,
        layers=(_NO_ROPE,) * len(config.layers),
        attention_scale=config.attention_scale if settings.flag("scale_attn_weights", True) else 1,
        norm="layer",
        gated=False,
        learned_positions=True,
    )


def _experts(settings: Settings, ffn_size: int, *, renormalize: bool) -> Experts:
    name = "num_experts" if "num_experts" in settings else "num_local_experts"
    count = settings.size(name, most=MOST_EXPERTS)
    return Experts(count, settings.size("num_experts_per_tok", most=count), ffn_size, renormalize)


_NO_ROPE = LayerConfig(rope=None)

# A `config.json` may leave out whatever equals its family's defaults in transformers.
_GEMMA = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
_GEMMA2 = _GEMMA | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_GEMMA3 = _GEMMA | {
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window_pattern": 6,
}
_QWEN = {"sliding_window": 4096, "max_window_layers": 28}

FAMILIES: dict[str, tuple[Callable[[Settings, int | None], ModelConfig], Mapping[str, Any]]] = {
    "llama": (_llama, {"max_position_embeddings": 2048}),
    "smollm3": (_smollm3, {"rope_theta": 2e6, "tie_word_embeddings": True}),
    "mistral": (_mistral, {"sliding_window": 4096}),
    "mixtral": (_mixtral, {"rope_theta": 1e6, "rms_norm_eps": 1e-5}),
    "qwen2": (_qwen2, _QWEN),
    "qwen3": (_qwen3, _QWEN | {"head_dim": 128}),
    "qwen3_moe": (_qwen3_moe, _QWEN),
    "gemma2": (_gemma2, _GEMMA2),
    "gemma3_text": (_gemma3, _GEMMA3),
    "phi3": (_mistral, {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}),
    "gpt2": (_gpt2, {}),
}

# Each of these changes the mathematics, when set, in a way that the decoder does not have.
_UNSUPPORTED = (
    "add_cross_attention",
    "per_layer_config",
    "rope_interleaved",
    "scale_attn_by_inverse_layer_idx",
    "use_bidirectional_attention",
)


def text_settings(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's settings, which a Gemma 3 with a vision tower keeps one level down."""
    if values.get("model_type") != "gemma3":
        return values
    return {**values, **Settings(values).section("text_config").given, "model_type": "gemma3_text"}


def model_config(values: Mapping[str, Any], context: int | None = None) -> ModelConfig:
    """The model that `values` describe. `context` matters only to longrope."""
    given = Settings(values)
    family = given.text("model_type")
    if family not in FAMILIES:
        raise ModelError(f"unsupported architecture {family!r}; supported: {', '.join(FAMILIES)}")
    if "quantization_config" in given:
        method = given.section("quantization_config").text("quant_method", "bitsandbytes")
        raise ModelError(f"weights quantized with {method!r} are not supported; use a GGUF file")
    for name in _UNSUPPORTED:
        if values.get(name):
            raise ModelError(f"the model's setting {name} is not supported")
    if not given.flag("is_causal", True):
        raise ModelError("the model's attention is not causal, so it cannot generate text")
    build, defaults = FAMILIES[family]
    return build(Settings({**defaults, **values}), context)
