"""Finding an adapter, its base and its tokenizer."""

import shutil

import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import hf_hub_download

import jaxllm
from jaxllm.checkpoints import convert, open_checkpoint, open_tokenizer, peft, with_adapter
from jaxllm.errors import InputError
from tests.adapters.conftest import save_adapter
from tests.checkpoints.helpers import edit_json, refused
from tests.checkpoints.mock_hub import hub  # noqa: F401

# ruff: noqa: F811


@pytest.fixture
def folder(adapted, tmp_path):
    return shutil.copytree(adapted()[1], tmp_path / "adapter")


def fingerprint(model, **arguments):
    return jaxllm.load(model, context=64, progress=False, **arguments).fingerprint


def test_by_hub_name_and_in_place_of_its_base(hub, folder, tiny):
    expected = fingerprint(tiny(), lora=folder)
    assert fingerprint(folder) == expected != fingerprint(tiny())
    hub.others["base"] = tiny()
    edit_json(folder / peft.CONFIG, base_model_name_or_path="org/base", revision="v2")
    for _ in range(2):
        hub.requests.clear()
        assert fingerprint("org/adapter") == fingerprint(tiny(), lora="org/adapter") == expected
    assert not hub.requests


def test_the_template_that_peft_left_on_the_hub_is_fetched(hub, folder, tiny):
    (folder / "chat_template.jinja").write_text("its own")
    for file in (peft.CONFIG, peft.WEIGHTS):
        hf_hub_download("org/adapter", file)
    base = open_checkpoint(tiny())
    for _ in range(2):
        hub.requests.clear()
        assert with_adapter(base, "org/adapter").tokenizer.chat_template == "its own"
    assert not hub.requests


def test_as_a_pickle(folder, tiny):
    expected = fingerprint(tiny(), lora=folder)
    torch.save(safetensors.torch.load_file(folder / peft.WEIGHTS), folder / "adapter_model.bin")
    (folder / peft.WEIGHTS).unlink()
    assert fingerprint(folder) == expected


def test_what_cannot_be_done_with_an_adapter_as_the_model(folder, tmp_path):
    with refused("cannot take another", InputError):
        fingerprint(folder, lora=folder)
    with refused("cannot be converted", InputError):
        convert(open_checkpoint(folder), tmp_path / "converted")
    for base, cause in [(None, "names no base"), ("/absent", "lora="), (str(folder), "is not a")]:
        edit_json(folder / peft.CONFIG, base_model_name_or_path=base)
        with refused(cause):
            open_checkpoint(folder)


def test_its_chat_template_is_used_unless_another_is_named(folder, tiny):
    before = fingerprint(folder)
    (folder / "chat_template.jinja").write_text("its own")
    assert open_tokenizer(folder).chat_template == "its own"
    for template in ("its own", "the user's"):
        given = None if template == "its own" else template
        llm = jaxllm.load(tiny(), context=64, lora=folder, chat_template=given)
        assert (llm.engine.inputs.chat_template, llm.fingerprint) == (template, before)


def test_its_tokenizer_is_used(tiny, tmp_path):
    base = open_checkpoint(tiny())
    save_adapter(tiny(), tmp_path, vocab_size=321)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny())
    tokenizer.save_pretrained(tmp_path)
    assert with_adapter(base, tmp_path).tokenizer.identity == base.tokenizer.identity
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.save_pretrained(tmp_path)
    own = with_adapter(base, tmp_path).tokenizer
    assert own.encode("so<|done|>") == tokenizer.encode("so<|done|>")
    assert 320 in own.end_tokens and own.former_identity == base.tokenizer.identity
    assert open_checkpoint(tmp_path, tokenizer=tiny()).tokenizer.vocab_size == 320
