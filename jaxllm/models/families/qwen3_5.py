"""Qwen 3.5 and Qwen3-Next: the gated delta rule in most layers, and gated attention in the rest."""

from collections.abc import Container
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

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
from jaxllm.models.families.settings import Settings
from jaxllm.models.layers.delta import DeltaRule
from jaxllm.models.layers.kind import FeedForward
from jaxllm.models.layers.router import Router


def _config(settings: Settings, context: int | None) -> ModelConfig:
    gated = settings.flag("attn_output_gate", True)
    full = attention(settings, context, qk_norm=True, gated=gated, **biases(settings))
    mixers = {FULL: full, LINEAR: _delta_rule(settings)}
    if "layer_types" in settings:
        types = hybrid.layer_types(settings.items("layer_types", depth(settings)), *mixers)
    else:
        interval = settings.size("full_attention_interval", 4)
        types = [LINEAR if (index + 1) % interval else FULL for index in range(depth(settings))]
    return decoder(settings, [Layer(mixers[x], _ffn(settings, i)) for i, x in enumerate(types)])


def _delta_rule(settings: Settings) -> DeltaRule:
    for name in ("hidden_act", "output_gate_type"):
        hybrid.require_silu(settings, name)
    heads, key_heads = (settings.size(f"linear_num_{x}_heads") for x in ("value", "key"))
    hybrid.require_groups(heads, key_heads)
    return DeltaRule(
        heads,
        key_heads,
        key_dim=settings.size("linear_key_head_dim", most=hybrid.LARGEST_STATE),
        value_dim=settings.size("linear_value_head_dim"),
        width=settings.size("linear_conv_kernel_dim", most=hybrid.WIDEST_CONVOLUTION),
        tiled=settings.flag("linear_tiled_heads") and heads > key_heads,
    )


def _ffn(settings: Settings, index: int) -> FeedForward:
    def sized(name: str) -> Any:
        return mlp(Settings(settings.values | {"intermediate_size": settings.size(name)}))

    skipped = (index + 1) % settings.size("decoder_sparse_step", 1)
    if (
        not settings.values.get("num_experts")
        or skipped
        or index in settings.items("mlp_only_layers")
    ):
        return mlp(settings)
    router = Router(renormalize=settings.flag("norm_topk_prob", True))
    each, shared = sized("moe_intermediate_size"), sized("shared_expert_intermediate_size")
    return experts(settings, each, router=router, shared=shared, shared_gate=True)


def _by_key_head(rows: np.ndarray, sizes: list[int], layer: Layer) -> list[np.ndarray]:
    """Qwen3-Next fuses its projections one key head at a time. These are the parts, whole."""
    assert isinstance(layer.mixer, DeltaRule)
    grouped = rows.reshape(layer.mixer.key_heads, sum(sizes), rows.shape[-1])
    parts = np.split(grouped, np.cumsum(sizes[:-1]), axis=1)
    return [part.reshape(-1, rows.shape[-1]) for part in parts]


def _from_qkvz(wanted: slice, rows: np.ndarray, layer: Any) -> np.ndarray:
    keys, values = layer.mixer.key_dim, layer.mixer.value_dim * layer.mixer.heads
    sizes = [keys, keys, *[values // layer.mixer.key_heads] * 2]
    return np.concatenate(_by_key_head(rows, sizes, layer)[wanted])


def _from_ba(wanted: int, rows: np.ndarray, layer: Any) -> np.ndarray:
    return _by_key_head(rows, [layer.mixer.heads // layer.mixer.key_heads] * 2, layer)[wanted]


def _interleaved(qkvz: str, ba: str) -> tuple[dict[str, str], dict[Any, Rows]]:
    return {qkvz: "qkv output_gate", ba: "beta step"}, {
        (qkvz, "qkv"): Rows(partial(_from_qkvz, slice(3))),
        (qkvz, "output_gate"): Rows(partial(_from_qkvz, slice(3, 4))),
        (ba, "beta"): Rows(partial(_from_ba, 0)),
        (ba, "step"): Rows(partial(_from_ba, 1)),
    }


def _implied(tiled: bool, given: Settings, tensors: Container[str]) -> dict[str, Any]:
    main = hybrid.main_depth(given)
    given = Settings(given.values | main)
    tiled &= not hybrid.in_any_layer(given, tensors, "ssm_ba.weight")  # which only Qwen3-Next has
    return main | {
        "layer_types": hybrid.types_in_gguf(given, tensors, {"ssm_conv1d": LINEAR}),
        "linear_value_head_dim": given.size("linear_inner_size")
        // given.size("linear_num_value_heads"),
        "linear_tiled_heads": given.flag("linear_tiled_heads", tiled),
        "attention_bias": hybrid.in_any_layer(given, tensors, "attn_output.bias"),
        "mlp_only_layers": [i for i in range(depth(given)) if f"blk.{i}.ffn_up.weight" in tensors],
    }


def _in_gguf_head(name: str, config: ModelConfig) -> str | None:
    if not hybrid.past_the_layers(name, config):
        return None
    first = f"blk.{len(config.layers)}."
    return name.removeprefix(f"{first}nextn.").replace(first, "blk.0.")


_STATE, _CONVERSIONS = hybrid.state_names("linear_attn")
_FUSED, _UNFUSE = _interleaved("linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba")
_INPUTS = {"qkv": "qkv", "z": "output_gate", "b": "beta", "a": "step"}
_LINEARS = {**HUGGING_FACE.linears, "linear_attn.out_proj": "output"}
_NAMES = HUGGING_FACE.also(
    _STATE
    | {f"mlp.shared_expert.{name}_proj": f"shared_{name}" for name in ("gate", "up", "down")}
    | {"mlp.shared_expert_gate": "shared_router"}
    | {"pre_fc_norm_embedding": "token_norm", "pre_fc_norm_hidden": "hidden_norm", "fc": "join"},
    linears=_LINEARS | {f"linear_attn.in_proj_{name}": role for name, role in _INPUTS.items()},
    norms_less_one=True,
    convert=_CONVERSIONS | _UNFUSE | {"linear_attn.norm": UNCHANGED},
    mtp=lambda name, config: name.removeprefix("mtp.") if name.startswith("mtp.") else None,
)
_NEXT_NAMES = replace(_NAMES, linears=_LINEARS | _FUSED)

_GGUF_FUSED, _GGUF_UNFUSE = _interleaved("ssm_in", "ssm_ba")
_GGUF_NAMES = GGUF.also(
    hybrid.GGUF_STATE
    | hybrid.GGUF_SHARED_EXPERT
    | _GGUF_FUSED
    | {"attn_qkv": "qkv query key value", "attn_gate": "output_gate"}
    | {"attn_qkv_gate": "qkv output_gate", "ssm_beta_alpha": "beta step"}
    | {"ssm_beta": "beta", "ssm_alpha": "step", "ssm_dt": "step_bias"}
    | {"ffn_gate_inp_shexp": "shared_router"}
    | {"post_attention_norm": "mlp_norm", "shared_head_norm": "final_norm"}
    | {"enorm": "token_norm", "hnorm": "hidden_norm", "eh_proj": "join"},
    experts={**GGUF.experts, "ffn_gate_up_exps": "gate up"},
    convert=_GGUF_UNFUSE | hybrid.GGUF_CONVERSIONS,
    unused=lambda name, config: name.startswith("mtp.") or hybrid.past_the_layers(name, config),
    mtp=_in_gguf_head,
)
_KEYS = GGUF_KEYS | {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "ssm.inner_size": "linear_inner_size",
    "ssm.v_head_reordered": "linear_tiled_heads",
    "full_attention_interval": "full_attention_interval",
    "attention.recurrent_layers": "layer_types",
    "nextn_predict_layers": "num_nextn_predict_layers",
}
_MOE_KEYS = _KEYS | EXPERT_KEYS | {"expert_feed_forward_length": "moe_intermediate_size"}
_MOE_KEYS |= {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
_MOE_KEYS |= {"norm_top_k_prob": "norm_topk_prob"}

_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4}
_DEFAULTS |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_DEFAULTS |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}


def _register(model_type: str, architecture: str, keys: dict[str, str], **more: Any) -> None:
    # The converter puts Qwen 3.5's heads in another order. Quantized columns cannot be put back.
    gguf = Gguf(architecture, keys, _GGUF_NAMES, partial(_implied, architecture != "qwen3next"))
    per_layer = ("num_key_value_heads",)  # Ollama's files list a zero for each recurrent layer
    names = _NEXT_NAMES if model_type == "qwen3_next" else _NAMES
    register(Family(model_type, _config, _DEFAULTS, names, gguf, per_layer=per_layer, **more))


_register("qwen3_5_text", "qwen35", _KEYS, multimodal_type="qwen3_5")
_register("qwen3_5_moe_text", "qwen35moe", _MOE_KEYS, multimodal_type="qwen3_5_moe")
_register("qwen3_next", "qwen3next", _MOE_KEYS)
