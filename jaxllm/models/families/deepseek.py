"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, sigmoid routing and a shared expert."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

import numpy as np

from jaxllm.errors import ModelError
from jaxllm.models.config import Layer, ModelConfig
from jaxllm.models.families import common
from jaxllm.models.families.conversions import Conversion, Rows, Values
from jaxllm.models.families.family import GGUF, GGUF_KEYS, HUGGING_FACE, Family, Gguf, register
from jaxllm.models.families.hybrid import GGUF_SHARED_EXPERT, in_any_layer, main_depth
from jaxllm.models.families.rope_scaling import yarn_gain
from jaxllm.models.families.routing import ROUTING_KEYS, sigmoid_experts
from jaxllm.models.families.settings import Settings, to_float32
from jaxllm.models.layers.experts import Experts
from jaxllm.models.layers.latent import LatentAttention

_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def _config(settings: Settings, context: int | None) -> ModelConfig:
    for name, only in _FIXED.items():
        if (value := settings.values.get(name, only)) != only:
            raise ModelError(f"the model's {name} is {value!r}, but only {only!r} is supported")
    depth, leading = common.depth(settings), settings.count("first_k_dense_replace")
    types = ["dense" if index < leading else "sparse" for index in range(depth)]
    if "mlp_layer_types" in settings:
        types = settings.items("mlp_layer_types", depth)
    if unknown := [kind for kind in types if kind not in ("dense", "sparse")]:
        raise ModelError(f"the layer type {unknown[0]!r} is not supported")
    mixer = _attention(settings, context)
    ffns = (common.mlp(settings) if kind == "dense" else _experts(settings) for kind in types)
    return common.decoder(settings, [Layer(mixer, ffn) for ffn in ffns])


def _attention(settings: Settings, context: int | None) -> LatentAttention:
    def size(name: str) -> int:
        return settings.size(name, most=common.LARGEST_HEAD)

    rope = common.rope(Settings(settings.values | {"head_dim": size("qk_rope_head_dim")}), context)
    if rope.dims != size("qk_rope_head_dim"):
        raise ModelError("latent attention cannot take a partial_rotary_factor")
    scale = (size("qk_nope_head_dim") + rope.dims) ** -0.5
    scaling = settings.section("rope_scaling" if "rope_scaling" in settings else "rope_parameters")
    if scaling.values.get("mscale_all_dim"):
        scale *= yarn_gain(scaling.number("factor"), scaling.number("mscale_all_dim")) ** 2
    return LatentAttention(
        heads=settings.size("num_attention_heads"),
        rank=size("kv_lora_rank"),
        query_rank=settings.count("q_lora_rank") or None,
        key_dim=size("qk_nope_head_dim"),
        value_dim=size("v_head_dim"),
        scale=to_float32(scale),
        rope=rope,
        interleaved=settings.flag("rope_interleave"),
        bias=settings.flag("attention_bias"),
    )


def _experts(settings: Settings) -> Experts:
    each = replace(common.mlp(settings), size=settings.size("moe_intermediate_size"))
    shared = settings.count("n_shared_experts") * each.size
    return sigmoid_experts(settings, each, shared=replace(each, size=shared) if shared else None)


def _heads(rows: np.ndarray, layer: Any) -> list[np.ndarray]:
    """Of the matrix that expands a latent: each head's rows of keys, and of values."""
    mixer = layer.mixer
    return np.split(rows.reshape(mixer.heads, -1, rows.shape[-1]), [mixer.key_dim], axis=1)


def _absorbing(entry: str) -> dict[str | tuple[str, str], Conversion]:
    keys = Values(lambda rows, layer: _heads(rows, layer)[0].mT, widens=True)
    values = Rows(lambda rows, layer: _heads(rows, layer)[1])
    return {(entry, "absorbed_keys"): keys, (entry, "absorbed_values"): values}


def _implied(given: Settings, tensors: Container[str]) -> dict[str, Any]:
    """GGUF leaves out what is off. Older files have the heads' sizes under the plain keys."""
    rope_dims, rope = given.size("head_dim"), given.section("rope_scaling").values
    if given.values.get("log_multiplier"):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * given.number("log_multiplier"))
    # Early GLM files do not name their gating function, but only a sigmoid router has a bias.
    gating = given.count("gating") or 1 + in_any_layer(given, tensors, "exp_probs_b.bias")
    off = {"q_lora_rank": None, "first_k_dense_replace": 0, "n_shared_experts": 0}
    off |= {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "routed_scaling_factor": 1}
    return {name: given.values.get(name) or value for name, value in off.items()} | {
        **main_depth(given),
        "qk_rope_head_dim": rope_dims,
        "qk_nope_head_dim": given.size("key_length_mla", given.size("key_length")) - rope_dims,
        "v_head_dim": given.size("value_length_mla", given.size("value_length")),
        "scoring_func": {1: "softmax", 2: "sigmoid"}.get(gating, gating),
        "rope_scaling": rope,
    }


_NAMES = HUGGING_FACE.also(
    {
        "self_attn.q_a_layernorm": "query_norm",
        "self_attn.kv_a_layernorm": "latent_norm",
        "self_attn.kv_b_proj": "absorbed_keys absorbed_values",
        "mlp.gate.e_score_correction_bias": "selection_bias",
        **{f"mlp.shared_experts.{x}_proj": f"shared_{x}" for x in ("gate", "up", "down")},
    },
    linears={
        **HUGGING_FACE.linears,
        "self_attn.q_a_proj": "query_down",
        "self_attn.q_b_proj": "query_up",
        "self_attn.kv_a_proj_with_mqa": "latent",
    },
    convert=_absorbing("self_attn.kv_b_proj"),
    unused=lambda name, config: name.startswith(f"layers.{len(config.layers)}."),  # multi-token
)
_GGUF_NAMES = GGUF.also(
    {
        "attn_q_a": "query_down",
        "attn_q_a_norm": "query_norm",
        "attn_q_b": "query_up",
        "attn_kv_a_mqa": "latent",
        "attn_kv_a_norm": "latent_norm",
        "attn_k_b": "absorbed_keys",
        "attn_v_b": "absorbed_values",
        "attn_kv_b": "absorbed_keys absorbed_values",
        "exp_probs_b.bias": "selection_bias",
        **GGUF_SHARED_EXPERT,
    },
    experts={**GGUF.experts, "ffn_gate_up_exps": "gate up"},
    convert=_absorbing("attn_kv_b"),
    # Some files hold both layouts.
    unused=lambda name, config: name.startswith(f"blk.{len(config.layers)}.") or "_kv_b." in name,
)
_KEYS = (GGUF_KEYS | ROUTING_KEYS) | {
    **{f"attention.{x}": x for x in ("q_lora_rank", "kv_lora_rank", "key_length", "value_length")},
    **{f"attention.{x}": x for x in ("key_length_mla", "value_length_mla")},
    "rope.dimension_count": "head_dim",
    "rope.scaling.yarn_log_multiplier": "log_multiplier",
    "leading_dense_block_count": "first_k_dense_replace",
    "nextn_predict_layers": "num_nextn_predict_layers",
    "expert_gating_func": "gating",
}

_BOTH = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "rope_interleave": True}
_BOTH |= {"n_shared_experts": 1, "norm_topk_prob": True}
_V3 = {
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}
_GLM = {
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.8,
    "rms_norm_eps": 1e-5,
}

_GGUF = Gguf("deepseek2", _KEYS, _GGUF_NAMES, _implied)
register(Family("deepseek_v3", _config, _BOTH | _V3, _NAMES, _GGUF))
register(Family("glm4_moe_lite", _config, _BOTH | _GLM, _NAMES))
