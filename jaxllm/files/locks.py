"""One writer at a time in a folder."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from jaxllm.errors import InputError


@contextlib.contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps other writers out of it. A lock ends with its process."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another process is writing {folder}") from None
        except OSError:  # Some cluster file systems have no locks.
            pass
        yield
    finally:
        os.close(descriptor)
