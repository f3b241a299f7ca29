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


@contextlib.contextmanager
def new_folder(destination: Path, prefix: str = ".saving-") -> Iterator[Path]:
    """Gives a folder to fill, which becomes `destination` once it is whole."""
    try:
        is_empty = destination.is_dir() and not any(destination.iterdir())
        if destination.is_symlink() or (destination.exists() and not is_empty):
            raise InputError(f"{destination} already exists; name a new folder")
        destination = destination.resolve()
        if destination.is_mount():
            raise InputError(f"{destination} is a mount point; name a new folder inside it")
        is_current = is_empty and destination.samefile(".")
        destination.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(destination.parent, prefix) as scratch:
            (draft := scratch / "draft").mkdir()
            if is_empty:
                shutil.copymode(destination, draft)
            yield draft
            for path in filter(Path.is_file, draft.rglob("*")):
                with path.open("rb") as file:
                    os.fsync(file.fileno())  # A network's disk may only now say that it is full.
            draft.rename(destination)  # fails if anything has been put there meanwhile
        if is_current:  # The process would be left in the folder that was replaced.
            os.chdir(destination)
    except OSError as error:
        raise InputError(f"cannot write {destination}: {error.strerror or error}") from error
