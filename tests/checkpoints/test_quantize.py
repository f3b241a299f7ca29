import ctypes
import tracemalloc

import numpy as np
import pytest

from jaxllm.checkpoints import open_checkpoint
from jaxllm.checkpoints.weights import FLOATS, planes_of, quantize
from tests.checkpoints.gguf_writer import write_gguf
from tests.checkpoints.helpers import assert_same_model, refused


def read_all(checkpoint):
    return {name: checkpoint.read(name) for name in checkpoint.config.tensor_shapes()}


@pytest.mark.parametrize(("kind", "file_type"), [("q8_0", 7), ("q4_0", 2)])
def test_the_values_are_llama_cpps(llama_cpp, saved, tmp_path, kind, file_type):
    folder = saved("llama", dtype="bfloat16", tie_word_embeddings=True)
    source = write_gguf(folder, tmp_path / "source")
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = file_type, 1
    llama_cpp.llama_model_quantize(bytes(source), bytes(tmp_path / "made"), ctypes.byref(options))
    assert_same_model(open_checkpoint(folder, quantize=kind), open_checkpoint(tmp_path / "made"))


@pytest.mark.parametrize("name", ["llama", "mixtral", "phi3"])
def test_quantizing_at_load_equals_a_quantized_file(saved, tmp_path, name):
    path = write_gguf(saved(name), tmp_path / "model", "q8_0")
    assert_same_model(open_checkpoint(saved(name), quantize="q8_0"), open_checkpoint(path))


def test_only_suitable_matrices_are_quantized(saved):
    checkpoint = open_checkpoint(saved("mixtral", intermediate_size=48), quantize="q4_0")
    expected = {"up": "q4_0", "down": "float32", "router": "float32", "mlp_norm": "float32"}
    assert {role: checkpoint.kinds[f"layers.0.{role}.weight"] for role in expected} == expected
    assert checkpoint.kinds["head.weight"] == "q8_0"
    planes = [plane for t in read_all(checkpoint).values() for plane in planes_of(t).values()]
    assert checkpoint.nbytes == sum(plane.nbytes for plane in planes)


def test_quantized_files_are_not_quantized_again(folder, caplog):
    path = write_gguf(folder, folder / "model.gguf", "q8_0")
    assert_same_model(open_checkpoint(path, quantize="q4_0"), open_checkpoint(path))
    assert caplog.messages == ["tensors that are already q8_0 stay as they are"]


def test_a_large_matrix_needs_little_extra_memory():
    matrix = np.full((8192, 2048), 0.5, FLOATS["bfloat16"])
    tracemalloc.start()
    result = quantize.quantize_matrix(matrix, "q4_0")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < matrix.nbytes
    assert (result.planes["d"] == -0.0625).all()


def test_weights_that_are_not_finite_are_refused():
    with refused("NaN, infinite or huge"):
        quantize.quantize_matrix(np.full((1, 32), np.nan, np.float32), "q8_0")
