"""Files of format version 1 must always open. Never write these two again."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors

from jaxllm import kernels
from jaxllm.files import prompt_cache
from jaxllm.files.prompt_cache import Identity, SavedState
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


@dataclass(frozen=True)
class GrownIdentity(Identity):
    later: int = 1


@dataclass(frozen=True)
class GrownState(SavedState):
    later: int = 1


@pytest.mark.parametrize("path", [CACHE, CONVERSATION])
def test_they_are_written_back_as_they_were_even_if_the_classes_grow(path, tmp_path):
    state = prompt_cache.read(path)
    grown = GrownState(**vars(state) | {"identity": GrownIdentity(**vars(state.identity))})
    prompt_cache.write(tmp_path / "again", grown)
    old, new = (safetensors.safe_open(x, "numpy").metadata() for x in (path, tmp_path / "again"))
    assert new == old  # the header, and a checksum that covers the tensors


@pytest.mark.parametrize("kind", [Identity, GrownIdentity])
def test_a_fingerprint_is_what_the_first_release_printed(kind):
    assert kind("weights", "tokenizer", "f16", "cpu", "1").fingerprint == "cpu-f16-8a411ef1f63bddfe"
