"""`pytorch_model.bin`, as transformers saved it before safetensors."""

import json

import pytest
import safetensors.torch
import torch

from jaxllm.checkpoints import open_checkpoint
from tests.checkpoints.helpers import assert_same_model, refused
from tests.checkpoints.test_fuzz import fuzz_file, mutated, read_fully


def as_pickles(folder, shards=1, zipped=True):
    state = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    state["model.layers.0.attn.bias"] = torch.ones(1, 1, 4, 4, dtype=torch.uint8)
    state["model.layers.0.attn.masked_bias"] = torch.tensor(-1e4)
    files = [f"pytorch_model-{i + 1:05}-of-{shards:05}.bin" for i in range(shards)]
    files = files if shards > 1 else ["pytorch_model.bin"]
    places = {name: files[index % shards] for index, name in enumerate(state)}
    for file in files:
        part = {name: tensor for name, tensor in state.items() if places[name] == file}
        torch.save(part, folder / file, _use_new_zipfile_serialization=zipped)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    return folder / files[0]


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("shards", [1, 3])
def test_they_hold_the_same_model(folder, saved, shards, zipped):
    for path in (as_pickles(folder, shards, zipped), folder):
        assert_same_model(open_checkpoint(path), open_checkpoint(saved("llama")))


def test_the_older_format_runs_no_code(folder, tmp_path):
    as_pickles(folder).write_bytes(b"cos\nmkdir\n(V%s\ntR." % bytes(tmp_path / "made"))
    with refused("names 'os.mkdir'"):
        open_checkpoint(folder)
    assert not (tmp_path / "made").exists()


def test_a_damaged_file_of_the_older_format(folder):
    path = as_pickles(folder, zipped=False)
    sound = path.read_bytes()
    fuzz_file(path, lambda data, rng: mutated(data, rng, stop=3500), lambda: read_fully(folder))
    path.write_bytes(sound[:-100])
    with refused("truncated"):
        open_checkpoint(folder)
