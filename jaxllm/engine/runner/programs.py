"""Compiles programs, and lets them go before they use up the process's memory maps.

On the CPU a program takes up to a thousand maps, JAX keeps every one, and Linux allows 65,530 by
default. Past that, XLA aborts the process.
"""

import functools
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jaxllm.kernels.interface import KernelIdentity

_MAPS = Path("/proc/self/maps")
_LIMIT = Path("/proc/sys/vm/max_map_count")
_COMPILED = "/jax/core/compile/backend_compile_duration"


@functools.cache
def compiled(function: Callable, kernels: KernelIdentity, **how: Any) -> Callable:
    """`jax.jit`, with the compiler options that these kernels ask for."""
    return jax.jit(function, compiler_options=kernels.compiler_options, **how)


def count_maps() -> int:
    return _MAPS.read_bytes().count(b"\n")


class Programs:
    def __init__(self) -> None:
        self._grown = False
        self._other_maps = 0  # what the last release left, which another would not free either
        jax.monitoring.register_event_duration_secs_listener(self._hear)

    def _hear(self, event: str, duration_secs: float, **_: str | int) -> None:
        self._grown |= event == _COMPILED

    def make_room(self) -> None:
        """Free unless something has compiled. Programs still in use return from the disk cache."""
        if not self._grown:
            return
        self._grown = False
        try:
            maps, limit = count_maps(), int(_LIMIT.read_text())
        except OSError:  # not Linux
            return
        if limit - maps < (limit - self._other_maps) // 4:
            jax.clear_caches()
            gc.collect()
            self._other_maps = count_maps()


make_room = Programs().make_room
