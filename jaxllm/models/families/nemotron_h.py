"""Nemotron-H: each layer is one block, of Mamba-2, attention with no rope, an MLP or experts."""

from collections.abc import Container
from typing import Any

from jaxllm.errors import ModelError
from jaxllm.models.config import Layer, ModelConfig
from jaxllm.models.families import hybrid
from jaxllm.models.families.common import FULL, MOST_LAYERS, attention, decoder, mlp
from jaxllm.models.families.family import (
    GGUF,
    GGUF_KEYS,
    Family,
    Gguf,
    TensorNames,
    register,
)
from jaxllm.models.families.hybrid import LINEAR
from jaxllm.models.families.routing import ROUTING_KEYS, sigmoid_experts
from jaxllm.models.families.settings import Settings
from jaxllm.models.layers.experts import Experts
from jaxllm.models.layers.mlp import Mlp

_LETTERS = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}
# Other spellings that published configs use, each with the one that is read here.
_SYNONYMS = {
    "mamba_num_heads": "mamba_n_heads",
    "n_groups": "mamba_n_groups",
    "ssm_state_size": "mamba_d_state",
    "conv_kernel": "mamba_d_conv",
    "use_conv_bias": "mamba_conv_bias",
    "attention_head_dim": "head_dim",
}


def _config(given: Settings, context: int | None) -> ModelConfig:
    values = {ours: given.values[x] for x, ours in _SYNONYMS.items() if x in given} | given.values
    values["rms_norm_eps"] = given.number("layer_norm_epsilon", given.number("rms_norm_eps", 1e-5))
    values["time_step_limit"] = values.get("mamba_dt_limit", values.get("time_step_limit"))
    values["mamba_proj_bias"] = given.flag("use_bias")
    settings = Settings({"head_dim": 128} | values)
    if "sliding_window" in settings or settings.flag("attention_bias"):
        raise ModelError("Nemotron-H with a sliding_window or an attention_bias is not supported")

    types = settings.items("layers_block_type")
    types = types or [_LETTERS.get(x, x) for x in settings.text("hybrid_override_pattern")]
    if not 0 < len(types) <= MOST_LAYERS:
        raise ModelError(f"the model has {len(types)} layers, but must have 1 to {MOST_LAYERS}")
    types = hybrid.layer_types(types, *_LETTERS.values())
    return decoder(settings, [_layer(settings.layer(i), x, context) for i, x in enumerate(types)])


def _layer(settings: Settings, kind: str, context: int | None) -> Layer:
    if kind == FULL:
        return Layer(attention(settings, context, rope=None))
    if kind == LINEAR:
        hybrid.require_silu(settings, "mamba_hidden_act")
        inner = settings.size("mamba_n_heads") * settings.size("mamba_head_dim", 64)
        return Layer(hybrid.mamba(Settings({"mamba_d_inner": inner} | settings.values)))
    return Layer(ffn=_mlp(settings, "intermediate_size") if kind == "mlp" else _experts(settings))


def _mlp(settings: Settings, size: str) -> Mlp:
    sized = Settings(settings.values | {"intermediate_size": settings.size(size)})
    return mlp(sized, "mlp_hidden_act", gated=False, bias=settings.flag("mlp_bias"))


def _experts(settings: Settings) -> Experts:
    if settings.flag("mlp_bias"):
        raise ModelError("Nemotron-H's experts with an mlp_bias are not supported")
    shared = _mlp(settings, "moe_shared_expert_intermediate_size")
    latent = settings.size("moe_latent_size") if settings.values.get("moe_latent_size") else None
    each = _mlp(settings, "moe_intermediate_size")
    return sigmoid_experts(settings, each, shared=shared, latent=latent)


def _implied(given: Settings, tensors: Container[str]) -> dict[str, Any]:
    main = hybrid.main_depth(given)
    given = Settings(given.values | main)
    marks = {"ssm_in": LINEAR, "ffn_up": "mlp", "ffn_gate_inp": "moe"}
    return main | {
        "layers_block_type": hybrid.types_in_gguf(given, tensors, marks),
        "mamba_conv_bias": hybrid.in_any_layer(given, tensors, "ssm_conv1d.bias"),
        "mlp_bias": hybrid.in_any_layer(given, tensors, "ffn_up.bias"),
        "norm_topk_prob": given.flag("norm_topk_prob"),
    }


_STATE, _CONVERSIONS = hybrid.state_names("mixer")
_NAMES = TensorNames(
    layers="backbone.layers",
    linears={"mixer.o_proj": "output", "mixer.out_proj": "output", "mixer.down_proj": "down"}
    | {"mixer.q_proj": "query", "mixer.k_proj": "key", "mixer.v_proj": "value"}
    | {"mixer.in_proj": hybrid.MAMBA_INPUTS, "mixer.up_proj": "up"},
    others=_STATE
    | {"embeddings": "embedding", "embedding": "embedding", "lm_head": "head"}
    | {"norm": "attention_norm mlp_norm", "norm_f": "final_norm"}
    | {"mixer.gate": "router", "mixer.gate.e_score_correction_bias": "selection_bias"}
    | {f"mixer.shared_experts.{name}_proj": f"shared_{name}" for name in ("up", "down")}
    | {"mixer.fc1_latent_proj": "experts_in", "mixer.fc2_latent_proj": "experts_out"},
    experts={f"mixer.experts.{n}{x}_proj": x for n in ("{}.", "") for x in ("up", "down")},
    convert=_CONVERSIONS,
)
# The converter reorders the rows of Q and K alike, which without rope changes no score.
_GGUF_NAMES = GGUF.also(
    hybrid.GGUF_STATE
    | hybrid.GGUF_SHARED_EXPERT
    | {"attn_norm": "attention_norm mlp_norm", "ssm_in": hybrid.MAMBA_INPUTS}
    | {"exp_probs_b.bias": "selection_bias"}
    | {"ffn_latent_down": "experts_in", "ffn_latent_up": "experts_out"},
    convert=hybrid.GGUF_CONVERSIONS,
    unused=hybrid.past_the_layers,
)
_KEYS = (GGUF_KEYS | ROUTING_KEYS | hybrid.MAMBA_KEYS) | {
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "nextn_predict_layers": "num_nextn_predict_layers",
    "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
    "moe_latent_size": "moe_latent_size",
}
_SIZES = "intermediate_size", "moe_intermediate_size"
_PER_LAYER = *_SIZES, "num_key_value_heads", "num_experts_per_tok"
_DEFAULTS = {"mlp_hidden_act": "relu2", "n_groups": 8, "ssm_state_size": 128, "conv_kernel": 4}

for _name in ("nemotron_h", "nemotron_h_moe"):  # only GGUF tells them apart
    _gguf = Gguf(_name, _KEYS, _GGUF_NAMES, _implied)
    register(Family(_name, _config, _DEFAULTS, _NAMES, _gguf, per_layer=_PER_LAYER))
