"""The settings that most families spell as Llama does, read into the parts of a model."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from jaxllm.errors import ModelError
from jaxllm.kernels.interface import Function
from jaxllm.models.config import DEFAULT_CONTEXT, Layer, ModelConfig
from jaxllm.models.families.rope_scaling import ORIGINAL, Lengths, build_rope
from jaxllm.models.families.settings import Settings, to_float32
from jaxllm.models.layers.attention import Attention
from jaxllm.models.layers.experts import Experts
from jaxllm.models.layers.mlp import Mlp
from jaxllm.models.rope import Rope

MOST_EXPERTS = 1024
MOST_LAYERS = 1024
LARGEST_HEAD = 4096
FULL, SLIDING = "full_attention", "sliding_attention"

_UNSCALED = ("rope_theta", "partial_rotary_factor")
_ACTIVATIONS: dict[str, Function] = {
    "silu": "silu",
    "swish": "silu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def decoder(settings: Settings, layers: Iterable[Layer], **changes: Any) -> ModelConfig:
    return ModelConfig(
        vocab_size=settings.size("vocab_size"),
        hidden_size=settings.size("hidden_size"),
        layers=tuple(layers),
        trained_context=_trained_context(settings),
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        tied=settings.flag("tie_word_embeddings"),
        **changes,
    )


def depth(settings: Settings) -> int:
    return settings.size("num_hidden_layers", most=MOST_LAYERS)


def attention(settings: Settings, context: int | None, **changes: Any) -> Attention:
    heads, head_dim = settings.size("num_attention_heads"), _head_dim(settings)
    kv_heads = settings.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ModelError(f"{heads} attention heads cannot share {kv_heads} key-value heads evenly")
    if "rope" not in changes:
        changes["rope"] = rope(settings, context)
    return replace(Attention(heads, kv_heads, head_dim, to_float32(head_dim**-0.5)), **changes)


def attentions(
    settings: Settings,
    context: int | None,
    slides: Callable[[int], bool] | None = None,
    **changes: Any,
) -> list[Attention]:
    """One for each layer. If any slides, `layer_types` says which, or failing that `slides`."""
    full = attention(settings, context, **changes)
    if not slides:
        return [full] * depth(settings)
    local = replace(full, window=window(settings))
    return [local if x == SLIDING else full for x in attention_types(settings, slides)]


def attention_types(settings: Settings, slides: Callable[[int], bool]) -> list[str]:
    if "layer_types" not in settings:
        return [SLIDING if slides(index) else FULL for index in range(depth(settings))]
    types = settings.items("layer_types", depth(settings))
    for kind in types:
        if kind not in (FULL, SLIDING):
            raise ModelError(f"the layer type {kind!r} is not supported")
    return types


def window(settings: Settings) -> int | None:
    return settings.size("sliding_window", most=2**30) if "sliding_window" in settings else None


def biases(settings: Settings) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "output_bias"), settings.flag("attention_bias"))


def mlp(settings: Settings, activation: str = "hidden_act", **changes: Any) -> Mlp:
    if (function := settings.text(activation, "silu")) not in _ACTIVATIONS:
        raise ModelError(f"the activation {function!r} is not supported")
    return Mlp(settings.size("intermediate_size"), _ACTIVATIONS[function], **changes)


def experts(settings: Settings, each: Mlp, **changes: Any) -> Experts:
    name = "num_experts" if "num_experts" in settings else "num_local_experts"
    count = settings.size(name, most=MOST_EXPERTS)
    return Experts(count, settings.size("num_experts_per_tok", most=count), each, **changes)


def rope(settings: Settings, context: int | None, layer_type: str = FULL) -> Rope:
    """Reads transformers 4's `rope_theta` and `rope_scaling`, and 5's `rope_parameters`."""
    modern = settings.section("rope_parameters")
    per_type = FULL in modern or SLIDING in modern
    values = (modern.section(layer_type) if per_type else modern).values
    theta = settings.number("rope_theta", 10_000)
    if layer_type == SLIDING:
        values = {"rope_theta": settings.number("rope_local_base_freq", theta), **values}
    else:
        values = {"rope_theta": theta, **values}
        if scaling := settings.section("rope_scaling").values:  # it wins where a file has both
            values = {key: values[key] for key in _UNSCALED if key in values} | scaling
    if "partial_rotary_factor" in settings:
        values.setdefault("partial_rotary_factor", settings.number("partial_rotary_factor"))
    if ORIGINAL in settings:
        values[ORIGINAL] = settings.size(ORIGINAL)
    trained = _trained_context(settings)
    lengths = Lengths(trained, context or min(trained, DEFAULT_CONTEXT))
    return build_rope(Settings(values), _head_dim(settings), lengths)


def _head_dim(settings: Settings) -> int:
    even_split = settings.size("hidden_size") // settings.size("num_attention_heads")
    return settings.size("head_dim", even_split, most=LARGEST_HEAD)


def _trained_context(settings: Settings) -> int:
    return settings.size("max_position_embeddings", most=2**30)
