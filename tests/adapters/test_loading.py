"""Adapters that PEFT saved, against PEFT."""

import shutil

import numpy as np
import pytest
import safetensors.numpy

import jaxllm
from jaxllm.checkpoints import open_checkpoint, peft, with_adapter
from jaxllm.errors import CacheFileError
from tests.adapters.conftest import reference_logits, save_adapter
from tests.checkpoints.gguf_writer import write_gguf
from tests.checkpoints.helpers import edit_json, refused
from tests.checkpoints.test_fuzz import damage_json, fuzz_file
from tests.equality import assert_equal
from tests.support import random_tokens

TOKENS = random_tokens(14)
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def logits(llm):
    cache = llm.model.new_cache(cache_type="f32")
    return jaxllm.prefill(llm.model, cache, TOKENS, all_logits=True)[1].logits


@pytest.mark.parametrize(
    ("name", "backend"), [("llama", "auto"), ("gpt2", "xla"), ("phi3", "auto")]
)
def test_logits_are_pefts(load, adapted, name, backend):
    reference, folder = adapted(name)
    expected = reference_logits(reference, TOKENS)
    with reference.disable_adapter():
        assert np.abs(reference_logits(reference, TOKENS) - expected).max() > 0.1
    actual = logits(load(name, lora=folder, backend=backend))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3)


def test_a_gguf_base_takes_the_same_adapter(load, tiny, adapted, tmp_path):
    gguf = write_gguf(tiny(), tmp_path / "model.gguf", "f32")
    folder = adapted()[1]
    llm = jaxllm.load(gguf, context=64, lora=folder / peft.WEIGHTS)
    assert_equal(logits(llm), logits(load(lora=folder)))


def test_a_quantized_base_is_adapted_and_stays_exact(load, adapted):
    reference, folder = adapted()
    llm = load(lora=folder, quantize="q8_0")
    cache = llm.model.new_cache(cache_type="f32")
    cache, _ = jaxllm.prefill(llm.model, cache, TOKENS[:7], all_logits=True)
    _, rest = jaxllm.prefill(llm.model, cache, TOKENS[7:], all_logits=True)
    assert_equal(rest.logits, logits(llm)[7:])
    np.testing.assert_allclose(logits(llm), reference_logits(reference, TOKENS), rtol=0, atol=0.3)


def test_a_prompt_cache_belongs_to_its_adapter(load, adapted, tmp_path):
    stronger = shutil.copytree(adapted()[1], tmp_path / "stronger")
    edit_json(stronger / peft.CONFIG, lora_alpha=4)
    plain, *others = load(), load(lora=adapted()[1]), load(lora=stronger)
    assert len({llm.fingerprint for llm in (plain, *others)}) == 3
    plain.generate([TOKENS], max_tokens=1, prompt_cache=tmp_path / "cache")
    before = (tmp_path / "cache").read_bytes()
    with refused("another model", CacheFileError):
        others[0].generate([TOKENS], max_tokens=1, prompt_cache=tmp_path / "cache")
    assert (tmp_path / "cache").read_bytes() == before


@pytest.fixture
def folder(adapted, tmp_path):
    return shutil.copytree(adapted()[1], tmp_path / "adapter")


@pytest.fixture
def read(tiny):
    return lambda folder, name="llama": with_adapter(open_checkpoint(tiny(name)), folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_dora": True}, "lacks the tensor .*lora_magnitude_vector"),
        ({"trainable_token_indices": [4]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [4]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"some_later_variant": {"on": 1}}, "some_later_variant"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"r": 6}, "must be floats of shape"),
        ({"r": "5"}, "r must be a whole number"),
        ({"lora_alpha": float("nan")}, "lora_alpha must be"),
        ({"use_rslora": "false"}, "true or false"),
        ({"alpha_pattern": {"(.*)*x": 1}}, "too many groups or repeats"),
        ({"alpha_pattern": {"[": 1}}, "not valid"),
    ],
)
def test_settings_that_are_refused(read, folder, change, cause):
    edit_json(folder / peft.CONFIG, **change)
    with refused(cause):
        read(folder)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        (f"{QUERY}.lora_B.weight", None, "lacks the tensor .*lora_B"),
        (f"{QUERY}.lora_A.weight", np.full((5, 64), np.nan, np.float32), "NaN"),
        (f"{QUERY}.lora_A.weight", np.zeros((5, 32), np.float32), "does not fit"),
        (f"{QUERY}.base_layer.bias", np.zeros(64), "q_proj.bias', that .* not account"),
        (f"{QUERY.replace('0', '2')}.lora_A.weight", np.zeros(1), "has no model.layers.2"),
        (f"{QUERY}.lora_B.bias", np.zeros(64), "lora_B.bias', that .* not account"),
        ("base_model.model.score.weight", np.zeros(1), "score.weight"),
        (
            "base_model.model.lm_head.weight",
            np.zeros((321, 64), "f4"),
            "embedding.weight has shape",
        ),
    ],
)
def test_tensors_that_are_refused(read, folder, name, value, cause):
    tensors = safetensors.numpy.load((folder / peft.WEIGHTS).read_bytes()) | {name: value}
    kept = {name: value for name, value in tensors.items() if value is not None}
    safetensors.numpy.save_file(kept, folder / peft.WEIGHTS)
    with refused(cause):
        read(folder)


def test_folders_that_are_refused(read, folder, tiny):
    with refused("does not fit"):
        read(folder, "gpt2")
    with refused("does not exist"):
        read(folder / "typo")
    with refused("is a file"):
        read(tiny() / "config.json")
    with refused("has no adapter_config.json"):
        read(tiny())
    (folder / peft.WEIGHTS).unlink()
    with refused("has no adapter_model.safetensors"):
        read(folder)


@pytest.mark.sweep
def test_damaged_settings_are_read_or_refused(tiny, tmp_path):
    save_adapter(tiny("mixtral"), tmp_path, modules_to_save=["embed_tokens"])
    base = open_checkpoint(tiny("mixtral"))
    fuzz_file(tmp_path / peft.CONFIG, damage_json, lambda: with_adapter(base, tmp_path))
