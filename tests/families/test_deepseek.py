"""Latent attention's cache, and the forms in which DeepSeek-V3 and GLM-4.7-Flash are published."""

import json
import math
import shutil

import gguf
import numpy as np
import pytest
import safetensors.numpy

import jaxllm
from jaxllm import kv
from jaxllm.checkpoints import open_checkpoint
from jaxllm.models.families import model_config
from tests.checkpoints.gguf_writer import finish
from tests.checkpoints.helpers import assert_same_model, refused
from tests.checkpoints.test_families import logits
from tests.core.test_exactness import in_chunks
from tests.equality import assert_equal
from tests.support import random_tokens

TEXT = random_tokens(32)
Q8_0 = gguf.GGMLQuantizationType.Q8_0


@pytest.fixture(scope="module")
def model(load):
    return load("deepseek-v3").model


def test_the_cache_holds_one_latent_and_rope_key_for_each_token_and_layer(model):
    cache = model.new_cache(cells=64, cache_type="f16")
    assert sum(pool.nbytes for pool in cache.keys + cache.values) == 2 * 64 * (32 + 16) * 2


@pytest.mark.sweep
def test_a_shift_of_all_positions_leaves_the_logits_nearly_as_they_were(model):
    cache, _ = jaxllm.prefill(model, model.new_cache(cache_type="f32"), TEXT[:16])
    results = [
        in_chunks(model, kv.shift(cache, 0, start, None, delta), TEXT[16:], [16])
        for start, delta in [(0, 0), (0, 30), (8, 30)]
    ]
    np.testing.assert_allclose(results[1], results[0], atol=1e-3)
    assert np.abs(results[2] - results[0]).max() > 0.1


@pytest.mark.sweep
@pytest.mark.parametrize("cache_type", ["bf16", "q8_0"])
def test_every_type_of_cache_is_close_and_exact(model, cache_type):
    def run(cache_type, size):
        return in_chunks(model, model.new_cache(cache_type=cache_type), TEXT, [size])

    assert_equal(run(cache_type, 1), run(cache_type, 16))
    assert np.median(np.abs(run(cache_type, 16) - run("f32", 16))) < 0.02


def test_the_multi_token_layer_is_passed_over_but_no_other(tiny, tmp_path):
    folder = shutil.copytree(tiny("glm4-moe-lite"), tmp_path / "model")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")

    def opened_with(layer):
        extra = {f"model.layers.{layer}.eh_proj.weight": np.zeros((64, 128), np.float32)}
        safetensors.numpy.save_file(tensors | extra, folder / "model.safetensors")
        return open_checkpoint(folder)

    assert_same_model(opened_with(2), open_checkpoint(tiny("glm4-moe-lite")))
    with refused("do not account for"):
        opened_with(3)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ({"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ({"mlp_layer_types": ["dense", "hash"]}, "layer type 'hash'"),
        ({"n_group": 3}, "2 of 3 equal groups"),
        ({"n_group": 8, "topk_group": 1}, "3 of 16 experts cannot be chosen"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
)
def test_settings_that_are_refused(tiny, changes, cause):
    settings = json.loads((tiny("deepseek-v3") / "config.json").read_text())
    with refused(cause):
        model_config(settings | changes)


@pytest.mark.parametrize(
    ("model_type", "billions"),
    [("deepseek_v3", 671.0), ("glm4_moe_lite", 29.9), ("gpt_oss", 116.8)],
)
def test_the_published_shapes_have_their_published_sizes(model_type, billions):
    import transformers

    config = model_config(transformers.AutoConfig.for_model(model_type).to_dict())
    assert round(sum(map(math.prod, config.tensor_shapes().values())) / 1e9, 1) == billions


def rewritten(source, path, keys, tensors):
    """A deepseek2 file with other whole numbers and more tensors. None drops one."""
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(path, "deepseek2")
    keys = {f"deepseek2.{key}": value for key, value in keys.items()}
    for key, field in reader.fields.items():
        if key not in keys and not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in keys.items():
        if value is not None:
            writer.add_uint32(key, value)
    for name, data in ({x.name: x.data for x in reader.tensors} | tensors).items():
        if data is not None:
            writer.add_tensor(name, data, raw_dtype=Q8_0 if data.dtype == np.uint8 else None)
    finish(writer)
    return path


@pytest.mark.sweep
@pytest.mark.parametrize("quantized", [False, True])
def test_gguf_in_its_older_layout_keeps_every_value(tiny, as_gguf, tmp_path, quantized):
    stored = safetensors.numpy.load_file(tiny("deepseek-v3") / "model.safetensors")
    tensors = {}
    for layer in range(2):
        rows = stored[f"model.layers.{layer}.self_attn.kv_b_proj.weight"]
        rows = gguf.quantize(rows, Q8_0) if quantized else rows
        tensors |= {f"blk.{layer}.attn_{x}_b.weight": None for x in "kv"}
        tensors[f"blk.{layer}.attn_kv_b.weight"] = rows
    keys = {"head_count_kv": 4, "key_length": 32 + 16, "value_length": 24}
    keys |= {"key_length_mla": None, "value_length_mla": None}
    keys = {f"attention.{key}": value for key, value in keys.items()}
    old = open_checkpoint(rewritten(as_gguf("deepseek-v3"), tmp_path / "old.gguf", keys, tensors))
    if not quantized:
        assert_same_model(old, open_checkpoint(as_gguf("deepseek-v3")))
        return
    exact = gguf.dequantize(rows, Q8_0).reshape(4, 32 + 24, 32)
    assert_equal(old.read("layers.1.absorbed_keys.weight"), exact[:, :32].mT)
    assert old.kinds["layers.1.absorbed_values.weight"] == "q8_0"
    assert np.median(np.abs(logits(old) - logits(tiny("deepseek-v3")))) < 0.05


@pytest.mark.sweep
def test_gguf_keeps_the_heads_matrices_quantized(as_gguf):
    kinds = open_checkpoint(as_gguf("glm4-moe-lite", "MOSTLY_Q8_0")).kinds
    assert {kind for name, kind in kinds.items() if "absorbed" in name} == {"q8_0"}


@pytest.mark.sweep
def test_gguf_with_a_multi_token_layer_and_no_name_for_its_gating(as_gguf, tmp_path):
    source = as_gguf("glm4-moe-lite")
    keys = {"block_count": 3, "nextn_predict_layers": 1, "expert_gating_func": None}
    tensors = {"blk.2.nextn.eh_proj.weight": np.zeros((64, 128), np.float32)}
    path = rewritten(source, tmp_path / "glm.gguf", keys, tensors)
    assert_same_model(open_checkpoint(path), open_checkpoint(source))
    with refused("scoring_func is 'softmax'"):  # as DeepSeek-V2 is
        tensors["blk.1.exp_probs_b.bias"] = None
        open_checkpoint(rewritten(source, tmp_path / "v2.gguf", keys, tensors))
