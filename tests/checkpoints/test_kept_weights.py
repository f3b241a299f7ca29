"""Packed weights that one load keeps for the next."""

import dataclasses
import errno
import logging
import os

import jax
import numpy as np
import pytest

from jaxllm import kernels
from jaxllm.checkpoints import kept, open_checkpoint
from jaxllm.checkpoints.checkpoint import FileTensors
from jaxllm.checkpoints.digest import digest_of
from jaxllm.checkpoints.peft.saved_modules import with_tensors
from jaxllm.checkpoints.placing import place
from jaxllm.checkpoints.weights import LazyTensor
from jaxllm.errors import InputError
from jaxllm.models import sharding
from jaxllm.models.build import build_model
from jaxllm.models.families import FAMILIES
from tests import tiny_models
from tests.checkpoints.gguf_writer import write_gguf
from tests.equality import assert_equal

CPU = kernels.choose("cpu")


@pytest.fixture(autouse=True)
def tiny_models_too(monkeypatch):
    monkeypatch.setattr(kept, "_SMALLEST", 0)


@pytest.fixture
def entries(tmp_path):
    return lambda: list((tmp_path / "cache").glob("jaxllm/weights/*"))


@pytest.fixture
def is_kept(monkeypatch):
    """Places a checkpoint, which must give a fresh load's model. True if that read no file."""
    reads, read = [], FileTensors.__call__
    monkeypatch.setattr(FileTensors, "__call__", lambda *x: reads.append(x[1]) or read(*x))

    def check(checkpoint, chosen=CPU):
        reads.clear()
        model, hashed = place(checkpoint, chosen, 16, False)
        untouched = set(reads) <= checkpoint.replaced
        expected = build_model(checkpoint.config, checkpoint.read, chosen, 16)
        jax.tree.map(assert_equal, model, expected)
        assert [x.dtype for x in jax.tree.leaves(model)] == [
            x.dtype for x in jax.tree.leaves(expected)
        ]
        assert hashed.result(False) == digest_of(checkpoint)
        return untouched

    return check


def test_each_back_end_and_quantization_has_its_own_weights(saved, is_kept, entries):
    folder = saved("llama", dtype="bfloat16")
    choices = [(None, CPU), ("q8_0", CPU), ("q4_0", CPU), ("q4_0", kernels.choose("xla"))]
    choices += [(None, kernels.choose("xla", inexact=True))]
    for expected in False, True:
        for kind, chosen in choices:
            assert is_kept(open_checkpoint(folder, quantize=kind), chosen) == expected
    assert len(entries()) == len(choices)


def test_a_gguf_file_of_experts_is_kept(saved, tmp_path, is_kept):
    path = write_gguf(saved("mixtral"), tmp_path / "model", "q8_0")
    assert [is_kept(open_checkpoint(path)) for _ in range(2)] == [False, True]


def test_changed_weights_replace_their_old_copy(folder, is_kept, entries):
    is_kept(open_checkpoint(folder))
    before = (folder / "model.safetensors").stat()
    tiny_models.save("llama", folder / "other", seed=1)
    (folder / "model.safetensors").write_bytes((folder / "other/model.safetensors").read_bytes())
    os.utime(folder / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [is_kept(open_checkpoint(folder)) for _ in range(2)] == [False, True]
    assert len(entries()) == 1


def test_weights_that_change_while_they_load_are_not_kept(folder, is_kept, entries):
    checkpoint = open_checkpoint(folder)
    os.utime(folder / "model.safetensors", (1, 1))
    assert not is_kept(checkpoint) and not entries()


def test_a_link_that_moves_while_it_loads_spoils_no_entry(folder, saved, tmp_path, is_kept):
    (latest := tmp_path / "latest").symlink_to(folder)
    checkpoint = open_checkpoint(latest)
    latest.unlink()
    latest.symlink_to(saved("llama", seed=1))
    is_kept(checkpoint)
    assert not is_kept(open_checkpoint(folder))
    latest.unlink()
    latest.symlink_to(folder)
    assert is_kept(open_checkpoint(latest))


def test_a_users_own_family_is_read_afresh(folder, is_kept, monkeypatch):
    is_kept(open_checkpoint(folder))
    llama = FAMILIES["llama"]
    swapped = {**llama.names.linears, "mlp.gate_proj": "up", "mlp.up_proj": "gate"}
    names = dataclasses.replace(llama.names, linears=swapped)
    monkeypatch.setitem(FAMILIES, "llama", dataclasses.replace(llama, names=names))
    assert not is_kept(open_checkpoint(folder))


def test_other_code_packs_again(folder, is_kept, monkeypatch):
    is_kept(open_checkpoint(folder))
    monkeypatch.setattr(kept, "_CODE", "of another release")
    assert not is_kept(open_checkpoint(folder))


def test_a_checkpoint_with_other_values_never_gets_its_files_weights(folder, is_kept):
    is_kept(base := open_checkpoint(folder))
    assert not is_kept(dataclasses.replace(base, read=lambda name: -base.read(name)))
    for factor, expected in (2, False), (3, False), (2, True):
        head = factor * base.read("head.weight")
        whole = {"head.weight": LazyTensor("float32", head.shape, head.view)}
        assert is_kept(with_tensors(base, base.config, whole)) == expected


@pytest.mark.parametrize("damage", [lambda x: x[:-20], lambda x: x[:9000] + b"??" + x[9002:]])
def test_a_damaged_entry_is_repaired(folder, is_kept, entries, damage):
    is_kept(checkpoint := open_checkpoint(folder))
    [entry] = entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [is_kept(checkpoint) for _ in range(2)] == [False, True]


def test_a_cache_that_cannot_be_written_gets_one_notice(folder, tmp_path, is_kept, caplog):
    (tmp_path / "cache").write_text("a file in the way")
    with caplog.at_level(logging.INFO, "jaxllm"):
        assert not is_kept(open_checkpoint(folder))
    [notice] = caplog.messages
    assert "not kept" in notice


def test_a_disk_that_fills_up_does_not_stop_the_load(folder, is_kept, entries, monkeypatch):
    def fill(array, room=iter(range(5))):  # noqa: B008
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return array.tobytes()

    monkeypatch.setattr(kept, "_bytes", fill)
    assert not is_kept(open_checkpoint(folder)) and not entries()


def test_what_is_not_kept(folder, is_kept, entries, monkeypatch):
    checkpoint = open_checkpoint(folder)
    for limit in "0", str(checkpoint.nbytes / 2e9):
        monkeypatch.setenv("JAXLLM_WEIGHT_CACHE_GB", limit)
        assert not is_kept(checkpoint) and not entries()
    monkeypatch.setenv("JAXLLM_WEIGHT_CACHE_GB", "much")
    with pytest.raises(InputError, match="must be a number of gigabytes, not 'much'"):
        is_kept(checkpoint)
    monkeypatch.delenv("JAXLLM_WEIGHT_CACHE_GB")
    monkeypatch.setattr(kept, "_SMALLEST", checkpoint.nbytes + 1)
    assert not is_kept(checkpoint) and not entries()


def load_twice_on_two_devices(folder, cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(cache))
        patch.setattr(kept, "_SMALLEST", 0)
        checkpoint = open_checkpoint(folder, quantize="q8_0")
        chosen = sharding.spread(CPU, checkpoint.config, jax.devices()[:2])
        first, _ = place(checkpoint, chosen, 16, False)
        patch.delattr(FileTensors, "__call__")
        second, _ = place(checkpoint, chosen, 16, False)
    jax.tree.map(assert_equal, first, second)
    return [[str(x.sharding) for x in jax.tree.leaves(model)] for model in (first, second)]


@pytest.mark.sweep
def test_a_split_model_is_kept(folder, tmp_path, on_four_devices):
    first, second = on_four_devices(load_twice_on_two_devices, folder, tmp_path / "cache")
    assert first == second and len(set(first)) > 1


def test_the_order_of_a_matrixs_columns_is_kept(folder, is_kept):
    base, name = open_checkpoint(folder, quantize="q8_0"), "layers.0.up.weight"
    tensor = base.read(name)
    order = np.arange(tensor.shape[-1], dtype=np.int32)[None, ::-1]
    ordered = LazyTensor(
        "q8_0+order", tensor.shape, lambda: dataclasses.replace(tensor, order=order)
    )
    checkpoint = with_tensors(base, base.config, {name: ordered})
    assert [is_kept(checkpoint) for _ in range(2)] == [False, True]
