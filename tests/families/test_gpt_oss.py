"""gpt-oss as it is published, with its experts in MXFP4."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import jaxllm
from jaxllm.checkpoints import open_checkpoint
from jaxllm.models.families import model_config
from scripts.bench import converter
from tests.checkpoints.helpers import assert_same_model, edit_json, refused
from tests.checkpoints.test_families import TOKENS, logits, reference_logits
from tests.core.test_exactness import in_chunks


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    """A model with random 4-bit experts, and the same as transformers widens them."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    home, random = tmp_path_factory.mktemp("mxfp4"), np.random.default_rng(0)
    source = tiny("gpt-oss", swiglu_limit=7.0)
    packed, wide = (shutil.copytree(source, home / name) for name in ("packed", "wide"))
    tensors = safetensors.numpy.load_file(wide / "model.safetensors")
    codes = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = codes.pop(name).shape
        blocks = random.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        scales = random.integers(121, 124, blocks.shape[:-1], np.uint8)
        codes |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        both = map(torch.from_numpy, (blocks, scales))
        tensors[name] = convert_moe_packed_tensors(*both, dtype=torch.float32).numpy()
    for folder, contents in (packed, codes), (wide, tensors):
        safetensors.numpy.save_file(contents, folder / "model.safetensors", {"format": "pt"})
    edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    return packed, wide


def test_experts_stay_at_four_bits(folders):
    checkpoint = open_checkpoint(folders[0])
    for role in "gate", "up", "down":
        tensor = checkpoint.read(f"layers.1.{role}.weight")
        assert 8 * sum(x.nbytes for x in tensor.planes.values()) == 4.25 * np.prod(tensor.shape)


@pytest.mark.sweep
def test_mxfp4_is_saved_as_transformers_widens_it(folders, tmp_path):
    jaxllm.load(folders[0], context=64).save(tmp_path)
    saved, wide = (
        safetensors.numpy.load_file(x / "model.safetensors") for x in (tmp_path, folders[1])
    )
    np.testing.assert_equal(saved, wide)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()


@pytest.mark.sweep
def test_mxfp4_matches_transformers(folders):
    """xla multiplies in float32, where the C++ kernels round a product's inputs to 8 bits."""
    packed, wide = folders
    expected = reference_logits(wide)
    model = jaxllm.load(packed, context=128, backend="xla", progress=False).model
    actual = in_chunks(model, model.new_cache(cache_type="f32"), TOKENS, [128])
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3)
    assert np.median(np.abs(logits(packed) - expected)) < 0.03 * expected.std()


@pytest.mark.sweep
def test_mxfp4_in_gguf_is_the_same_model(folders, tmp_path):
    if not converter.source():
        pytest.skip(converter.MISSING)
    with converter.Converter() as process:
        checkpoint = open_checkpoint(process.convert(folders[0], tmp_path / "model.gguf"))
    assert checkpoint.kinds["layers.0.down.weight"] == "mxfp4"
    assert_same_model(checkpoint, open_checkpoint(folders[0]))


def test_another_slope_of_the_gate_is_refused(tiny):
    settings = json.loads((tiny("gpt-oss") / "config.json").read_text())
    with refused("swiglu_alpha"):
        model_config(settings | {"swiglu_alpha": 1.0})
