"""The recurrent families' settings: as published files spell them, and those that are refused."""

import json
import math
from pathlib import Path

import pytest

from jaxllm.models.families import model_config
from tests.checkpoints.helpers import refused
from tests.families import hybrids
from tests.kernel_support import SHAPE

QWEN = json.loads((Path(__file__).parents[2] / "configs/models/qwen3.5-0.8b.json").read_text())
SMALL = SHAPE | {"num_hidden_layers": 2}
GRANITE = SMALL | hybrids.GRANITE_HYBRID | {"model_type": "granitemoehybrid"}
NEMOTRON = SMALL | hybrids.NEMOTRON | {"model_type": "nemotron_h", "hybrid_override_pattern": "M*-"}
LFM2 = SMALL | {"model_type": "lfm2"}


def test_the_shape_of_qwen_has_the_published_number_of_weights():
    assert sum(map(math.prod, model_config(QWEN).tensor_shapes().values())) == 752_393_024


@pytest.mark.parametrize(
    ("base", "older", "newer"),
    [
        (GRANITE, {"layer_types": ["mamba", "attention"]}, {}),
        (GRANITE, {"time_step_limit": [0.0, math.inf]}, {}),
        (NEMOTRON, {}, {"layers_block_type": ["linear_attention", "full_attention", "mlp"]}),
        (NEMOTRON, {"attention_head_dim": 32}, {"head_dim": 32}),
        (LFM2, {"full_attn_idxs": [1]}, {"layer_types": ["conv", "full_attention"]}),
        (LFM2, {"block_ff_dim": 999}, {"intermediate_size": 999}),
        (LFM2, {"tie_embedding": False}, {"tie_word_embeddings": False}),
    ],
)
def test_older_spellings_give_the_same_model(base, older, newer):
    assert model_config(base | older) == model_config(base | newer)


@pytest.mark.parametrize(
    ("base", "changes", "message"),
    [
        (QWEN, {"output_gate_type": "sigmoid"}, "output_gate_type must be silu"),
        (QWEN, {"linear_num_key_heads": 3}, "16 recurrent heads cannot share 3 groups"),
        (QWEN, {"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim is 0"),
        (QWEN, {"layer_types": [["conv"]] * 24}, r"layer type \['conv'\] is not supported"),
        (GRANITE, {"mamba_n_heads": 5}, "5 Mamba heads cannot share a width of 128"),
        (GRANITE, {"time_step_limit": [2, 1]}, "time_step_limit must be two numbers"),
        (GRANITE, {"position_embedding_type": "alibi"}, "'alibi' is not supported"),
        (NEMOTRON, {"hybrid_override_pattern": "M?"}, r"layer type '\?' is not supported"),
        (NEMOTRON, {"hybrid_override_pattern": ""}, "has 0 layers"),
        (NEMOTRON, {"sliding_window": 8}, "sliding_window"),
        (LFM2, {"block_ffn_dim_multiplier": 1e-9}, "MLP size is 0"),
    ],
)
def test_refusals(base, changes, message):
    with refused(message):
        model_config(base | changes)
