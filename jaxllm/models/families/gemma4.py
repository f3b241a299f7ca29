"""Gemma 4's language models: wider heads in the global layers, and late layers that keep no cells.

The small sizes have per-layer embeddings, and one size has experts beside each MLP.
"""

import re
from collections.abc import Container
from dataclasses import replace
from typing import Any

from jaxllm.errors import ModelError
from jaxllm.models.config import Layer, ModelConfig
from jaxllm.models.families import common, gemma2
from jaxllm.models.families.common import FULL, SLIDING
from jaxllm.models.families.family import PATTERN_KEYS, Family, Gguf, register
from jaxllm.models.families.settings import Settings, to_float32
from jaxllm.models.layers.attention import Attention
from jaxllm.models.layers.experts import Experts
from jaxllm.models.layers.kind import FeedForward
from jaxllm.models.layers.layer_inputs import LayerInputGate, LayerInputs
from jaxllm.models.layers.mlp_and_experts import MlpAndExperts
from jaxllm.models.layers.router import Router

_DEFAULTS = {
    "vocab_size": 262_144,
    "max_position_embeddings": 131_072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 256,
    "tie_word_embeddings": True,
    "rope_parameters": {
        SLIDING: {"rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_PER_LAYER = ("head_dim", "num_key_value_heads", "intermediate_size")


def _config(settings: Settings, context: int | None) -> ModelConfig:
    types = _layer_types(settings)
    shared = settings.count("num_kv_shared_layers", most=len(types))
    sources = {kind: index for index, kind in enumerate(types[: len(types) - shared])}
    if sources.keys() != set(types):
        raise ModelError(f"the model's last {shared} layers have no earlier ones to share with")
    size = settings.count("hidden_size_per_layer_input")
    gate = LayerInputGate(size, common.mlp(settings, "hidden_activation").activation)

    layers: list[Layer] = []
    for index, kind in enumerate(types):
        own, shares = settings.layer(index), index > sources[kind]
        mixer = _attention(own, context, kind)
        if shares:
            if layers[sources[kind]].mixer != mixer:
                raise ModelError(f"layer {index} is unlike the layer whose cells it shares")
            mixer = replace(mixer, source=sources[kind])
        ffn = _ffn(own, wide=shares and settings.flag("use_double_wide_mlp"))
        layers.append(Layer(mixer, ffn, gate if size else None, norms="both", scaled=True))
    return common.decoder(
        settings,
        layers,
        embedding_scale=to_float32(settings.size("hidden_size") ** 0.5),
        logit_cap=settings.optional_number("final_logit_softcapping"),
        layer_inputs=LayerInputs(size) if size else None,
    )


def _layer_types(settings: Settings) -> list[str]:
    """The last layer is global, whatever the settings say."""
    return [*common.attention_types(settings, lambda index: index % 6 != 5)[:-1], FULL]


def _attention(settings: Settings, context: int | None, kind: str) -> Attention:
    one_matrix = kind == FULL and settings.flag("attention_k_eq_v")
    if kind == FULL and "per_layer_config" not in settings:  # as the first configs spell it
        wide = {"head_dim": settings.size("global_head_dim", 512)}
        if one_matrix and "num_global_key_value_heads" in settings:
            wide["num_key_value_heads"] = settings.size("num_global_key_value_heads")
        settings = Settings(settings.values | wide)
    return common.attention(
        settings,
        context,
        scale=1.0,
        rope=common.rope(settings, context, kind),
        window=common.window(settings) if kind == SLIDING else None,
        qk_norm=True,
        value_norm=True,
        keys_as_values=one_matrix,
        **common.biases(settings),
    )


def _ffn(settings: Settings, wide: bool) -> FeedForward:
    mlp = common.mlp(settings, "hidden_activation")
    dense = replace(mlp, size=2 * mlp.size) if wide else mlp
    if not settings.flag("enable_moe_block"):
        return dense
    size = settings.size("moe_intermediate_size", settings.values.get("expert_intermediate_size"))
    count = settings.size("num_experts", most=common.MOST_EXPERTS)
    chosen = settings.size("top_k_experts", most=count)
    each = replace(mlp, size=size, prefix="expert_")
    return MlpAndExperts(dense, Experts(count, chosen, each, Router(expert_scales=True)))


def _unused(name: str, config: ModelConfig) -> bool:
    """The published files keep the matrices for K and V in the layers that share another's."""
    match = re.fullmatch(r"\w+\.(\d{1,4})\.(self_attn\.[kv]_|attn_[kv][._]).*", name)
    mixer = config.mixers.get(int(match[1])) if match else None
    return mixer is not None and mixer.source is not None


def _implied(given: Settings, tensors: Container[str]) -> dict[str, Any]:
    """The plain keys are for the global layers, and those that end in `_swa` for the others."""
    types, local = _layer_types(given), given.size("head_dim_swa")
    if given.size("rope_dims_swa", local) != local:
        raise ModelError("gemma4 models must rotate the whole of each head under a window")
    layers = {str(index): dict(own.given) for index, own in given.layers().items()}
    for index, kind in enumerate(types):
        if kind == SLIDING:
            layers.setdefault(str(index), {})["head_dim"] = local
    key, value = (f"blk.{types.index(FULL)}.attn_{x}.weight" for x in "kv")
    return {
        "per_layer_config": layers,
        "rope_parameters": None,
        "attention_k_eq_v": key in tensors and value not in tensors,
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in tensors,
    }


_NAMES = gemma2.NAMES.also(
    {
        "layer_scalar": "scalar",
        "embed_tokens_per_layer": "layer_embedding",
        "per_layer_model_projection": "layer_projection",
        "per_layer_projection_norm": "layer_projection_norm",
        "post_per_layer_input_norm": "extra_post_norm",
        "per_layer_input_gate": "input_gate",
        "per_layer_projection": "input_output",
        "router.proj": "router",
        "router.scale": "router_norm",
        "router.per_expert_scale": "expert_scales",
        "post_feedforward_layernorm_1": "dense_post_norm",
        "pre_feedforward_layernorm_2": "experts_norm",
        "post_feedforward_layernorm_2": "experts_post_norm",
    },
    experts={f"experts.{{}}.{name}_proj": f"expert_{name}" for name in ("gate", "up", "down")}
    | {"experts.gate_up_proj": "expert_gate expert_up", "experts.down_proj": "expert_down"},
    norms_less_one=False,
    unused=_unused,
)
_GGUF_NAMES = gemma2.GGUF_NAMES.also(
    {
        "layer_output_scale": "scalar",
        "per_layer_token_embd": "layer_embedding",
        "per_layer_model_proj": "layer_projection",
        "per_layer_proj_norm": "layer_projection_norm",
        "post_norm": "extra_post_norm",
        "inp_gate": "input_gate",
        "proj": "input_output",
        "ffn_gate_inp.scale": "router_norm",
        "ffn_down_exps.scale": "expert_scales",
        "post_ffw_norm_1": "dense_post_norm",
        "pre_ffw_norm_2": "experts_norm",
        "post_ffw_norm_2": "experts_post_norm",
    },
    experts={f"ffn_{name}_exps": f"expert_{name}" for name in ("gate", "up", "down")}
    | {"ffn_gate_up_exps": "expert_gate expert_up"},
    unused=_unused,
)
_KEYS = PATTERN_KEYS | {
    "attention.key_length_swa": "head_dim_swa",
    "rope.dimension_count_swa": "rope_dims_swa",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts",
    "expert_used_count": "top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_GGUF = Gguf("gemma4", _KEYS, _GGUF_NAMES, _implied, omitted=lambda _: {"rope.freq_base_swa": 1e4})
register(Family("gemma4_text", _config, _DEFAULTS, _NAMES, _GGUF, "gemma4", _PER_LAYER))

_OWN = _DEFAULTS | {"sliding_window": 1024, "max_position_embeddings": 262_144}
_OWN |= {"hidden_size_per_layer_input": 0}
register(Family("gemma4_unified_text", _config, _OWN, _NAMES, None, "gemma4_unified", _PER_LAYER))
