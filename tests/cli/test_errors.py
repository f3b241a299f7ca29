"""Bad input gives one line that names the cause, and a status that is not zero."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from tests.checkpoints.mock_hub import hub  # noqa: F401
from tests.cli.conftest import PROMPT


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "give a prompt"),
        (("-p", ""), "prompt is empty"),
        (("-p", "~" * 64), "65 tokens, more than the context of 64"),
        (("-p", "caf\udce9"), "not valid Unicode"),
        (("-p", "a", "-r", "\udce9"), "not valid Unicode"),
        (("-f", "absent.txt"), "cannot read absent.txt"),
        (("-p", "a", "-f", "b"), "not both"),
        (("-p", "a", "--top-p", 1.5), "top_p must be"),
        (("-p", "a", "--temp", "nan"), "temperature must be"),
        (("-p", "a", "--temp", "warm"), "--temp"),
        (("-p", "a", "-c", -1), "context must be"),
        (("-p", "a", "--samples", 0), "--samples"),
        (("-p", "a", "-l", "9"), "logit bias"),
        (("-p", "a", "-l", "320+1"), "token id"),
        (("-p", "a", "--grammar", "root ::= ("), "grammar"),
        (("-p", "a", "--tmep", 1), "--tmep"),
        (("-p", "a", "-ngl"), "-ngl needs a value"),
        (("-p", "a", "-ctk", "q9"), "not 'q9'"),
        (("-p", "a", "-hff", "a.gguf"), "-hf, which is missing"),
        (("-p", "a", "--chat-template", "absent.jinja"), "cannot read absent.jinja"),
        (("-p", "-value", "-rea"), "-rea"),
        (("-p", "a", "-c", 1 << 24, "-np", 1024), "choose a smaller context"),
        (("-p", "a", "--prompt-cache-all"), "needs a file"),
        (("-p", "a", "--prompt-cache", "absent/file"), "folder does not exist"),
        (("-p", "a", "--prompt-cache", "file", "--samples", 2), "one completion"),
        (("--prompt-cache", "absent"), "no text in absent"),
    ],
)
def test_bad_arguments(generate, flags, cause):
    result = generate(*flags)
    assert cause in result.error
    assert result.out == ""


@pytest.mark.parametrize(
    ("name", "cause"), [("org/unknown", "not a file, a folder or a hub"), ("org/gated", "is gated")]
)
def test_an_unknown_or_gated_model(generate, hub, name, cause):  # noqa: F811
    assert cause in generate("-p", PROMPT, "-m", name).error


def test_an_unreachable_model(generate, hub, monkeypatch):  # noqa: F811
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "cannot reach the hub" in generate("-p", PROMPT, "-m", "org/tiny").error


def test_a_truncated_model(generate, folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    assert "truncated" in generate("-p", PROMPT, "-m", folder).error


def test_a_missing_tensor(generate, folder):
    tensors = safetensors.numpy.load((folder / "model.safetensors").read_bytes())
    del tensors["model.layers.1.mlp.up_proj.weight"]
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    assert "up_proj" in generate("-p", PROMPT, "-m", folder).error


def test_an_unsupported_architecture(generate, folder):
    settings = json.loads((folder / "config.json").read_text())
    settings |= {"model_type": "mamba", "architectures": ["MambaForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(settings))
    assert "mamba" in generate("-p", PROMPT, "-m", folder).error


def test_nan_weights(generate, folder):
    tensors = safetensors.numpy.load((folder / "model.safetensors").read_bytes())
    tensors["model.norm.weight"] = np.full_like(tensors["model.norm.weight"], np.nan)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    result = generate("-p", PROMPT, "-m", folder)
    assert "NaN" in result.error
    assert result.out == PROMPT


@pytest.mark.parametrize(
    ("text", "cause"),
    [("top_p = 2", ": top_p"), ('top_p = "1"', ": top_p"), ("top_p 1", ": "), ("", " is empty")],
)
def test_a_bad_preset_is_named(generate, tmp_path, text, cause):
    (tmp_path / "my.toml").write_text(text)
    assert f"my.toml{cause}" in generate("-p", PROMPT, "--preset", tmp_path / "my.toml").error
