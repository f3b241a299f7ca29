"""A file that cannot be used is named, and whatever the user had stays as it was."""

import dataclasses
import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from jaxllm import CacheFileError
from jaxllm.files import prompt_cache
from tests.checkpoints.helpers import edit_json
from tests.cli.conftest import PROMPT, exact

WRITER = """
import dataclasses, resource, signal, sys
from jaxllm.files import prompt_cache
_, path, task = sys.argv
state = dataclasses.replace(prompt_cache.read(path), text="theirs")
if task == "die":  # the kernel ends this process 1,000 bytes into the file
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    prompt_cache.write(path, state)
print(flush=True)
for _ in range(100):
    prompt_cache.write(path, state)
    assert prompt_cache.read(path).text in ("ours", "theirs")
"""


@pytest.fixture
def path(generate, tmp_path):
    generate("-p", PROMPT, "-n", 0, "--prompt-cache", tmp_path / "cache")
    return tmp_path / "cache"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-10], "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:], "corrupted"),
        (lambda data: data.replace(b'seed\\": 7', b'seed\\": 8'), "corrupted"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"3"'), "upgrade jaxllm"),
        (lambda data: b"My only copy of a novel.\n", "not a jaxllm prompt cache"),
        (lambda data: safetensors.numpy.save({"w": np.ones(3)}), "not a jaxllm prompt cache"),
    ],
    ids=["cut", "cut header", "one bit", "setting", "newer", "text", "weights"],
)
def test_a_damaged_or_foreign_file_is_refused_and_kept(cli, generate, path, damage, cause):
    path.write_bytes(data := damage(path.read_bytes()))
    result = generate("-p", "other", "--prompt-cache", path, "--prompt-cache-all")
    assert f"{path} " in result.error
    assert cause in result.error
    assert cause in cli("cache", "show", path).error
    assert (result.out, path.read_bytes()) == ("", data)


def test_no_changed_byte_goes_unnoticed(path):
    data = path.read_bytes()
    for at in range(0, len(data), 7):
        path.write_bytes(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
        with pytest.raises(CacheFileError):
            prompt_cache.read(path)


@pytest.mark.parametrize("flag", ["--prompt-cache", "--prompt-cache-out"])
def test_a_file_for_other_weights_or_cells_is_refused_and_kept(generate, path, tiny, flag):
    data = path.read_bytes()
    assert "another model" in generate("-p", PROMPT, flag, path, "-m", tiny(seed=1)).error
    assert "cache type" in generate("-p", PROMPT, flag, path, "--cache-type", "f32").error
    assert path.read_bytes() == data


def test_cells_from_other_arithmetic_are_evaluated_afresh(generate, path):
    state = prompt_cache.read(path)
    older = dataclasses.replace(state.identity, revision="older")
    prompt_cache.write(path, dataclasses.replace(state, identity=older))
    result = generate("--json", "--prompt-cache", path)
    assert "evaluating afresh" in result.err
    assert exact(result.record) == exact(generate("-p", PROMPT, "--json").record)
    assert prompt_cache.read(path).identity == state.identity


def test_a_file_from_before_a_tokenizer_was_corrected_is_evaluated_afresh(
    generate, path, tiny, tmp_path
):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    added = {"320": {"content": "<|tool|>", "special": True}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    result = generate("--json", "--prompt-cache", path, "-m", folder)
    assert "evaluating afresh" in result.err
    assert exact(result.record) == exact(generate("-p", PROMPT, "--json").record)


@pytest.mark.parametrize(("made_on", "read_on"), [("xla", "gpu"), ("gpu", "cpu"), ("gpu", "xla")])
def test_a_file_from_an_accelerator_s_earlier_kernels_opens(path, made_on, read_on):
    state = prompt_cache.read(path)
    old, new = (dataclasses.replace(state.identity, backend=name) for name in (made_on, read_on))
    path.unlink()
    prompt_cache.write(path, dataclasses.replace(state, identity=old))
    assert prompt_cache.read(path, new).tokens == state.tokens


def test_a_full_disk_leaves_the_old_file(generate, path, monkeypatch):
    def fill(file, data):
        with file.open("wb") as opened:
            opened.write(data[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    data = path.read_bytes()
    monkeypatch.setattr(Path, "write_bytes", fill)
    assert f"cannot write {path}: No space" in generate("-p", "new", "--prompt-cache", path).error
    assert (path.read_bytes(), list(path.parent.iterdir())) == (data, [path])


def test_a_write_protected_file_is_only_read(generate, path):
    path.chmod(0o444)
    assert "write-protected" in generate("-p", "new", "--prompt-cache", path).error
    assert generate("-p", "new", "--prompt-cache", path, "--prompt-cache-ro").status == 0
    assert prompt_cache.read(path).text == "<s>" + PROMPT


def test_a_rewrite_keeps_links_and_permissions(generate, path):
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to(path)
    generate("-p", "new", "--prompt-cache", link)
    assert link.is_symlink()
    assert (prompt_cache.read(path).text, path.stat().st_mode & 0o777) == ("<s>new", 0o600)


def test_a_kill_during_the_write_leaves_the_old_file(generate, path):
    data = path.read_bytes()
    child = subprocess.run([sys.executable, "-c", WRITER, path, "die"], timeout=120)
    assert child.returncode == -signal.SIGXFSZ
    assert (path.read_bytes(), len(list(path.parent.iterdir()))) == (data, 2)
    generate("-p", "new", "--prompt-cache", path)
    assert list(path.parent.iterdir()) == [path]


def test_two_processes_on_one_file_always_see_a_whole_one(path):
    state = dataclasses.replace(prompt_cache.read(path), text="ours")
    with subprocess.Popen(
        [sys.executable, "-c", WRITER, path, "race"], stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        while child.poll() is None:
            prompt_cache.write(path, state)
            assert prompt_cache.read(path).text in ("ours", "theirs")
    assert (child.returncode, list(path.parent.iterdir())) == (0, [path])
