"""A second chat template, named `tool_use`, wherever a model's files keep it."""

import json
import shutil

import pytest

import jaxllm
import jaxllm.cli
from jaxllm.checkpoints import open_tokenizer
from jaxllm.checkpoints.tokenizers import TOOL_TEMPLATE
from tests.checkpoints.gguf_writer import write_gguf
from tests.scripted import THINKING
from tests.tiny_models import CHAT_TEMPLATE

TOOLS = [{"name": "f"}]


@pytest.fixture
def named(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    templates = {"default": CHAT_TEMPLATE, "tool_use": THINKING}
    listed = [{"name": name, "template": source} for name, source in templates.items()]
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": listed}))
    return folder


def test_it_serves_chats_with_tools_unless_the_user_gives_another(named):
    def prompt(llm, **options):
        return llm.tokenizer.decode(llm.encode_chat("Hi", **options), special=True)

    llm = jaxllm.load(named, context=64)
    assert prompt(llm).startswith("<s>") and "Tools: f" in prompt(llm, tools=TOOLS)
    other = jaxllm.load(named, context=64, chat_template=CHAT_TEMPLATE + ".")
    assert "You can call these tools" in prompt(other, tools=TOOLS)


@pytest.mark.sweep
def test_it_is_kept_by_every_format(named, tiny, tmp_path):
    jaxllm.load(named, context=64).save(tmp_path / "saved")
    assert (tmp_path / "saved" / TOOL_TEMPLATE).read_text() == THINKING
    assert jaxllm.cli.run(["convert", "-m", str(named), "-o", str(tmp_path / "converted")]) == 0
    key = "tokenizer.chat_template.tool_use"
    write_gguf(tiny(), tmp_path / "a.gguf", edit=lambda writer: writer.add_string(key, THINKING))
    for name in "saved", "converted", "a.gguf":
        assert open_tokenizer(tmp_path / name).tool_template == THINKING
