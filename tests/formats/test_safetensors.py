"""Quantized safetensors models, against compressed-tensors and the formats' descriptions."""

import json

import numpy as np
import pytest
import torch

from jaxllm.checkpoints import open_checkpoint
from jaxllm.checkpoints.huggingface.quantization import MODELOPT_CONFIG, Scheme, read_scheme
from jaxllm.checkpoints.huggingface.unpacking import unpacked
from jaxllm.checkpoints.weights import LazyTensor
from jaxllm.checkpoints.weights.codes import values
from jaxllm.checkpoints.weights.packed import Grid
from tests.checkpoints.helpers import edit_json, refused
from tests.equality import assert_equal
from tests.formats.schemes import SCHEMES, in_words

QUERY = "model.layers.0.self_attn.q_proj"


def assert_same_values(folder, plain):
    actual, expected = open_checkpoint(folder), open_checkpoint(plain)
    for name in expected.config.tensors():
        assert_equal(values(actual.read(name)), expected.read(name), name)
    return actual


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_stays_compact_and_keeps_every_value(twins, scheme, monkeypatch):
    monkeypatch.setattr("jaxllm.checkpoints.weights._CHUNK_VALUES", 5000)
    folder, plain = twins(scheme)
    checkpoint = assert_same_values(folder, plain)
    assert checkpoint.kinds["layers.0.up.weight"] == SCHEMES[scheme][0]
    floats = sum(
        checkpoint.read(x).nbytes for x, kind in checkpoint.kinds.items() if kind == "float32"
    )
    stored = (folder / "model.safetensors").read_bytes()
    header = 8 + int.from_bytes(stored[:8], "little")
    assert checkpoint.nbytes - floats <= 1.15 * (len(stored) - header - floats)


@pytest.mark.parametrize("family", ["phi3", "mixtral"])
@pytest.mark.parametrize("scheme", ["gptq ordered", "fp8 blocks", "modelopt nvfp4"])
def test_fused_matrices_and_experts_keep_their_own_orders_and_factors(twins, family, scheme):
    assert_same_values(*twins(scheme, family))


def test_mxfp4_blocks_are_what_transformers_decodes():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    random = np.random.default_rng(0)
    parts = {"up_blocks": random.integers(256, size=(3, 5, 2, 16), dtype=np.uint8)}
    parts["up_scales"] = random.integers(100, 140, (3, 5, 2), np.uint8)
    found = {name: LazyTensor("U8", x.shape, x.copy) for name, x in parts.items()}
    [(name, tensor)] = unpacked(found, Scheme("mxfp4")).items()
    expected = convert_moe_packed_tensors(*map(torch.tensor, parts.values()), dtype=torch.float32)
    assert (name, tensor.kind) == ("up", "mxfp4")
    assert_equal(values(tensor.read()), expected.mT.numpy())


def test_a_bias_that_the_model_lacks_is_passed_over_if_it_is_zero(twins):
    assert_same_values(*twins("gptq", edit=_changed(".bias", lambda _: np.zeros(128, np.float16))))


@pytest.mark.parametrize(
    ("config", "bits", "stored", "zero"),
    [
        ({}, 4, 7, 8),
        ({}, 4, 8, 8),
        ({}, 8, 128, 128),
        ({"checkpoint_format": "gptq_v2"}, 4, 7, 8),
        ({"sym": False}, 4, 8, 9),
        ({}, 4, 5, 6),
    ],
)
def test_symmetric_gptq_has_the_middle_zero_whatever_format_it_names(config, bits, stored, zero):
    codes = np.random.default_rng(0).integers(2**bits, size=(8, 128))
    parts = {"qweight": in_words(codes, bits).T, "qzeros": in_words(np.full((1, 8), stored), bits)}
    found = {f"up.{name}": LazyTensor("I32", x.shape, x.copy) for name, x in parts.items()}
    found["up.scales"] = LazyTensor("float16", (1, 8), np.ones((1, 8), np.float16).copy)
    config = {"quant_method": "gptq", "bits": bits, "sym": True} | config
    matrix = unpacked(found, read_scheme({"quantization_config": config}))["up.weight"]
    assert_equal(values(matrix.read()), np.float32(codes - zero))


def test_awqs_zero_points_are_read_whatever_its_settings_say(twins):
    folder, plain = twins("awq")
    config = SCHEMES["awq"][1] | {"zero_point": False, "backend": "exllama_v2"}
    edit_json(folder / "config.json", quantization_config=config)
    assert_same_values(folder, plain)


def _mixed(*algorithms):
    layers = {f"model.layers.{n}.mlp": {"quant_algo": x} for n, x in enumerate(algorithms)}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def test_modelopts_own_file_may_mix_algorithms(twins):
    folder, plain = twins("modelopt nvfp4")
    edit_json(folder / "config.json", without=["quantization_config"])
    (folder / MODELOPT_CONFIG).write_text(json.dumps({"quantization": _mixed("FP8", "NVFP4")}))
    assert_same_values(folder, plain)
    (folder / MODELOPT_CONFIG).write_text(json.dumps({"quantization": _mixed("FP8", "W4A8_AWQ")}))
    with refused("'W4A8_AWQ'"):
        open_checkpoint(folder)


def test_one_row_of_blocks_is_not_taken_for_a_scale_on_each_output():
    assert Grid.of((32, 4096), (1, 32), [(128, 128)])[1:3] == (128, 128)
    assert Grid.of((32, 4096), (1, 1, 32, 1), [(128, 128)])[1:3] == (128, 128)
    assert Grid.of((32, 4096), (32,), [(128, 128)])[1:3] == (1, 4096)


def _groups(**weights):
    groups = {"config_groups": {"group_0": {"weights": {"num_bits": 4} | weights}}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized"} | groups


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({"load_in_4bit": True}, "'bitsandbytes'"),
        ({"quant_method": "exl2"}, "'exl2'"),
        ({"group_size": 64, "bits": 4}, "'mlx'"),
        ({"quant_method": "awq", "version": "gemv"}, "version = 'gemv'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "backend = 'llm-awq'"),
        ({"quant_method": "gptq", "bits": 3}, "'gptq' and bits = 3"),
        ({"quant_method": "gptq", "group_size": 16}, "group_size = 16"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq", "dynamic": {"+:.*mlp.*": {"bits": 8}}}, "bits = 8"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "'NVFP4_AWQ'"),
        (_groups(num_bits=2), "num_bits = 2"),
        (_groups(type="float", group_size=64), "group_size = 64"),
        (_groups() | {"format": "marlin-24"}, "'marlin-24'"),
        (_groups() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (_groups() | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
    ],
)
def test_an_unsupported_scheme_is_refused_by_name_from_its_settings_alone(config, named):
    for whole in {"quantization_config": config}, {"text_config": {"quantization_config": config}}:
        with refused(named):
            read_scheme(whole)


def test_what_a_scheme_quantizes_beside_the_weights_gets_one_notice(twins, caplog):
    folder, _ = twins("w4")
    open_checkpoint(folder)
    assert not caplog.messages
    config = _groups(group_size=64) | {"kv_cache_scheme": {"num_bits": 8}}
    config["config_groups"]["group_0"]["input_activations"] = {"num_bits": 8, "dynamic": True}
    edit_json(folder / "config.json", quantization_config=config)
    open_checkpoint(folder)
    assert ["KV cache and activations" in message for message in caplog.messages] == [True]


def test_scales_that_only_the_tensors_tell_of_get_the_notice_too(twins, caplog):
    cache_scale = {"model.layers.0.self_attn.k_proj.k_scale": np.float32(1)}
    folder, plain = twins("modelopt nvfp4", edit=lambda tensors: tensors.update(cache_scale))
    edit_json(folder / "config.json", without=["quantization_config"])
    assert_same_values(folder, plain)
    assert ["KV cache and activations" in message for message in caplog.messages] == [True]


def _changed(ending, change):
    return lambda tensors: tensors.update({QUERY + ending: change(tensors.get(QUERY + ending))})


@pytest.mark.parametrize(
    ("scheme", "edit", "cause"),
    [
        ("awq", lambda tensors: tensors.pop(f"{QUERY}.qzeros"), "without .*q_proj.qzeros"),
        ("awq", _changed(".scales", lambda x: x[:, :64]), "scales of shape"),
        ("gptq", _changed(".g_idx", lambda x: x[::-1]), "g_idx of .*q_proj does not fit"),
        ("gptq ordered", _changed(".g_idx", lambda x: x * 0), "g_idx of .*q_proj does not fit"),
        ("gptq", _changed(".bias", lambda _: np.ones(128, np.float16)), "q_proj.bias"),
        ("w4", _changed(".weight_shape", lambda x: x // 3), "for weights of"),
        ("fp8 blocks", lambda tensors: tensors.pop(f"{QUERY}.weight_scale_inv"), "type F8_E4M3"),
        ("fp8 blocks", _changed(".weight", lambda x: (x.float() * np.nan).to(x.dtype)), "NaN"),
        ("modelopt nvfp4", _changed(".pre_quant_scale", lambda _: np.ones(3)), "pre_quant_scale"),
    ],
)
def test_parts_that_do_not_fit_are_refused(twins, scheme, edit, cause):
    with refused(cause):
        open_checkpoint(twins(scheme, edit=edit)[0]).read("layers.0.query.weight")
