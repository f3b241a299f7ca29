"""Loads the compiled kernels and sizes their pool of threads."""

import contextlib
import ctypes
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import psutil

PATH = Path(__file__).with_name("libjaxllm.so")
INSTRUCTION_SETS = ("portable", "avx2", "avx512", "avx512vnni", "neon", "i8mm")
_HANDLERS = (
    *("linear", "attention", "norm", "apply", "multiply_add", "weighted_sum"),
    *("convolve", "recurrence"),
    *("total", "log_softmax", "shortest_prefix", "gumbel_argmax", "score"),
)


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(PATH))
    for name in _HANDLERS:
        handler = jax.ffi.pycapsule(getattr(library, f"jaxllm_{name}"))
        jax.ffi.register_ffi_target(f"jaxllm_{name}", handler, platform="cpu")
    library.jaxllm_pack.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int64] * 2 + [ctypes.c_int]
    library.jaxllm_read.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_int]
    library.jaxllm_read.restype = ctypes.c_int64
    library.jaxllm_set_threads(default_threads())
    return library


def instruction_sets() -> list[str]:
    """Those that this CPU runs, slowest first. Raises OSError if the kernels were not built."""
    return [name for code, name in enumerate(INSTRUCTION_SETS) if _library().jaxllm_supports(code)]


def default_threads() -> int:
    """One for each physical core, within this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return min(*limits, *cpu_quotas(), 1024)


def cpu_quotas(root: Path = Path("/")) -> Iterator[int]:
    """In cores, of this process's control groups and of those above them, in either version."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with contextlib.suppress(OSError, ValueError):  # no quota there
                quota, period = map(int, " ".join((folder / x).read_text() for x in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def set_threads(count: int) -> None:
    """Sizes the one pool that all models in the process share."""
    _library().jaxllm_set_threads(count)


def pack(rows: np.ndarray, panels: np.ndarray) -> None:
    rows = np.require(rows, requirements=["C", "A"])
    _library().jaxllm_pack(rows.ctypes.data, panels.ctypes.data, *rows.shape, rows.itemsize)


def read(array: np.ndarray, streams: int, ahead: int) -> int:
    """The sum of one byte from each cache line of a contiguous array, on the calling thread."""
    return _library().jaxllm_read(array.ctypes.data, array.nbytes, streams, ahead)
