"""Lets compiled programs go before they use up the process's memory maps.

On the CPU a program takes up to a thousand maps, JAX keeps every one, and Linux allows 65,530 by
default. Past that, XLA aborts the process.
"""

import gc
from pathlib import Path

import jax

_MAPS = Path("/proc/self/maps")
_LIMIT = Path("/proc/sys/vm/max_map_count")
_COMPILED = "/jax/core/compile/backend_compile_duration"
PROGRAMS_READY = "/jaxllm/compile_or_load_duration"  # JAX has no event for a kept program


def count_maps() -> int:
    return _MAPS.read_bytes().count(b"\n")


class Maps:
    def __init__(self) -> None:
        self._grown = False
        self._other_maps = 0  # what the last release left, which another would not free either
        jax.monitoring.register_event_duration_secs_listener(self._hear)

    def _hear(self, event: str, duration_secs: float, **_: str | int) -> None:
        self._grown |= event in (_COMPILED, PROGRAMS_READY)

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


make_room = Maps().make_room
