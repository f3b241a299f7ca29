"""Qwen 3, which normalizes each head of Q and K, and Qwen3-MoE, which adds experts."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from jaxllm.models.config import Layer, ModelConfig
from jaxllm.models.families.common import attentions, biases, decoder, depth, experts, mlp
from jaxllm.models.families.family import EXPERT_KEYS, GGUF_KEYS, Family, Gguf, register
from jaxllm.models.families.qwen2 import DEFAULTS, slides
from jaxllm.models.families.settings import Settings
from jaxllm.models.layers.router import Router


def _config(settings: Settings, context: int | None) -> ModelConfig:
    mixers = attentions(settings, context, slides(settings), qk_norm=True, **biases(settings))
    return decoder(settings, [Layer(mixer, mlp(settings)) for mixer in mixers])


def _moe(settings: Settings, context: int | None) -> ModelConfig:
    config = _config(Settings(settings.values | {"max_window_layers": 0}), context)
    dense = mlp(settings)
    each = replace(dense, size=settings.size("moe_intermediate_size"))
    sparse = experts(settings, each, router=Router(renormalize=settings.flag("norm_topk_prob")))
    step, plain = settings.size("decoder_sparse_step", 1), settings.items("mlp_only_layers")
    layers = tuple(
        layer if index in plain or (index + 1) % step else replace(layer, ffn=sparse)
        for index, layer in enumerate(config.layers)
    )
    unused = tuple(ffn for ffn in (dense, sparse) if all(x.ffn != ffn for x in layers))
    return replace(config, layers=layers, unused=unused)


def _implied(given: Settings, tensors: Container[str]) -> dict[str, Any]:
    dense = [index for index in range(depth(given)) if f"blk.{index}.ffn_up.weight" in tensors]
    return {"mlp_only_layers": dense, "norm_topk_prob": True}


register(Family("qwen3", _config, DEFAULTS | {"head_dim": 128}, gguf=Gguf("qwen3")))

_KEYS = GGUF_KEYS | EXPERT_KEYS | {"expert_feed_forward_length": "moe_intermediate_size"}
register(Family("qwen3_moe", _moe, DEFAULTS, gguf=Gguf("qwen3moe", _KEYS, implied=_implied)))
