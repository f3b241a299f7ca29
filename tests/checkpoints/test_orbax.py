import dataclasses
import json
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import orbax.checkpoint as ocp
import pytest

from jaxllm.checkpoints import convert, open_checkpoint
from jaxllm.checkpoints.weights import digest
from jaxllm.errors import InputError, ModelError
from tests.checkpoints.helpers import assert_same_model, edit_json, refused
from tests.equality import assert_equal

VERSION_1 = Path(__file__).parent / "data" / "orbax-v1"


@pytest.fixture
def converted(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "converted")


@pytest.mark.parametrize(
    ("name", "kind"), [("gemma3", None), ("mixtral", "q4_0"), ("gpt2", "q8_0")]
)
def test_a_converted_model_equals_its_source(saved, tmp_path, name, kind, caplog):
    source = open_checkpoint(saved(name, layers=1, dtype="bfloat16"), quantize=kind)
    source = dataclasses.replace(source, recommended={"temperature": 0.6})
    convert(source, tmp_path / "new" / "model")
    result = open_checkpoint(tmp_path / "new" / "model")
    assert not caplog.messages
    assert_same_model(result, source)
    assert (result.kinds, result.nbytes) == (source.kinds, source.nbytes)
    assert result.recommended == source.recommended
    for field in ("identity", "end_tokens", "special_tokens", "chat_template"):
        assert getattr(result.tokenizer, field) == getattr(source.tokenizer, field)


def test_longrope_is_chosen_again_on_opening(saved, tmp_path):
    folder = saved("phi3-longrope", layers=1)
    convert(open_checkpoint(folder, context=32), tmp_path / "model")
    for context in (32, 200):
        expected = open_checkpoint(folder, context=context).config
        assert open_checkpoint(tmp_path / "model", context=context).config == expected


def test_orbax_restores_what_was_written_one_tensor_at_a_time(saved, tmp_path):
    source, earlier, alive = open_checkpoint(saved("llama", layers=1)), [], []

    def read(name):
        alive.append(sum(reference() is not None for reference in earlier))
        tensor = source.read(name)
        earlier.append(weakref.ref(tensor))
        return tensor

    convert(dataclasses.replace(source, read=read), tmp_path / "model")
    assert len(alive) == len(source.kinds)
    assert max(alive) <= 1
    with ocp.PyTreeCheckpointer() as checkpointer:
        tree = checkpointer.restore(tmp_path / "model" / "weights")
    assert_equal(tree["head.weight"]["values"], source.read("head.weight"))


def test_converting_prints_nothing_and_leaves_logging_as_it_was(tmp_path):
    program = (
        "import logging, sys; from jaxllm.checkpoints import convert, open_checkpoint\n"
        "convert(open_checkpoint(sys.argv[1]), sys.argv[2]); print(logging.root.handlers)"
    )
    command = [sys.executable, "-c", program, VERSION_1, tmp_path / "model"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[]\n", "")


def test_nothing_is_overwritten(folder):
    with refused("already exists", InputError):
        convert(open_checkpoint(folder), folder)
    with refused("cannot write", InputError):
        convert(open_checkpoint(folder), folder / "config.json" / "model")


@pytest.mark.parametrize("error", [ModelError("bad tensor"), KeyboardInterrupt()])
def test_a_failed_conversion_leaves_nothing(folder, tmp_path, error):
    source = open_checkpoint(folder)

    def read(name):
        if name == "head.weight":
            raise error
        return source.read(name)

    with pytest.raises(type(error)):
        convert(dataclasses.replace(source, read=read), tmp_path / "out" / "model")
    assert not list((tmp_path / "out").iterdir())


def test_version_1_still_opens():
    checkpoint = open_checkpoint(VERSION_1)
    assert (checkpoint.config.hidden_size, checkpoint.config.layers[0].mixer.window) == (32, 8)
    assert checkpoint.tokenizer.encode("<|im_end|>") == [0, 3]
    assert set(checkpoint.kinds.values()) == {"q8_0", "q4_0", "bfloat16"}
    for name, entry in json.loads((VERSION_1 / "jaxllm.json").read_text())["tensors"].items():
        assert digest(checkpoint.read(name)).hex() == entry["digest"]


def test_a_later_version_is_refused(converted):
    edit_json(converted / "jaxllm.json", version=3)
    with refused("version 3.*upgrade"):
        open_checkpoint(converted)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"short")])
def test_damaged_weights_are_refused(converted, damage):
    damage(converted / "weights" / "final_norm.weight.values" / "0")
    with refused("final_norm.weight"):
        open_checkpoint(converted).read("final_norm.weight")


def test_missing_arrays_are_refused_on_opening(converted):
    shutil.rmtree(converted / "weights" / "embedding.weight.d")
    with refused("embedding.weight.d is missing"):
        open_checkpoint(converted)
