"""What only a real process shows."""

import json
import signal
import subprocess

import pytest

from tests.cli.conftest import PROMPT, SHAPE, exact
from tests.support import command, in_new_process


@pytest.mark.parametrize("backend", ["auto", pytest.param("xla", marks=pytest.mark.sweep)])
def test_a_new_process_gives_the_same_bits(generate, tiny, backend):
    flags = ("-p", PROMPT, "-n", 8, "-s", 7, "--ignore-eos", "--json", "--backend", backend)
    here = generate(*flags).record
    there = in_new_process("generate", "-m", tiny(), *SHAPE, *flags)
    assert exact(json.loads(there.stdout)) == exact(here), there.stderr


@pytest.mark.parametrize(
    ("end", "status"),
    [
        (lambda child: child.send_signal(signal.SIGINT), 130),
        (lambda child: child.stdout.close(), 141),
    ],
    ids=["ctrl-c", "closed pipe"],
)
def test_an_endless_text_ends_quietly(tiny, end, status):
    endless = ("-p", PROMPT, "--ignore-eos", "--context-shift", "--no-display-prompt")
    with subprocess.Popen(
        command("generate", "-m", tiny(), *SHAPE, *endless),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as child:
        try:
            assert child.stdout.read(1)
            end(child)
            assert child.wait(120) == status
        finally:
            child.kill()
        [notice] = child.stderr.read().decode().strip().splitlines()
    assert notice.startswith("jaxllm: context 64")
