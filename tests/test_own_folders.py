"""What a full disk or a kill leaves in our folders is put right by the next run."""

import errno
import os
import shutil
import subprocess
import sys

import pytest

from jaxllm.checkpoints import convert, open_checkpoint
from jaxllm.files.disk import replacing
from jaxllm.files.locks import scratch_folder

COMPILE = """
import jax
from jaxllm.files.compilation_cache import use_compilation_cache
use_compilation_cache()
jax.jit(lambda x: x + 1)(1)
"""
DIE_CONVERTING = """
import dataclasses, os, sys
from jaxllm.checkpoints import convert, open_checkpoint
convert(dataclasses.replace(open_checkpoint(sys.argv[1]), read=lambda _: os._exit(9)), sys.argv[2])
"""


@pytest.mark.sweep
def test_a_compiled_program_that_was_cut_short_is_replaced(tmp_path):
    def run():
        env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        subprocess.run(
            [sys.executable, "-W", "error::UserWarning", "-c", COMPILE], env=env, check=True
        )

    run(), run()
    [entry] = tmp_path.rglob("*-cache")
    half = entry.stat().st_size // 2
    os.truncate(entry, half)
    run()
    assert entry.stat().st_size > 1.5 * half


@pytest.mark.sweep
def test_a_killed_conversion_is_cleared_away_by_the_next(tiny, tmp_path):
    subprocess.run([sys.executable, "-c", DIE_CONVERTING, tiny(), tmp_path / "first"])
    assert any(tmp_path.glob(".converting-*"))
    convert(open_checkpoint(tiny()), tmp_path / "second", progress=False)
    assert [path.name for path in tmp_path.iterdir()] == ["second"]


def test_only_abandoned_scratch_folders_are_removed(tmp_path):
    with scratch_folder(tmp_path, ".work-") as running:
        shutil.copytree(running, tmp_path / ".work-killed")
        (users := tmp_path / ".work-notes").mkdir()
        with scratch_folder(tmp_path, ".work-") as new:
            assert set(tmp_path.iterdir()) == {running, new, users}


def test_a_failed_write_names_its_file(tmp_path):
    with pytest.raises(OSError, match=r"No space.*/results'"), replacing(tmp_path / "results"):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert not any(tmp_path.iterdir())
