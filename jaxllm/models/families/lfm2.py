"""LFM2: a gated convolution in most layers, and attention in the rest."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from jaxllm.models.config import Layer, ModelConfig
from jaxllm.models.families import hybrid
from jaxllm.models.families.common import FULL, attention, decoder, depth
from jaxllm.models.families.family import GGUF, GGUF_KEYS, Family, Gguf, TensorNames, register
from jaxllm.models.families.settings import Settings
from jaxllm.models.layers.conv import GatedConvolution
from jaxllm.models.layers.mlp import Mlp


def _config(settings: Settings, context: int | None) -> ModelConfig:
    width = settings.size("conv_L_cache", 3, most=hybrid.WIDEST_CONVOLUTION)
    convolution = GatedConvolution(settings.size("hidden_size"), width, settings.flag("conv_bias"))
    mixers = {FULL: attention(settings, context, qk_norm=True), "conv": convolution}
    types = [FULL] * depth(settings)
    if "layer_types" in settings:
        types = hybrid.layer_types(settings.items("layer_types", depth(settings)), *mixers)
    elif "full_attn_idxs" in settings:
        types = [
            FULL if i in settings.items("full_attn_idxs") else "conv" for i in range(len(types))
        ]
    config = decoder(settings, [Layer(mixers[kind], Mlp(_mlp_size(settings))) for kind in types])
    tied = settings.flag("tie_embedding", settings.flag("tie_word_embeddings", True))
    return replace(config, tied=tied, norm_eps=settings.number("norm_eps", 1e-5))


def _mlp_size(settings: Settings) -> int:
    size = settings.size("block_ff_dim" if "block_ff_dim" in settings else "intermediate_size")
    if not settings.flag("block_auto_adjust_ff_dim", True):
        return size
    size = 2 * size // 3
    if "block_ffn_dim_multiplier" in settings:
        settings.number("block_ffn_dim_multiplier")  # checks it, but rounds it to 32 bits
        size = int(settings.values["block_ffn_dim_multiplier"] * size)
        size += -size % settings.size("block_multiple_of", 256)
    return Settings({"MLP size": size}).size("MLP size")


def _implied(given: Settings, tensors: Container[str]) -> dict[str, Any]:
    return {
        "layer_types": hybrid.types_in_gguf(given, tensors, {"shortconv.conv": "conv"}),
        "conv_bias": hybrid.in_any_layer(given, tensors, "shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


_INPUTS = "input_gate output_gate input"
_NAMES = TensorNames(
    layers="model.layers",
    linears={"self_attn.out_proj": "output", "conv.out_proj": "output", "conv.in_proj": _INPUTS}
    | {"self_attn.q_proj": "query", "self_attn.k_proj": "key", "self_attn.v_proj": "value"}
    | {"feed_forward.w1": "gate", "feed_forward.w3": "up", "feed_forward.w2": "down"},
    others={"embed_tokens": "embedding", "embedding_norm": "final_norm", "lm_head": "head"}
    | {"operator_norm": "attention_norm", "ffn_norm": "mlp_norm", "conv.conv": "convolution"}
    | {"self_attn.q_layernorm": "query_norm", "self_attn.k_layernorm": "key_norm"},
    convert={"conv.conv": hybrid.TAPS},
)
_GGUF_NAMES = GGUF.also(
    {"shortconv.in_proj": _INPUTS, "shortconv.conv": "convolution", "shortconv.out_proj": "output"}
    | {"token_embd_norm": "final_norm"},
    convert={"shortconv.conv": hybrid.TAPS},
)
_KEYS = GGUF_KEYS | {"attention.layer_norm_rms_epsilon": "norm_eps"}
_GGUF = Gguf("lfm2", _KEYS | {"shortconv.l_cache": "conv_L_cache"}, _GGUF_NAMES, _implied)
_DEFAULTS = {"rope_theta": 1e6, "num_key_value_heads": 8, "block_ffn_dim_multiplier": 1.0}

register(Family("lfm2", _config, _DEFAULTS, _NAMES, _GGUF, per_layer=("num_key_value_heads",)))
