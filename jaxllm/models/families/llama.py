"""The Llama decoder's settings, of which every other family is a variation."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from jaxllm.errors import ModelError
from jaxllm.models.config import LayerConfig, ModelConfig, Rope
from jaxllm.models.families.rope_scaling import ORIGINAL, Lengths, build_rope
from jaxllm.models.families.settings import Settings, to_float32

MOST_LAYERS = 1024
LARGEST_HEAD = 4096
DEFAULT_CONTEXT = 8192

_UNSCALED = ("rope_theta", "partial_rotary_factor")
_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def decoder(settings: Settings, context: int | None, activation: str = "hidden_act") -> ModelConfig:
    """A decoder with no biases, and full attention under one rope in every layer."""
    hidden, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    kv_heads = settings.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ModelError(f"{heads} attention heads cannot share {kv_heads} key-value heads evenly")
    function = settings.text(activation, "silu")
    if function not in _ACTIVATIONS:
        raise ModelError(f"the activation {function!r} is not supported")
    depth = settings.size("num_hidden_layers", most=MOST_LAYERS)
    return ModelConfig(
        vocab_size=settings.size("vocab_size"),
        hidden_size=hidden,
        ffn_size=settings.size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=_head_dim(settings),
        layers=(LayerConfig(rope(settings, context)),) * depth,
        trained_context=_trained_context(settings),
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        attention_scale=to_float32(_head_dim(settings) ** -0.5),
        tied=settings.flag("tie_word_embeddings"),
        activation=_ACTIVATIONS[function],
    )


def rope(settings: Settings, context: int | None, layer_type: str = "full_attention") -> Rope:
    """Reads transformers 4's `rope_theta` and `rope_scaling`, and 5's `rope_parameters`."""
    modern = settings.section("rope_parameters")
    per_type = "full_attention" in modern or "sliding_attention" in modern
    values = (modern.section(layer_type) if per_type else modern).values
    if layer_type == "sliding_attention":
        values = {"rope_theta": settings.number("rope_local_base_freq"), **values}
    else:
        values = {"rope_theta": settings.number("rope_theta", 10_000), **values}
        if scaling := settings.section("rope_scaling").values:  # it wins where a file has both
            values = {key: values[key] for key in _UNSCALED if key in values} | scaling
    if "partial_rotary_factor" in settings:
        values.setdefault("partial_rotary_factor", settings.number("partial_rotary_factor"))
    if ORIGINAL in settings:
        values[ORIGINAL] = settings.size(ORIGINAL)
    trained = _trained_context(settings)
    lengths = Lengths(trained, context or min(trained, DEFAULT_CONTEXT))
    return build_rope(Settings(values), _head_dim(settings), lengths)


def with_windows(
    config: ModelConfig, settings: Settings, slides: Callable[[int], bool]
) -> ModelConfig:
    """Gives a window to the layers in `layer_types` or, without that list, to those that slide."""
    depth = len(config.layers)
    sliding = [slides(index) for index in range(depth)]
    if "layer_types" in settings:
        types = settings.items("layer_types", depth)
        for kind in types:
            if kind not in ("full_attention", "sliding_attention"):
                raise ModelError(f"the layer type {kind!r} is not supported")
        sliding = [kind == "sliding_attention" for kind in types]
    window = settings.size("sliding_window", most=2**30) if "sliding_window" in settings else None
    layers = zip(config.layers, sliding, strict=True)
    return replace(config, layers=tuple(replace(a, window=window) if b else a for a, b in layers))


def with_attention_bias(config: ModelConfig, settings: Settings) -> ModelConfig:
    bias = settings.flag("attention_bias")
    return replace(config, qkv_bias=bias, output_bias=bias)


def _head_dim(settings: Settings) -> int:
    even_split = settings.size("hidden_size") // settings.size("num_attention_heads")
    return settings.size("head_dim", even_split, most=LARGEST_HEAD)


def _trained_context(settings: Settings) -> int:
    return settings.size("max_position_embeddings", most=2**30)
