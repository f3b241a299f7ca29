import ctypes
import os
import tracemalloc

import numpy as np
import pytest

from jaxllm.checkpoints import open_checkpoint
from jaxllm.checkpoints.weights import FLOATS, planes_of, quantize
from jaxllm.checkpoints.weights.codes import values
from tests import tiny_models
from tests.checkpoints.gguf_writer import write_gguf
from tests.checkpoints.helpers import assert_same_model, refused
from tests.equality import assert_equal


def read_all(checkpoint):
    return {name: checkpoint.read(name) for name in checkpoint.config.tensor_shapes()}


@pytest.fixture
def quantized_matrices(monkeypatch):
    """Grows by one entry for each matrix that is quantized afresh."""
    calls, original = [], quantize.quantize_matrix
    monkeypatch.setattr(quantize, "quantize_matrix", lambda *a: calls.append(1) or original(*a))
    return calls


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


def test_a_second_start_does_not_quantize(folder, quantized_matrices):
    first = read_all(open_checkpoint(folder, quantize="q4_0"))
    assert len(quantized_matrices) == 16
    second = read_all(open_checkpoint(folder, quantize="q4_0"))
    assert len(quantized_matrices) == 16
    name = "layers.1.up.weight"
    assert_equal(values(second[name]), values(first[name]))


def test_changed_weights_are_quantized_again(folder, saved):
    read_all(open_checkpoint(folder, quantize="q8_0"))
    tiny_models.save("llama", folder, seed=1)
    expected = open_checkpoint(saved("llama", seed=1), quantize="q8_0")
    assert_same_model(open_checkpoint(folder, quantize="q8_0"), expected)


@pytest.mark.parametrize("damage", [lambda data: data[:-20], lambda data: b"x" + data[1:]])
def test_a_damaged_entry_is_repaired(folder, tmp_path, quantized_matrices, damage):
    read_all(open_checkpoint(folder, quantize="q8_0"))
    [entry] = (tmp_path / "cache").rglob("head.weight")
    sound = entry.read_bytes()
    entry.write_bytes(damage(sound))
    read_all(open_checkpoint(folder, quantize="q8_0"))
    assert len(quantized_matrices) == 17
    assert entry.read_bytes() == sound


def test_an_unwritable_cache_gets_one_notice(folder, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file in the way")
    assert read_all(open_checkpoint(folder, quantize="q8_0"))["head.weight"].kind == "q8_0"
    [notice] = caplog.messages
    assert "will quantize again" in notice


def test_a_file_that_another_process_takes_away_does_not_stop_the_cache(saved, tmp_path, caplog):
    (other := tmp_path / "cache" / "jaxllm" / "quantized" / "other").mkdir(parents=True)
    (other / "listed").symlink_to("gone")
    read_all(open_checkpoint(saved("llama"), quantize="q8_0"))
    assert not caplog.messages and len([*other.parent.iterdir()]) == 2


def test_the_models_used_longest_ago_make_room(saved, tmp_path, monkeypatch, caplog):
    def use(seed):
        before = set(root.glob("*"))
        read_all(open_checkpoint(saved("llama", seed=seed), quantize="q8_0"))
        return set(root.glob("*")) - before

    root = tmp_path / "cache" / "jaxllm" / "quantized"
    [first], [second] = use(0), use(1)
    size = sum(file.stat().st_size for file in first.iterdir())
    os.utime(first, (1, 1)), os.utime(second, (2, 2))
    monkeypatch.setenv("JAXLLM_QUANTIZE_CACHE_GB", str(2.5 * size / 1e9))
    assert not use(0)
    [third] = use(2)
    assert set(root.glob("*")) == {first, third}
    monkeypatch.setenv("JAXLLM_QUANTIZE_CACHE_GB", "0")
    assert not use(1)
    assert "larger than JAXLLM_QUANTIZE_CACHE_GB" in caplog.text
