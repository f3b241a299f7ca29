import json

import numpy as np
import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from jaxllm.models.families import model_config
from tests import tiny_models
from tests.checkpoints.helpers import refused

ORIGINAL = "original_max_position_embeddings"


@pytest.fixture
def settings_of(saved):
    return lambda name: json.loads((saved(name) / "config.json").read_text())


@pytest.mark.parametrize("name", [name for name in tiny_models.NAMES if name != "gpt2"])
def test_the_spelling_of_transformers_4_means_the_same(settings_of, name):
    modern = settings_of(name)
    old = {k: v for k, v in modern.items() if k not in ("rope_parameters", "layer_types")}
    rope = dict(modern["rope_parameters"].get("full_attention", modern["rope_parameters"]))
    old["rope_theta"], kind = rope.pop("rope_theta"), rope.pop("rope_type")
    old["partial_rotary_factor"] = rope.pop("partial_rotary_factor", None)
    old["rope_scaling"] = None if kind == "default" else {"type": kind, **rope}
    assert model_config(old) == model_config(modern)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 2.5},
        {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "beta_fast": 16.0, "beta_slow": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "attention_factor": 0.9, "truncate": False},
        {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.7},
    ],
)
def test_frequencies_are_those_of_transformers(rope):
    original = {} if rope["rope_type"] == "linear" else {ORIGINAL: 8192}
    config = transformers.LlamaConfig(
        max_position_embeddings=32768, rope_parameters=rope | original | {"rope_theta": 5e5}
    )
    expected, magnitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    actual = model_config(config.to_dict()).layers[0].mixer.rope
    frequencies = actual.theta ** -(np.arange(64) / 64) / actual.divisors
    np.testing.assert_allclose(frequencies, expected, rtol=2e-6)
    assert actual.magnitude == np.float32(magnitude)


@pytest.mark.parametrize(("context", "last"), [(64, 1.5), (65, 4.0), (None, 4.0)])
def test_the_context_picks_longropes_factors(settings_of, context, last):
    assert (
        model_config(settings_of("phi3-longrope"), context).layers[0].mixer.rope.divisors[-1]
        == last
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "t5"}, "unsupported architecture 't5'"),
        ({"model_type": None}, "lack model_type"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "unknown rope type 'spiral'"),
        ({"rope_scaling": {"type": "spiral"}}, "unknown rope type 'spiral'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "cannot be exact"),
        ({"rope_parameters": {"alpha": 1000.0}}, "alpha"),
        ({"rope_parameters": {"rope_type": "linear"}}, "lack factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"hidden_act": "relu"}, "activation 'relu'"),
        ({"model_type": "mistral", "layer_types": ["conv"] * 2}, "layer type 'conv'"),
        ({"num_key_value_heads": 3}, "cannot share"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"hidden_size": -1}, "hidden_size is -1"),
        ({"vocab_size": "many"}, "vocab_size is 'many'"),
        ({"head_dim": 15}, "in pairs"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
    ],
)
def test_what_is_not_understood_is_refused(settings_of, change, message):
    with refused(message):
        model_config(settings_of("llama") | change)
