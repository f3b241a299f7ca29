"""Flags as they are pasted from a llama.cpp command."""

import logging

import click
import pytest

from jaxllm.cli import generate as generate_command
from jaxllm.cli.pasted import translate
from tests import tiny_models
from tests.checkpoints.mock_hub import hub  # noqa: F401
from tests.cli.conftest import SHAPE, exact
from tests.cli.test_errors import folder  # noqa: F401

# ruff: noqa: F811


@pytest.mark.parametrize(
    ("pasted", "own", "notice"),
    [
        ("-hf org/x:Q8_0 -hfd org/y", "-m org/x:Q8_0 -md org/y", ""),
        ("--hf-file a/b.gguf --hf-repo org/x:Q8_0", "-m org/x/a/b.gguf", ""),
        ("-ub 512 -b 2048", "-b 2048 -b 512", ""),
        ("-ngl -1 -n 4", "-n 4", "-ngl has no effect"),
        ("-fa on -n 4", "-n 4", "-fa has no effect"),
        ("-fa -n 4 --flash-attn", "-n 4", "-fa has no effect"),
        ("-i -p -ngl", "-p -ngl", "jaxllm chat"),
        ("-ctk q8_0 --cache-type-v q8_0", "--cache-type q8_0", ""),
        ("-ctk q4_0 -ctv q4_0", "--cache-type q8_0", "taking q8_0"),
        ("-ctk q8_0", "--cache-type f16", "taking f16 for -ctk q8_0 -ctv f16"),
    ],
)
def test_each_becomes_one_of_ours_or_a_notice(pasted, own, notice, caplog):
    caplog.set_level(logging.INFO, "jaxllm")
    command = generate_command.command
    assert translate(command.get_params(click.Context(command)), pasted.split()) == own.split()
    assert notice in caplog.text and len(caplog.messages) == bool(notice)


@pytest.mark.parametrize(
    "pasted", ["-hf a/b -m c", "--model=c -hf a/b", "-hfd a/b -md c", "-ctv f16 --cache-type f32"]
)
def test_none_overrides_one_of_ours_in_silence(pasted):
    command = generate_command.command
    with pytest.raises(click.UsageError, match="give either"):
        translate(command.get_params(click.Context(command)), pasted.split())


def test_a_whole_command_runs(cli, generate, hub):
    usual = (*SHAPE, "-n", 8, "-s", 7, "--ignore-eos", "-p", "so", "--json")
    pasted = cli("generate", "-hf", "org/tiny", "-ngl", 99, "-fa", "--jinja", *usual)
    assert exact(pasted.record) == exact(generate("-p", "so", "--json").record)


def test_a_chat_template_by_name_or_as_text(generate):
    def run(*flags):
        return generate("-p", "so", "--chat", "--json", *flags)

    without_bos = tiny_models.CHAT_TEMPLATE.removeprefix("{{ bos_token }}")
    named, written = (run("--chat-template", x).record for x in ("chatml", without_bos))
    unknown = run("--chat-template", "vicuna")
    assert "model's own" in unknown.err
    assert exact(named) == exact(written) != exact(unknown.record) == exact(run().record)
