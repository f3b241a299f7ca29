"""The real hub client against a hub on the loopback interface."""

import logging
import shutil
import struct

import pytest
from huggingface_hub import constants, hf_hub_download

from jaxllm.checkpoints import open_checkpoint, open_tokenizer
from tests.checkpoints.gguf_writer import write_gguf
from tests.checkpoints.helpers import assert_same_model, edit_json, refused
from tests.checkpoints.mock_hub import hub  # noqa: F401
from tests.checkpoints.test_tokenizer_files import two_files  # noqa: F401
from tests.checkpoints.test_torch_files import as_pickles

# ruff: noqa: F811


@pytest.fixture
def quantizations(hub, saved):
    """The repository has GGUF files only, each with another model."""
    shutil.rmtree(hub.folder)
    (hub.folder / "Q8_0").mkdir(parents=True)
    (hub.folder / "mmproj-Q4_K_M.gguf").write_bytes(b"GGUF")
    for seed, name in enumerate(["tiny-Q4_K_M", "tiny-BF16", "tiny.f16"]):
        write_gguf(saved("llama", seed=seed), hub.folder / f"{name}.gguf", "f32")
    write_gguf(saved("llama", seed=1), hub.folder / "Q8_0/tiny-Q8_0.gguf", "f32", split_tensors=8)
    return lambda seed: open_checkpoint(saved("llama", seed=seed))


@pytest.mark.parametrize("name", ["org/tiny", "org/tiny@v2", "tiny", "hf.co/org/tiny"])
def test_a_model_downloads_once(hub, name, capfd):
    checkpoint = open_checkpoint(name, progress=False)
    assert_same_model(checkpoint, open_checkpoint(hub.folder))
    assert checkpoint.tokenizer.chat_template
    assert not capfd.readouterr().err
    hub.requests.clear()
    assert_same_model(open_checkpoint(name), checkpoint)
    assert not hub.requests


def test_a_tokenizer_downloads_no_weights(hub):
    assert open_tokenizer("org/tiny").vocab_size == 320
    assert not [file for file in hub.requests if "safetensors" in file]
    assert_same_model(open_checkpoint("org/tiny"), open_checkpoint(hub.folder))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "unsupported architecture 'mamba'"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_download(hub, change, message):
    edit_json(hub.folder / "config.json", **change)
    with refused(message):
        open_checkpoint("org/tiny")
    assert hub.downloads == ["config.json"]


def test_so_is_a_scheme_that_only_modelopts_own_file_names(hub):
    (hub.folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with refused("'W4A8_AWQ'"):
        open_checkpoint("org/tiny")
    assert hub.downloads == ["config.json", "hf_quant_config.json"]


def test_shards_download_by_their_index(hub, saved):
    (hub.folder / "model.safetensors").rename(hub.folder / "part.safetensors")
    (hub.folder / "model.safetensors.index.json").write_text(
        '{"weight_map": {"lm_head.weight": "part.safetensors"}}'
    )
    assert_same_model(open_checkpoint("org/tiny"), open_checkpoint(saved("llama")))


def test_a_model_of_the_first_years_downloads(hub, two_files, saved):
    as_pickles(hub.folder, shards=2, zipped=False)
    for _ in range(2):
        hub.requests.clear()
        assert_same_model(open_checkpoint("org/tiny"), open_checkpoint(saved("llama")))
    assert not hub.requests


def test_a_subfolder(hub, saved):
    shutil.copytree(saved("llama", seed=1), hub.folder / "runs" / "step-9")
    for _ in range(2):
        hub.requests.clear()
        checkpoint = open_checkpoint("org/tiny/runs/step-9@v2")
        assert_same_model(checkpoint, open_checkpoint(saved("llama", seed=1)))
    assert not hub.requests


@pytest.mark.parametrize(
    ("name", "seed"),
    [("org/tiny", 0), ("org/tiny:F16", 2), ("org/tiny:q8_0@v2", 1), ("org/tiny/Q8_0:Q8_0", 1)],
)
def test_a_gguf_file_is_chosen_by_its_tag(hub, quantizations, name, seed, caplog):
    caplog.set_level(logging.INFO, "jaxllm")
    for _ in range(2):
        hub.requests.clear()
        assert_same_model(open_checkpoint(name), quantizations(seed))
    assert not hub.requests
    assert ("taking tiny-Q4_K_M.gguf" in caplog.text) == (":" not in name)


def test_a_cached_file_takes_the_usual_ones_place_only_offline(hub, quantizations, monkeypatch):
    (hub.folder / "config.json").write_text('{"model_type": "llama"}')
    open_checkpoint("org/tiny:F16")
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert_same_model(open_checkpoint("org/tiny"), quantizations(2))
    assert_same_model(open_checkpoint("org/tiny"), quantizations(0))


def test_a_tag_may_follow_an_underscore(hub, quantizations):
    (hub.folder / "tiny-BF16.gguf").rename(hub.folder / "tiny_bf16-it.gguf")
    assert_same_model(open_checkpoint("org/tiny:BF16"), quantizations(1))


def test_a_tag_that_no_file_has(hub, quantizations):
    with refused("with a Q2_K file; it has .*tiny-BF16.gguf"):
        open_checkpoint("org/tiny:Q2_K")


def test_a_mirror_without_listings_is_asked_for_the_customary_names(hub, quantizations):
    hub.mirror = True
    assert_same_model(open_checkpoint("org/tiny-GGUF"), quantizations(0))
    assert_same_model(open_checkpoint("org/tiny-GGUF:bf16"), quantizations(1))
    with refused("name a GGUF file as org/tiny-GGUF/FILE.gguf"):
        open_checkpoint("org/tiny-GGUF:Q8_0")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"llama", b"mamba", "architecture 'mamba'"),
        (struct.pack("<QQI", 64, 320, 0), struct.pack("<QQI", 64, 320, 139), "type number 139"),
    ],
)
def test_an_unsupported_gguf_file_is_refused_by_its_header(hub, quantizations, old, new, message):
    path = hub.folder / "tiny-Q4_K_M.gguf"
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with refused(message):
        open_checkpoint("org/tiny")
    assert not hub.downloads


def test_every_file_of_a_split_set_is_checked_first(hub, quantizations):
    last = max((hub.folder / "Q8_0").iterdir())
    last.write_bytes(last.read_bytes().replace(b"GGUF\3", b"GGUF\7", 1))
    with refused("version 7"):
        open_checkpoint("org/tiny:Q8_0")
    assert not hub.downloads


def test_a_folder_may_also_hold_a_projector(hub, quantizations):
    for name in ("tiny-BF16.gguf", "tiny.f16.gguf"):
        (hub.folder / name).unlink()
    assert_same_model(open_checkpoint(hub.folder), quantizations(0))


def test_a_branch_that_moves_during_a_download_gives_one_commit(hub):
    (hub.folder / "f32").mkdir()
    first = write_gguf(hub.folder, hub.folder / "f32" / "tiny.gguf", "f32", split_tensors=8)
    hub.busy = True
    for name in ("org/tiny", f"org/tiny/f32/{first.name}"):
        assert_same_model(open_checkpoint(name), open_checkpoint(hub.folder))


def test_a_processors_chat_template_is_downloaded(hub):
    (hub.folder / "chat_template.jinja").unlink(missing_ok=True)
    edit_json(hub.folder / "tokenizer_config.json", without=["chat_template"])
    (hub.folder / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    assert open_tokenizer("org/tiny").chat_template == "{{ messages }}"


def test_settings_that_another_program_left_out_are_fetched(hub, monkeypatch, caplog):
    for file in ("config.json", "tokenizer.json"):
        hf_hub_download("org/tiny", file)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert not open_tokenizer("org/tiny").chat_template
    assert "cannot fetch tokenizer_config.json" in caplog.text
    assert open_tokenizer("org/tiny").chat_template == open_tokenizer(hub.folder).chat_template


def test_a_chat_template_that_the_cache_lacks_is_fetched(hub):
    for file in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        hf_hub_download("org/tiny", file)
    assert open_checkpoint("org/tiny").tokenizer.chat_template


def test_settings_that_the_hub_lacks_are_asked_for_once(hub):
    (hub.folder / "tokenizer_config.json").unlink()
    (hub.folder / "chat_template.jinja").unlink()
    open_tokenizer("org/tiny")
    hub.requests.clear()
    open_tokenizer("org/tiny")
    assert not hub.requests


def test_a_split_gguf_downloads_whole(hub):
    first = write_gguf(hub.folder, hub.folder / "tiny.gguf", "f32", split_tensors=8)
    assert_same_model(open_checkpoint(f"org/tiny/{first.name}"), open_checkpoint(hub.folder))
    hub.requests.clear()
    open_checkpoint(f"org/tiny/{first.name}")
    assert not hub.requests


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/gated", "org/gated is gated"),
        ("org/unknown", "not a file, a folder or a hub model"),
        ("org/mirrored", "not a file, a folder or a hub model"),
        ("org/forbidden", "refused access"),
        ("org/tiny@v9", "no revision v9"),
        ("org/tiny/absent.gguf", "no absent.gguf"),
    ],
)
def test_each_failure_names_its_cause(hub, name, message):
    with refused(message):
        open_checkpoint(name)


def test_an_unreachable_hub_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with refused("cannot reach the hub, and org/tiny is not cached"):
        open_checkpoint("org/tiny")
