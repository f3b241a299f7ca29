"""A bounded folder of things that can be made again, each checked whenever it is read.

An entry is one file, named by a digest of its key. It holds any number of parts, then a table of
their sizes and checksums, then the table's length and checksum. That last checksum also covers the
key and the format's version, so a stale, foreign or damaged entry is simply a missing one.
"""

import contextlib
import errno
import itertools
import os
import shutil
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from jaxllm.files.disk import replacing

_VERSION = 1
_PAIR = struct.Struct("<QQ")  # a size in bytes, and a checksum
_CHUNK = 256 << 10  # small enough to be hashed while it is still in the core's cache
_SPARE = 2 * 10**9  # bytes of the disk that are left to others, with half of the rest
_BUSY, _ABANDONED = 10, 3600  # seconds since a partial file last grew


class DamagedError(OSError):
    """An entry is not what was written."""


class Store:
    """Entries by key, in at most `limit` bytes. Those used longest ago make room for new ones.

    A key must spell out all that its entry depends on. Processes and threads may share a folder.
    """

    def __init__(self, folder: Path, limit: float) -> None:
        self.folder, self.limit = folder, limit
        self._room = 0.0  # what can be added before the folder must be measured again

    def get(self, key: str) -> bytes | None:
        """An entry of one part, unless it is missing or damaged."""
        with contextlib.suppress(OSError), self.reading(key) as entry:
            return entry.part(0)
        return None

    def put(self, key: str, data: bytes) -> None:
        with contextlib.suppress(OSError), self.writing(key, len(data)) as add:
            add(data)  # a store that cannot be written only costs time

    def kept(self, key: str, make: Callable[[], bytes]) -> bytes:
        """What `make` gives, or gave in an earlier call."""
        if (data := self.get(key)) is None:
            self.put(key, data := make())
        return data

    @contextlib.contextmanager
    def reading(self, key: str) -> Iterator["Entry"]:
        """Raises `OSError` if the entry is missing or damaged."""
        with self._path(key).open("rb", buffering=0) as file:
            entry = Entry(file.fileno(), key)
            with contextlib.suppress(OSError):  # a read-only store still serves
                os.utime(file.fileno())
            yield entry

    @contextlib.contextmanager
    def writing(self, key: str, size: int) -> Iterator[Callable[[Any], int]]:
        """Gives a function that adds a buffer as a part, and returns its index.

        The parts should come to about `size` bytes. The entry appears whole or not at all. Raises
        `OSError` if it cannot be kept.
        """
        path, table = self._path(key), bytearray()
        for other in self.folder.glob(f".{path.name}.*.partial"):
            if other.stat().st_mtime > time.time() - _BUSY:
                raise OSError(errno.EBUSY, "another process is writing the same")
        path.unlink(missing_ok=True)  # so that nothing else goes to make room beside it
        self._make_room(size)
        # The checksums notice what a power cut loses, so nobody need wait for the disk.
        with replacing(path, sync=False) as draft, draft.open("wb") as file:

            def add(part: Any) -> int:
                table.extend(_PAIR.pack(file.write(part), xxhash.xxh3_64_intdigest(part)))
                return len(table) // _PAIR.size - 1

            yield add
            file.write(table + _PAIR.pack(len(table), _seal(key, table)))

    def _path(self, key: str) -> Path:
        return self.folder / xxhash.xxh3_128_hexdigest(os.fsencode(key))

    def _make_room(self, size: int) -> None:
        if size > self.limit:
            raise OSError(errno.EFBIG, f"the folder's limit is {self.limit / 1e9:g} GB")
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # it may get copies of private files
        if size > self._room:
            self._room = self._evict(size)
        self._room -= size

    def _evict(self, size: int) -> float:
        """Makes room for `size` bytes, and says how much there then is."""
        entries = []
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):  # another process is at work here
                state = path.stat()
                if path.suffix != ".partial":
                    entries.append((state.st_mtime_ns, state.st_size, path))
                elif state.st_mtime < time.time() - _ABANDONED:
                    path.unlink()
        used = sum(taken for _, taken, _ in entries)
        most = min(self.limit, (used + shutil.disk_usage(self.folder).free - _SPARE) / 2)
        if size > most:
            raise OSError(errno.ENOSPC, "the disk has too little room")
        for _, taken, path in sorted(entries):
            if used + size > most:
                path.unlink(missing_ok=True)
                used -= taken
        return most - used


class Entry:
    """An open entry. Threads may read its parts side by side, and hold no lock while they do."""

    def __init__(self, descriptor: int, key: str) -> None:
        self._descriptor = descriptor
        end = os.fstat(descriptor).st_size - _PAIR.size
        length, seal = _PAIR.unpack(os.pread(descriptor, _PAIR.size, end))
        if length > min(end, 1 << 26):
            raise DamagedError
        if _seal(key, table := os.pread(descriptor, length, end - length)) != seal:
            raise DamagedError
        self._parts = list(_PAIR.iter_unpack(table))
        self._offsets = [0, *itertools.accumulate(size for size, _ in self._parts[:-1])]

    def part(self, index: int) -> bytes:
        self.read_into(index, data := bytearray(self._parts[index][0]))
        return bytes(data)

    def read_into(self, index: int, buffer: Any) -> None:
        """Fills a buffer of bytes, which has the part's size."""
        view, hasher = memoryview(buffer), xxhash.xxh3_64()
        for start in range(0, len(view), _CHUNK):
            chunk = view[start : start + _CHUNK]
            os.preadv(self._descriptor, [chunk], self._offsets[index] + start)
            hasher.update(chunk)
        if (len(view), hasher.intdigest()) != self._parts[index]:
            raise DamagedError


def _seal(key: str, table: bytes | bytearray) -> int:
    return xxhash.xxh3_64_intdigest(os.fsencode(f"{_VERSION} {key}") + table)
