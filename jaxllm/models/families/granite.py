"""Granite 4, which mixes Mamba-2 with attention, and the dense Granite that has attention alone."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

import numpy as np

from jaxllm.errors import ModelError
from jaxllm.models.config import Layer, ModelConfig
from jaxllm.models.families import hybrid
from jaxllm.models.families.common import FULL, attention, biases, decoder, depth, experts, mlp
from jaxllm.models.families.conversions import UNCHANGED, Rows
from jaxllm.models.families.family import (
    EXPERT_KEYS,
    GGUF,
    GGUF_KEYS,
    HUGGING_FACE,
    Family,
    Gguf,
    register,
)
from jaxllm.models.families.hybrid import LINEAR
from jaxllm.models.families.settings import Settings, to_float32
from jaxllm.models.layers.kind import FeedForward, Mixer


def _dense(settings: Settings, context: int | None) -> ModelConfig:
    mixers = [_attention(settings, context)] * depth(settings)
    return _decoder(settings, mixers, mlp(settings, bias=settings.flag("mlp_bias")))


def _hybrid(settings: Settings, context: int | None) -> ModelConfig:
    if (positions := settings.text("position_embedding_type", "nope")) not in ("rope", "nope"):
        raise ModelError(f"the position_embedding_type {positions!r} is not supported")
    rope = {} if positions == "rope" else {"rope": None}
    mixers: dict[str, Mixer] = {FULL: _attention(settings, context, **rope)}
    types = [LINEAR] * depth(settings)
    if "layer_types" in settings:
        types = hybrid.layer_types(settings.items("layer_types", depth(settings)), FULL, LINEAR)
    if LINEAR in types:
        hybrid.require_silu(settings, "hidden_act")
        inner = settings.size("mamba_expand") * settings.size("hidden_size")
        mixers[LINEAR] = hybrid.mamba(Settings({"mamba_d_inner": inner} | settings.values))

    ffn: FeedForward = replace(mlp(settings), size=settings.size("shared_intermediate_size"))
    if settings.values.get("num_local_experts"):
        ffn = experts(settings, mlp(settings), shared=ffn)
    return _decoder(settings, [mixers[kind] for kind in types], ffn)


def _attention(settings: Settings, context: int | None, **changes: Any) -> Mixer:
    scale = settings.number("attention_multiplier", 1.0)
    return attention(settings, context, scale=scale, **biases(settings), **changes)


def _decoder(settings: Settings, mixers: list[Mixer], ffn: FeedForward) -> ModelConfig:
    multiplier = settings.number("residual_multiplier", 1.0)
    return decoder(
        settings,
        [Layer(mixer, ffn, multiplier=multiplier) for mixer in mixers],
        embedding_scale=settings.number("embedding_multiplier", 1.0),
        logit_scale=to_float32(1 / settings.number("logits_scaling", 1.0)),
    )


def _implied(given: Settings, tensors: Container[str]) -> dict[str, Any]:
    scale = given.number("attention_multiplier", given.size("head_dim") ** -0.5)
    count = given.values.get("num_experts", 0)
    shared = given.size("shared_intermediate_size" if count else "intermediate_size")
    return {
        "attention_multiplier": scale,
        "attention_bias": hybrid.in_any_layer(given, tensors, "attn_output.bias"),
        "layer_types": hybrid.types_in_gguf(given, tensors, {"ssm_in": LINEAR}),
        "mamba_conv_bias": hybrid.in_any_layer(given, tensors, "ssm_conv1d.bias"),
        "num_local_experts": count,
        "position_embedding_type": "rope" if given.flag("use_rope", True) else "nope",
        "shared_intermediate_size": shared,
    }


def _half(index: int) -> Rows:
    return Rows(lambda rows, layer: np.split(rows, 2)[index])


# The shared MLP is the layer's only one where there are no experts.
_SHARED = {"gate": _half(0), "up": _half(1), "down": UNCHANGED}
_STATE, _CONVERSIONS = hybrid.state_names("mamba")
_NAMES = HUGGING_FACE.also(
    _STATE
    | {"block_sparse_moe.router.layer": "router", "block_sparse_moe.router": "router"}
    | {"shared_mlp.input_linear": "gate up shared_gate shared_up"}
    | {"shared_mlp.output_linear": "down shared_down"},
    linears={name: role for name, role in HUGGING_FACE.linears.items() if "self_attn" in name}
    | {"mamba.in_proj": hybrid.MAMBA_INPUTS, "mamba.out_proj": "output"},
    experts={f"block_sparse_moe.{x}": "gate up" for x in ("input_linear", "experts.gate_up_proj")}
    | {f"block_sparse_moe.{x}": "down" for x in ("output_linear", "experts.down_proj")},
    convert=_CONVERSIONS
    | {
        (f"shared_mlp.{'output' if role == 'down' else 'input'}_linear", prefix + role): rows
        for role, rows in _SHARED.items()
        for prefix in ("", "shared_")
    },
)
_GGUF_NAMES = GGUF.also(
    hybrid.GGUF_STATE | hybrid.GGUF_SHARED_EXPERT | {"ssm_in": hybrid.MAMBA_INPUTS},
    rope_pairs=True,
    convert=hybrid.GGUF_CONVERSIONS,
)
_KEYS = (GGUF_KEYS | EXPERT_KEYS | hybrid.MAMBA_KEYS) | {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_shared_feed_forward_length": "shared_intermediate_size",
    "rope.scaling.finetuned": "use_rope",
}
_DEFAULTS = {"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4}
_DEFAULTS |= {"mamba_expand": 2, "num_local_experts": 8, "num_experts_per_tok": 2}
_DEFAULTS |= {"shared_intermediate_size": 1024}

_GGUF = Gguf("granitehybrid", _KEYS, _GGUF_NAMES, _implied)
register(
    Family(
        "granitemoehybrid", _hybrid, _DEFAULTS, _NAMES, _GGUF, per_layer=("num_key_value_heads",)
    )
)
# The converter gives this architecture to a Granite 4 that has no Mamba layer, too.
register(Family("granite", _dense, gguf=replace(_GGUF, architecture="granite")))
