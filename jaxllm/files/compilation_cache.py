"""The folder in which JAX keeps its compiled programs for us."""

import contextlib
import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxllm.files.disk import cache_folder

_LIMIT = 5e9  # bytes
_FIRST_BYTES = {b"\x28", b"\x78"}  # of Zstandard's files, and of zlib's

Entries = dict[str, os.stat_result]


def use_compilation_cache() -> None:
    """Turns on JAX's persistent cache, unless the user has set one up or cannot write there."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = cache_folder() / "xla"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        # Of thousands, so each is looked at once, and no `Path` is made for most.
        entries = {x.name: x.stat() for x in os.scandir(folder) if x.name.endswith("-cache")}
        drop_damaged_entries(folder, entries)
        drop_oldest_entries(folder, entries)
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()  # or a program that has compiled already would keep none


def drop_damaged_entries(folder: Path, entries: Entries) -> None:
    """JAX writes in place and never writes twice, so an entry cut short would stay for ever.

    Each entry is read once: the time of the mark is that of the newest sound one.
    """
    from jax._src.compilation_cache import compress_executable, decompress_executable

    # JAX chooses its codec by what is installed. Another environment's entries are its to check.
    own = compress_executable(b"")[:1]
    mark, foreign = folder / f"checked-{own.hex()}", _FIRST_BYTES - {own}
    since = newest = mark.stat().st_mtime_ns if mark.exists() else 0
    for name, state in entries.items():
        if (written := state.st_mtime_ns) >= since:
            entry = folder / name
            try:
                if (data := entry.read_bytes())[:1] not in foreign:
                    decompress_executable(data)
                newest = max(newest, written)
            except Exception:  # each codec has an error of its own
                entry.unlink(missing_ok=True)
    mark.touch()
    os.utime(mark, ns=(newest, newest))


def drop_oldest_entries(folder: Path, entries: Entries) -> None:
    """Those read longest ago. JAX's own limit would scan the folder for each new program."""
    total = 0
    for name, state in sorted(entries.items(), key=lambda x: -max(x[1].st_atime, x[1].st_mtime)):
        if (total := total + state.st_size) > _LIMIT:
            (folder / name).unlink(missing_ok=True)
