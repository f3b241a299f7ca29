"""Files of format version 1 must always open. Never write these two again."""

from pathlib import Path

import pytest

from jaxllm import kernels
from tests.cli.conftest import PROMPT

DATA = Path(__file__).parent / "data"
CACHE, CONVERSATION = DATA / "prompt-v1.safetensors", DATA / "conversation-v1.safetensors"
MODEL = ("-m", DATA.parents[1] / "checkpoints" / "data" / "orbax-v1", "-c", 64)

on_cpu_kernels = pytest.mark.skipif(
    kernels.choose("auto").name != "cpu", reason="the files were made on the cpu back end"
)


def test_they_open_whole(cli):
    cache, talk = (cli("cache", "show", path, "--json").record for path in (CACHE, CONVERSATION))
    assert (cache["tokens"], cache["cells"], cache["text"]) == (14, 13, f"<s>{PROMPT}ime sin sinm")
    turns = {"system": "so", "user": "hi", "assistant": "cefacq"}
    text = "".join(f"<|im_start|>{role}\n{said}<|im_end|>\n" for role, said in turns.items())
    assert (talk["kind"], talk["text"]) == ("conversation", "<s>" + text)


@on_cpu_kernels
def test_a_prompt_cache_continues_with_its_recorded_tokens(cli):
    flags = ("-n", 6, "--json", "--prompt-cache", CACHE, "--prompt-cache-ro")
    record = cli("generate", *MODEL, *flags).record
    assert record["tokens"] == [303, 89, 90, 271, 77, 305]
    assert (record["seed"], record["sampler"]["mirostat"]) == (7, 2)


@on_cpu_kernels
def test_a_conversation_continues_with_its_recorded_tokens(cli):
    record = cli(
        "chat", *MODEL, "-n", 4, "--json", stdin=f"/load {CONVERSATION}\nthe\n".encode()
    ).record
    assert (record["tokens"], record["prompt_tokens"]) == ([69, 310, 317, 317], 52)
