"""How much of everything an engine gets, and whether that fits in memory."""

import bisect
import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import psutil

from jaxllm.engine.parallel.devices import on_this_host
from jaxllm.engine.parallel.hosts import exchange
from jaxllm.engine.scheduler.window import Window
from jaxllm.errors import InputError, argument
from jaxllm.kernels import Kernels
from jaxllm.models import sharding
from jaxllm.models.config import ModelConfig
from jaxllm.options import number
from jaxllm.steps import bucket, chunk_size

MAX_CONTEXT = 1 << 24  # beyond it, float32 cannot tell positions apart
_LARGEST_ADVISED = 256  # devices
_USABLE = 0.9  # of a device's free memory; the rest is for programs and activations
_LOGITS_COPIES = 4  # that a step may hold at once
_SNAPSHOT_MEMORY = 1000  # MB, by default
_FEWEST_SNAPSHOTS = 8  # by default, whatever they take: enough for one chat


@dataclass(frozen=True)
class Capacity:
    context: int
    slots: int
    cells: int
    batch_size: int
    snapshots: int = 0  # rows beyond the two of each slot

    @classmethod
    def choose(
        cls,
        config: ModelConfig,
        context: int | None,
        slots: int,
        cells: int | None,
        batch_size: int | None,
    ) -> "Capacity":
        if context is None:
            context = min(config.trained_context, config.default_context)
        context = context or config.trained_context
        if config.learned_positions and context > config.trained_context:
            raise InputError(
                f"this model has only {config.trained_context} positions, not {context}: "
                f"use {argument('context', config.trained_context)} or less"
            )
        slots = number("slots", slots, 1, 1024)
        if cells is None:
            cells = max(context, slots * min(context, 1024))
        if batch_size is None:
            batch_size = chunk_size()
        return cls(
            context,
            slots,
            number("cells", cells, context, 1 << 30),
            number("batch_size", batch_size, 1, 1 << 16),
        )

    def with_snapshots(self, configs: list[ModelConfig], megabytes: int | None) -> "Capacity":
        """Of a model and its draft. Each snapshot costs a row of their recurrent states."""
        size = sum(4 * math.prod(x.shape) for config in configs for x in config.sequence_states)
        if megabytes is not None:
            megabytes = number("snapshot_memory", megabytes, 0, 1 << 30)
            if not size:
                raise InputError(
                    f"this model has no recurrent state: leave {argument('snapshot_memory')} out"
                )
            return replace(self, snapshots=min(megabytes * 10**6 // size, 1024))
        if not size:  # A snapshot of a window takes only cells.
            return replace(self, snapshots=_FEWEST_SNAPSHOTS * any(configs[0].cell_windows))
        count = min(_SNAPSHOT_MEMORY * 10**6 // size, max(32, 4 * self.slots))
        return replace(self, snapshots=max(count, _FEWEST_SNAPSHOTS))

    @property
    def rows(self) -> int:
        """As many rows again as slots keep finished requests, for reuse."""
        return 2 * self.slots + self.snapshots

    def window_cells(self, config: ModelConfig, window: Window | None) -> list[int]:
        """The size of the window pool, and then those that it grows to if it must.

        A slot has its window, and a second for the end of its prompt. That one is there from the
        start as far as it adds no more than a quarter to what the layers need.
        """
        if window is None:
            return [0]
        sizes = [0, 0]
        for heads, sliding in zip(config.cell_heads, config.cell_windows, strict=True):
            sizes[bool(sliding)] += heads.kv_heads * heads.head_dim
        allowed = window.size + (window.size + self.context * sizes[0] // sizes[1]) // 4
        least = self.slots * window.span + self.batch_size
        both = self.slots * 2 * window.span + self.batch_size
        steps = min(max(least, self.slots * allowed), both), both, both + self.context
        return sorted({min(size, self.cells) for size in steps})

    @property
    def max_outputs(self) -> int:
        """Of the usual step: logits for each slot, and for drafts."""
        return bucket(max(64, self.slots))

    def cache_bytes(
        self, config: ModelConfig, kernels: Kernels, cache_type: str, window_cells: int = 0
    ) -> int:
        """On each device: of the KV cache, and of the samplers' tables beside it."""
        sizes = self.context, self.rows, self.cells, window_cells
        samplers = 4 * self.rows * (self.context + 2 * config.vocab_size)
        return sharding.cache_bytes(config, kernels, cache_type, *sizes) + samplers

    def filling(self, free: int, vocab_size: int, size: Callable[["Capacity"], int]) -> "Capacity":
        """With as many cells as the rows can use, if their `size` in bytes leaves room to work."""
        logits = 4 * vocab_size * max(bucket(self.batch_size), self.max_outputs)
        room = _USABLE * free - _LOGITS_COPIES * logits
        counts = range(self.context, 2 * self.slots * self.context + 1)
        fitting = bisect.bisect(counts, room, lo=1, key=lambda n: size(replace(self, cells=n)))
        cells = counts[fitting - 1]
        # Hosts must plan alike, whatever else each has in its memory.
        return replace(self, cells=min(exchange(cells)) if jax.process_count() > 1 else cells)

    def require_memory(
        self, config: ModelConfig, weights: int, cache: int, replicas: list[list[Any]]
    ) -> None:
        """`weights` and `cache` are the bytes on each device, of those that `arrange` chose."""
        available = available_memory(replicas)
        if weights + cache <= available:
            return
        size = len(replicas[0]) if replicas else 1
        smaller = f"choose a smaller context with {argument('context')}"
        advice = "quantize it" if weights > available else smaller

        def would_fit(devices: int) -> bool:
            share = sharding.head_groups(config, size) / sharding.head_groups(config, devices)
            return weights * size / devices + cache * share <= available

        larger = (n for n in range(size + 1, _LARGEST_ADVISED + 1) if sharding.divides(config, n))
        # A CPU's devices share its memory, so more of them would not help.
        if jax.default_backend() != "cpu" and (enough := next(filter(would_fit, larger), None)):
            advice += f", or spread it over {enough} devices (--tensor-parallel {enough})"
        where = f"on each of {size * len(replicas)} devices, " if replicas else ""
        raise InputError(
            f"{where}the weights need {weights / 1e9:.1f} GB and a cache of {self.cells} cells "
            f"{cache / 1e9:.1f} GB, but {available / 1e9:.1f} GB are free: {advice}"
        )


def available_memory(replicas: list[list[Any]]) -> int:
    """On the fullest of this host's devices that hold a replica."""
    own = [device for devices in replicas for device in devices if on_this_host([device])]
    devices = own or jax.local_devices()[:1]
    stats = [device.memory_stats() for device in devices]
    if all(each and "bytes_limit" in each for each in stats):
        return min(each["bytes_limit"] - each["bytes_in_use"] for each in stats)
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # no container, or one without a limit
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        available = min(available, limit - psutil.Process().memory_info().rss)
    return available // len(devices)
