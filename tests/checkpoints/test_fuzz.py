"""Damaged files either open and read in full, or are refused in one line."""

import base64
import io
import json
import random
import shutil
import zipfile

import pytest
import sentencepiece

from jaxllm.checkpoints import open_checkpoint, open_tokenizer
from jaxllm.errors import ModelError
from jaxllm.models.families import model_config
from tests import tiny_models
from tests.checkpoints.gguf_writer import write_gguf
from tests.checkpoints.meta_writer import write_meta
from tests.checkpoints.test_orbax import VERSION_1

ROUNDS = 150
ODD_VALUES = [
    None,
    -1,
    0,
    1,
    3,
    0.5,
    1e300,
    10**400,
    float("nan"),
    True,
    "x\n",
    [],
    [[1]],
    {"a": 1},
]


def mutated(data, rng, start=0, stop=None):
    data = bytearray(data)
    at = rng.randrange(start, stop or len(data))
    match rng.randrange(4):
        case 0:
            data[at] ^= 1 << rng.randrange(8)
        case 1:
            data[at] = rng.randrange(256)
        case 2:
            data[at : at + 4] = rng.choice([b"\0", b"\xff", b"9"]) * 4
        case 3:
            del data[at : at + rng.choice([1, 8, len(data)])]
    return bytes(data)


def with_odd_value(values, rng):
    """Replaces one value, at any depth."""
    if not isinstance(values, dict) or not values or rng.random() < 0.05:
        return rng.choice(ODD_VALUES)
    key = rng.choice(sorted(values))
    return values | {key: with_odd_value(values[key], rng)}


def read_fully(path):
    checkpoint = open_checkpoint(path)
    for name, shape in checkpoint.config.tensor_shapes().items():
        assert checkpoint.read(name).shape == shape


def fuzz(attempt):
    refusals = 0
    for seed in range(ROUNDS):
        try:
            attempt(random.Random(seed))
        except ModelError as error:
            assert len(str(error).splitlines()) == 1, seed
            refusals += 1
    assert refusals


def fuzz_file(path, damage, use):
    sound = path.read_bytes()

    def attempt(rng):
        path.write_bytes(damage(sound, rng))
        use()

    fuzz(attempt)


def damage_json(data, rng):
    return json.dumps(with_odd_value(json.loads(data), rng)).encode()


@pytest.mark.parametrize("name", tiny_models.NAMES)
def test_settings(saved, name):
    settings = json.loads((saved(name) / "config.json").read_text())

    def attempt(rng):
        changed = with_odd_value(settings, rng)
        assert model_config(changed if isinstance(changed, dict) else {}).tensor_shapes()

    fuzz(attempt)


def test_safetensors(folder):
    path = folder / "model.safetensors"
    fuzz_file(path, lambda data, rng: mutated(data, rng, stop=2200), lambda: read_fully(folder))


@pytest.mark.parametrize("file", ["tokenizer_config.json", "generation_config.json"])
def test_files_beside_the_weights(folder, file):
    fuzz_file(folder / file, damage_json, lambda: open_checkpoint(folder))


@pytest.mark.parametrize("part", ["settings", "vocabulary", "tensors"])
def test_gguf(saved, tmp_path, part):
    path = write_gguf(saved("llama3"), tmp_path / "model", "q4_0")
    sound = path.read_bytes()
    vocabulary, tensors = sound.index(b"tokenizer.ggml"), sound.index(b"rope_freqs")
    spans = {"settings": (0, vocabulary), "vocabulary": (vocabulary, tensors)}
    span = spans.get(part, (tensors, tensors + 1200))
    fuzz_file(path, lambda data, rng: mutated(data, rng, *span), lambda: read_fully(path))


def damage_pickle(data, rng):
    """Rewrites the archive, since its checksum would otherwise catch every change."""
    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(output, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            target.writestr(name, mutated(content, rng) if name.endswith(".pkl") else content)
    return output.getvalue()


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("consolidated.00.pth", damage_pickle),
        ("consolidated.01.pth", lambda data, rng: mutated(data, rng, len(data) - 2000)),
        ("params.json", damage_json),
    ],
)
def test_meta(saved, tmp_path, file, damage):
    folder = write_meta(saved("llama"), tmp_path / "meta")
    fuzz_file(folder / file, damage, lambda: read_fully(folder))


def test_orbax_manifest(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "model")
    fuzz_file(folder / "jaxllm.json", damage_json, lambda: read_fully(folder))


@pytest.mark.parametrize("kind", ["tiktoken", "sentencepiece"])
def test_tokenizer_model(tmp_path, kind):
    path = tmp_path / "tokenizer.model"
    with path.open("wb") as file:
        if kind == "tiktoken":
            tokens = [bytes([byte]) for byte in range(256)] + [b"ab", b"abc"]
            file.writelines(b"%s %d\n" % (base64.b64encode(t), r) for r, t in enumerate(tokens))
        else:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(["abc abd abc"]),
                model_writer=file,
                model_type="bpe",
                vocab_size=12,
                normalization_rule_name="identity",
                minloglevel=2,
            )
    fuzz_file(path, mutated, lambda: open_tokenizer(path).encode("abc é"))
