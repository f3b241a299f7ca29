"""One writer at a time in a folder."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jaxllm.errors import InputError

_MARK = "jaxllm-scratch"


@contextlib.contextmanager
def lock(folder: Path) -> Iterator[bool]:
    """Makes the folder, and keeps other writers out of it. A lock ends with its process.

    Gives False where the file system has no locks, as on some clusters.
    """
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        held = True
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another process is writing {folder}") from None
        except OSError:
            held = False
        yield held
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def scratch_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """A temporary folder. Those of its kind that a killed process left are removed first.

    They are known by a mark, which is made under the lock. So a folder that is not locked yet is
    spared, and so is a user's with a like name.
    """
    for mark in parent.glob(f"{prefix}*/{_MARK}"):
        with contextlib.suppress(InputError, OSError), lock(mark.parent) as abandoned:
            if abandoned:
                shutil.rmtree(mark.parent)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as name, lock(Path(name)):
        Path(name, _MARK).touch()
        yield Path(name)
