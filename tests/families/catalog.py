"""The tiny models of the newer families. An entry here puts one through all of this folder's tests.

`tiny(name)` and `load(name)` give them to any other test.
"""

from dataclasses import dataclass, field

import pytest

from tests.families import hybrids


@dataclass(frozen=True)
class Tiny:
    """`gguf` is None if the converter does not know the model."""

    model_type: str
    settings: dict  # for transformers' config, on top of the shape in `tiny_models`
    towers: dict | None = None  # the rest of a multimodal config, of which `settings` is the text
    gguf: dict | None = field(default_factory=dict)  # more settings for llama.cpp's converter
    exact: bool = False  # it has a kind of layer, or a use of one, that no other exact entry has
    always: tuple = ()  # of "reference" and "chunks", the tests that are not sweeps


def names(test=None, where=lambda tiny: True):
    return [
        pytest.param(name, marks=() if test in tiny.always else pytest.mark.sweep)
        for name, tiny in CATALOG.items()
        if where(tiny)
    ]


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_MINISTRAL = {
    "rope_parameters": _YARN
    | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 1, "head_dim": 16}

_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 8,
    "global_head_dim": 32,
    "pad_token_id": 0,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}
_SHARING = {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_PER_LAYER_INPUTS = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 320}
_ONE_MATRIX = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}

_LATENT = {"kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 24}
_LATENT |= {"num_key_value_heads": 4, "moe_intermediate_size": 32, "num_experts_per_tok": 3}
_LATENT |= {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "q_lora_rank": 32}
_OSS = {"sliding_window": 8, "num_local_experts": 8, "num_experts_per_tok": 3}
_SIGMOID = {"scoring_func": "sigmoid", "first_k_dense_replace": 1}

CATALOG = {
    "deepseek-v3": Tiny(
        "deepseek_v3",
        _LATENT
        | {"first_k_dense_replace": 1, "n_shared_experts": 2}
        | {"rope_parameters": _YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0}},
        gguf=_SIGMOID,
        exact=True,
        always=("reference", "chunks"),
    ),
    "deepseek-v3-direct": Tiny(
        "deepseek_v3",
        _LATENT
        | {"first_k_dense_replace": 0, "q_lora_rank": None, "rope_interleave": False}
        | {"num_attention_heads": 6, "num_key_value_heads": 6, "attention_bias": True}
        | {"norm_topk_prob": False},
        gguf=None,
        exact=True,
    ),
    "glm4-moe-lite": Tiny(
        "glm4_moe_lite",
        _LATENT | {"n_group": 1, "topk_group": 1},
        gguf=_SIGMOID,
        always=("reference",),
    ),
    "gemma4": Tiny(
        "gemma4_text",
        _GEMMA4 | _SHARING | _PER_LAYER_INPUTS,
        exact=True,
        always=("reference", "chunks"),
    ),
    "gemma4-moe": Tiny(
        "gemma4_text",
        _GEMMA4 | _ONE_MATRIX | _EXPERTS | {"moe_intermediate_size": 32},
        exact=True,
        always=("reference",),
    ),
    "gemma4-vision": Tiny(
        "gemma4",
        _GEMMA4 | _SHARING | _PER_LAYER_INPUTS | {"head_dim": 256, "global_head_dim": 512},
        towers={"vision_config": _VISION | {"num_key_value_heads": 1}},
    ),
    "gemma4-unified": Tiny("gemma4_unified_text", _GEMMA4 | _ONE_MATRIX, gguf=None),
    "gemma4-unified-nested": Tiny("gemma4_unified", _GEMMA4 | _ONE_MATRIX | _SHARING, towers={}),
    "gpt-neox": Tiny(
        "gpt_neox",
        {"num_key_value_heads": 4},
        gguf={"rotary_pct": 0.25},
        exact=True,
        always=("reference",),
    ),
    "gpt-neox-serial": Tiny(
        "gpt_neox",
        {"num_key_value_heads": 4, "use_parallel_residual": False},
        gguf={"rotary_pct": 0.25},
    ),
    "qwen3.5": Tiny("qwen3_5_text", hybrids.QWEN, exact=True, always=("reference",)),
    "qwen3.5-moe": Tiny("qwen3_5_moe_text", hybrids.QWEN | hybrids.QWEN_EXPERTS),
    "qwen3.5-vision": Tiny("qwen3_5", hybrids.QWEN, {"vision_config": hybrids.QWEN_VISION}),
    "qwen3.5-moe-vision": Tiny(
        "qwen3_5_moe",
        hybrids.QWEN | hybrids.QWEN_EXPERTS | hybrids.QWEN_PADDED,
        {"vision_config": hybrids.QWEN_VISION},
        gguf=None,
    ),
    "qwen3-next": Tiny("qwen3_next", hybrids.QWEN_NEXT),
    "granite": Tiny("granite", hybrids.GRANITE),
    "granite4": Tiny(
        "granitemoehybrid",
        hybrids.GRANITE_HYBRID | hybrids.GRANITE_DENSE,
        always=("reference",),
    ),
    "granite4-moe": Tiny(
        "granitemoehybrid",
        hybrids.GRANITE_HYBRID | hybrids.GRANITE_EXPERTS,
    ),
    "granite4-biased": Tiny(
        "granitemoehybrid",
        hybrids.GRANITE_HYBRID | hybrids.GRANITE_DENSE | hybrids.GRANITE_BIASED,
        gguf=None,
    ),
    "nemotron-h": Tiny(
        "nemotron_h",
        hybrids.NEMOTRON | {"hybrid_override_pattern": "M*-"},
        gguf=hybrids.NEMOTRON_PUBLISHED,
        exact=True,
        always=("reference",),
    ),
    "nemotron-h-moe": Tiny("nemotron_h", hybrids.NEMOTRON | hybrids.NEMOTRON_EXPERTS),
    "lfm2": Tiny("lfm2", hybrids.LFM2, exact=True, always=("reference",)),
    "lfm2-biased": Tiny("lfm2", hybrids.LFM2 | {"conv_bias": True, "conv_L_cache": 4}, gguf=None),
    "gpt-oss": Tiny(
        "gpt_oss",
        _OSS
        | {"swiglu_limit": 1.0, "rope_parameters": _YARN | {"rope_theta": 1e4, "truncate": False}},
        gguf=None,
        exact=True,
        always=("reference",),
    ),
    # GGUF has no key for the limit, and llama.cpp truncates whatever the file says.
    "gpt-oss-truncated": Tiny(
        "gpt_oss", _OSS | {"rope_parameters": _YARN | {"rope_theta": 1e4, "truncate": True}}
    ),
    "olmo2": Tiny("olmo2", {}),
    "olmo3": Tiny(
        "olmo3",
        {
            "sliding_window": 8,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "full_attention": _YARN | {"rope_theta": 1e4, "attention_factor": 1.1386294},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            },
        },
        exact=True,
        always=("reference",),
    ),
    "ministral3": Tiny("ministral3", _MINISTRAL, exact=True, always=("reference",)),
    "ministral3-vision": Tiny(
        "mistral3",
        _MINISTRAL | {"model_type": "ministral3", "tie_word_embeddings": True},
        towers={"vision_config": _VISION | {"model_type": "pixtral"}},
    ),
}
