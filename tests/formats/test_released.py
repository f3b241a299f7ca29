"""What release 0.1.0 made of the types that it widened still holds."""

import json
import shutil
from pathlib import Path

import pytest

from jaxllm.checkpoints import Checkpoint, convert, open_checkpoint
from jaxllm.checkpoints.digest import Digest
from jaxllm.checkpoints.weights.codes import values
from jaxllm.files import prompt_cache
from tests.formats.ggml_files import TYPES, write_model
from tests.formats.record import PROMPT, bits, load

DATA = Path(__file__).with_name("data")
RELEASED = json.loads((DATA / "released.json").read_text())


def digest_of(path):
    digest = Digest(checkpoint := open_checkpoint(path))
    for name in checkpoint.config.tensors():
        digest.add(checkpoint.read(name))
    return digest.result(progress=False)


@pytest.mark.parametrize("name", TYPES)
def test_the_weights_have_their_released_digest(tmp_path, name):
    assert digest_of(write_model(tmp_path / "model", name)) == RELEASED["digests"][name]


def test_a_digest_is_kept_and_made_again_if_it_is_damaged(tmp_path, monkeypatch):
    path, expected = write_model(tmp_path / "model", "IQ4_XS"), RELEASED["digests"]["IQ4_XS"]
    assert digest_of(path) == expected
    [kept] = (tmp_path / "cache").rglob("digests/*")
    kept.write_bytes(kept.read_bytes()[::-1])
    assert digest_of(path) == expected
    monkeypatch.delattr("jaxllm.checkpoints.digest.as_released")
    assert digest_of(path) == expected


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["Q3_K", "IQ4_NL"])
def test_a_type_that_was_held_in_wider_integers_keeps_its_fingerprint_and_bits(tmp_path, name):
    assert bits(load(write_model(tmp_path / "model", name))) == RELEASED["bits"][name]


@pytest.mark.sweep
def test_quantizing_such_a_file_at_load_keeps_its_fingerprint_and_bits(tmp_path):
    llm = load(write_model(tmp_path / "model", "Q2_K"), quantize="q8_0")
    assert bits(llm) == RELEASED["bits"]["Q2_K to q8_0"]


@pytest.mark.sweep
def test_the_released_fingerprint_stays_with_float32(tmp_path):
    """Which is what a checkpoint holds that the release converted."""
    file = open_checkpoint(write_model(tmp_path / "model", "Q2_K"))
    floats = Checkpoint(file.config, file.tokenizer, lambda name: values(file.read(name)), 1)
    assert bits(load(floats)) == RELEASED["bits"]["Q2_K as float32"]
    convert(file, tmp_path / "converted", progress=False)
    compact = bits(load(file))
    assert bits(load(tmp_path / "converted")) == compact
    assert not set(compact.split()) & set(RELEASED["bits"]["Q2_K as float32"].split())


def test_a_prompt_cache_of_a_widened_model_opens_and_is_evaluated_afresh(tmp_path):
    path = shutil.copy(DATA / "q2_k-prompt-v1.safetensors", tmp_path)
    llm, options = (
        load(write_model(tmp_path / "model", "Q2_K")),
        {"max_tokens": 1, "temperature": 0},
    )
    [resumed] = llm.generate(PROMPT, prompt_cache=path, **options)
    assert resumed.timings["prompt_n"] == len(PROMPT)
    assert prompt_cache.read(path).identity.fingerprint == llm.fingerprint
