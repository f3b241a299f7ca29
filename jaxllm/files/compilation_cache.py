"""The folder in which JAX keeps its compiled programs for us."""

import contextlib
import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxllm.files.disk import cache_folder


def use_compilation_cache() -> None:
    """Turns on JAX's persistent cache, unless the user has set one up or cannot write there."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = cache_folder() / "xla"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        drop_damaged_entries(folder)
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()  # or a program that has compiled already would keep none


def drop_damaged_entries(folder: Path) -> None:
    """JAX writes in place and never writes twice, so an entry cut short would stay for ever.

    Each entry is read once: the time of the file `checked` is that of the newest sound one.
    """
    from jax._src.compilation_cache import decompress_executable  # JAX chooses the codec

    mark = folder / "checked"
    since = newest = mark.stat().st_mtime_ns if mark.exists() else 0
    for entry in folder.glob("*-cache"):
        if (written := entry.stat().st_mtime_ns) >= since:
            try:
                decompress_executable(entry.read_bytes())
                newest = max(newest, written)
            except Exception:  # each codec has an error of its own
                entry.unlink(missing_ok=True)
    mark.touch()
    os.utime(mark, ns=(newest, newest))
