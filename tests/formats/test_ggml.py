"""GGML's types, against the gguf package."""

import gguf
import jax
import numpy as np
import pytest

from jaxllm.checkpoints import open_checkpoint
from jaxllm.checkpoints.gguf.file import read_file
from jaxllm.checkpoints.weights.codes import values
from jaxllm.kernels import CpuKernels
from jaxllm.kernels.matrix import Matrix
from tests.checkpoints.gguf_writer import finish
from tests.checkpoints.helpers import refused
from tests.equality import assert_equal
from tests.formats.ggml_files import TYPES, random_blocks, write_model
from tests.tiers import tiered


def stored(path, name, blocks):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("t", blocks, raw_dtype=gguf.GGMLQuantizationType[name])
    finish(writer)
    return read_file(path).tensors["t"], gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])


@pytest.mark.parametrize("name", TYPES)
def test_a_type_stays_compact_and_keeps_every_value(tmp_path, name, monkeypatch):
    monkeypatch.setattr("jaxllm.checkpoints.weights._CHUNK_VALUES", 16384)
    blocks = random_blocks(name, (2, 50, 512))
    blocks[1, 7] = 0  # as a quantizer leaves a row that is never used
    lazy, expected = stored(tmp_path / "blocks", name, blocks)
    actual = values(lazy.read())
    assert_equal(actual, expected)
    if not name.startswith("TQ"):  # whose quantizer writes such a row with other codes
        assert_equal(np.signbit(actual), np.signbit(expected))
    kind, most = TYPES[name]
    assert lazy.kind == kind and lazy.nbytes <= most * blocks.nbytes


@pytest.mark.parametrize("name", tiered(list(TYPES), ["IQ4_XS", "MXFP4"]))
def test_the_device_holds_the_same_values(tmp_path, name):
    lazy, expected = stored(tmp_path / "blocks", name, random_blocks(name, (40, 256), least=1e-30))
    assert_equal(jax.jit(Matrix.rows)(CpuKernels().pack(lazy.read()), np.arange(40)), expected)


def test_nvfp4_rows_need_not_divide_by_128(tmp_path):
    lazy, expected = stored(tmp_path / "blocks", "NVFP4", random_blocks("NVFP4", (3, 192)))
    assert_equal(values(lazy.read()), expected)


def test_nvfp4_takes_each_matrixs_factor_and_tells_of_the_activations(tmp_path, caplog):
    def add_factors(writer):
        writer.add_tensor("blk.0.attn_v.scale", np.float32([0.25]))
        writer.add_tensor("blk.0.attn_v.input_scale", np.float32([3]))
        writer.add_tensor("blk.0.ffn_up_exps.scale", np.float32([1, 2, 4]))

    plain = open_checkpoint(write_model(tmp_path / "plain", "NVFP4", 3))
    assert not caplog.messages
    scaled = open_checkpoint(write_model(tmp_path / "scaled", "NVFP4", 3, add_factors))
    assert ["activations" in message for message in caplog.messages] == [True]
    for role, factor in ("value", 0.25), ("up", np.reshape([1, 2, 4], (3, 1, 1))), ("key", 1):
        name = f"layers.0.{role}.weight"
        assert_equal(values(scaled.read(name)), np.float32(factor) * values(plain.read(name)))

    def add_too_few(writer):
        writer.add_tensor("blk.0.ffn_up_exps.scale", np.float32([1, 2]))

    with refused("one float32 for each matrix"):
        open_checkpoint(write_model(tmp_path / "damaged", "NVFP4", 3, add_too_few))


def test_only_a_type_that_takes_notably_more_memory_gets_a_notice(tmp_path, caplog):
    open_checkpoint(write_model(tmp_path / "a", "Q3_K"))
    assert not caplog.messages
    open_checkpoint(write_model(tmp_path / "b", "IQ2_XS"))
    [notice] = caplog.messages
    assert "IQ2_XS (1.57 times)" in notice
