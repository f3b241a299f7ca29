import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import transformers

from jaxllm.checkpoints import open_checkpoint, open_tokenizer
from jaxllm.errors import InputError
from tests import tiny_models
from tests.checkpoints.helpers import LFS_POINTER, assert_same_model, edit_json, refused


def edit_tensors(folder, change):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    change(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


@pytest.fixture
def sharded(folder, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.save_pretrained(tmp_path / "sharded", max_shard_size="150KB")
    tiny_models.save_tokenizer(tmp_path / "sharded")
    return tmp_path / "sharded"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_tensors_keep_their_type(saved, dtype):
    checkpoint = open_checkpoint(saved("llama", dtype=dtype))
    tensors = [checkpoint.read(name) for name in checkpoint.config.tensor_shapes()]
    assert {tensor.dtype.name for tensor in tensors} == {dtype}
    assert sum(tensor.nbytes for tensor in tensors) == checkpoint.nbytes


def test_shards_equal_one_file(folder, sharded):
    shards = sorted(sharded.glob("*.safetensors"))
    assert len(shards) > 2
    for source in (sharded, shards[1], folder / "model.safetensors"):
        assert_same_model(open_checkpoint(source), open_checkpoint(folder))


def test_a_missing_shard_is_named(sharded):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    shard.unlink()
    with refused(f"{shard.name} is missing"):
        open_checkpoint(sharded)


def test_an_index_cannot_name_files_elsewhere(sharded):
    edit_json(sharded / "model.safetensors.index.json", weight_map={"x": "../model.safetensors"})
    with refused("not a file beside it"):
        open_checkpoint(sharded)


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe"])
def test_fused_experts_equal_separate_ones(saved, tmp_path, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved(name))
    model.save_pretrained(tmp_path, save_original_format=False)
    tiny_models.save_tokenizer(tmp_path)
    assert b"experts.gate_up_proj" in (tmp_path / "model.safetensors").read_bytes()
    assert_same_model(open_checkpoint(tmp_path), open_checkpoint(saved(name)))


def test_gemma3_with_a_vision_tower_opens_as_its_text_model(tmp_path, saved):
    folder = tiny_models.save("gemma3", tmp_path)
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))

    def wrap(tensors):
        tensors.update({f"language_model.{name}": tensors.pop(name) for name in list(tensors)})
        tensors["vision_tower.patch.weight"] = np.zeros(3, np.float32)

    edit_tensors(folder, wrap)
    assert_same_model(open_checkpoint(folder), open_checkpoint(saved("gemma3")))


def test_every_end_token_counts(folder):
    edit_json(folder / "config.json", eos_token_id=7)
    edit_json(folder / "generation_config.json", eos_token_id=[8, 9, 100_000])
    assert open_tokenizer(folder).end_tokens == {tiny_models.EOS, tiny_models.IM_END, 7, 8, 9}


def test_recommended_settings_are_renamed_and_checked(folder):
    settings = {"temperature": 0.6, "top_k": 20, "top_p": 7, "repetition_penalty": 1.05}
    edit_json(folder / "generation_config.json", **settings)
    expected = {"temperature": 0.6, "top_k": 20, "repeat_penalty": 1.05}
    assert open_checkpoint(folder).recommended == expected


def test_the_template_file_wins_over_the_settings(folder):
    named = [{"name": "tools", "template": "T"}, {"name": "default", "template": "D"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert open_tokenizer(folder).chat_template == tiny_models.CHAT_TEMPLATE
    (folder / "chat_template.jinja").unlink()
    assert open_tokenizer(folder).chat_template == "D"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_files_saved_on_windows_open(folder, saved, encoding):
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text("\ufeff" + path.read_text("utf-8"), encoding, newline="\r\n")
    checkpoint = open_checkpoint(folder)
    assert_same_model(checkpoint, open_checkpoint(saved("llama")))
    assert checkpoint.tokenizer.chat_template == tiny_models.CHAT_TEMPLATE


def test_a_tokenizer_kept_elsewhere_still_gets_the_models_settings(folder, tmp_path):
    moved = (folder / "tokenizer.json").rename(tmp_path / "vocabulary")
    with refused("--tokenizer"):
        open_checkpoint(folder)
    tokenizer = open_checkpoint(folder, tokenizer=moved).tokenizer
    assert tokenizer.chat_template == tiny_models.CHAT_TEMPLATE
    assert tokenizer.end_tokens == {tiny_models.EOS, tiny_models.IM_END}


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_refused_on_opening(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with refused("truncated"):
        open_checkpoint(folder)


def test_a_file_truncated_after_opening_is_refused_on_reading(folder):
    checkpoint = open_checkpoint(folder)
    (folder / "model.safetensors").write_bytes(b"")
    with refused("truncated"):
        checkpoint.read("final_norm.weight")


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_git_lfs_pointer_is_recognised(folder, file):
    (folder / file).write_text(LFS_POINTER)
    with refused(f"{file} is a Git LFS pointer"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("lm_head.weight", None, "lacks the tensor lm_head.weight"),
        ("model.norm.weight", np.zeros(3, np.float32), r"shape \(3,\), but .* \(64,\)"),
        ("model.norm.weight", np.zeros(64, np.int8), "unsupported type I8"),
        ("model.layers.0.mlp.up_proj.bias", np.zeros(96, np.float32), "do not account for"),
    ],
)
def test_tensors_must_match_the_settings(folder, name, value, message):
    edit_tensors(folder, lambda t: t.pop(name) if value is None else t.update({name: value}))
    with refused(message):
        open_checkpoint(folder)


@pytest.mark.parametrize(("text", "message"), [("{", "not valid JSON"), ("[]", "JSON object")])
def test_broken_json_is_refused(folder, text, message):
    (folder / "config.json").write_text(text)
    with refused(message):
        open_checkpoint(folder)


def test_what_is_no_model_is_refused(folder, tmp_path):
    with refused("not a safetensors, GGUF, Meta or converted"):
        open_checkpoint(folder / "chat_template.jinja")
    with refused("does not exist"):
        open_checkpoint(tmp_path / "absent")
    for name in ("", "absent.gguf", "./absent/model", "x" * 5000, "a\0b"):
        with refused("not a file, a folder or a hub name"):
            open_checkpoint(name)


def test_options_that_do_not_apply_are_refused(folder):
    with refused("choose q8_0 or q4_0", InputError):
        open_checkpoint(folder, quantize="q3")
    with refused("only to Meta", InputError):
        open_checkpoint(folder, params="params.json")


def test_a_cached_hub_model_opens_without_slow_imports(folder, tmp_path):
    snapshot = tmp_path / "models--org--tiny" / "snapshots" / "abc"
    snapshot.parent.mkdir(parents=True)
    folder.rename(snapshot)
    program = (
        f"import os, sys; os.environ.update(HF_HUB_CACHE={str(tmp_path)!r}, HF_HUB_OFFLINE='1')\n"
        "from jaxllm.checkpoints import open_checkpoint\n"
        "open_checkpoint('org/tiny@abc').read('head.weight')\n"
        "print(*sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    slow = {"gguf", "orbax", "tensorstore", "sentencepiece"}
    assert not slow & set(output.stdout.decode().split())
