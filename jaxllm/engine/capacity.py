"""How much of everything an engine gets, and whether that fits in memory."""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from jaxllm.engine.devices import on_this_host
from jaxllm.errors import InputError
from jaxllm.kernels import Kernels
from jaxllm.kernels.cells import DTYPES, stored_size
from jaxllm.models.config import ModelConfig
from jaxllm.models.sharding import divides
from jaxllm.options import number

DEFAULT_CONTEXT = 8192
MAX_CONTEXT = 1 << 24  # beyond it, float32 cannot tell positions apart
_LARGEST_ADVISED = 256  # devices


@dataclass(frozen=True)
class Capacity:
    context: int
    slots: int
    cells: int
    batch_size: int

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
            context = min(config.trained_context, DEFAULT_CONTEXT)
        context = context or config.trained_context
        if config.learned_positions and context > config.trained_context:
            raise InputError(
                f"this model has only {config.trained_context} positions, not {context}"
            )
        slots = number("slots", slots, 1, 1024)
        if cells is None:
            cells = max(context, slots * min(context, 1024))
        if batch_size is None:
            batch_size = 256 if jax.default_backend() == "cpu" else 1024
        return cls(
            context,
            slots,
            number("cells", cells, context, 1 << 30),
            number("batch_size", batch_size, 1, 1 << 16),
        )

    @property
    def rows(self) -> int:
        """As many rows again as slots keep finished requests, for reuse."""
        return 2 * self.slots

    def cache_bytes(self, config: ModelConfig, kernels: Kernels, cache_type: str) -> int:
        """On each device: of the cells, and of the tables beside them (rows, samplers and rope)."""
        head_size = stored_size(config.head_dim, cache_type)
        pool = self.cells, *kernels.cell_shape(config.kv_heads, head_size)
        if by_head := kernels.sharding("heads"):
            pool = by_head.shard_shape(pool)  # type: ignore[assignment]
        words = (
            self.rows * (4 * self.context + 2 * config.vocab_size) + self.context * config.head_dim
        )
        numbers = 2 * len(config.layers) * math.prod(pool)
        return numbers * np.dtype(DTYPES[cache_type]).itemsize + 4 * words

    def require_memory(
        self, config: ModelConfig, weights: int, cache: int, replicas: list[list[Any]]
    ) -> None:
        """`weights` and `cache` are the bytes on each device, of those that `arrange` chose."""
        own = [device for devices in replicas for device in devices if on_this_host([device])]
        available = available_memory(own or jax.local_devices()[:1])
        if weights + cache <= available:
            return
        size = len(replicas[0]) if replicas else 1
        advice = "quantize it" if weights > available else "choose a smaller context (-c)"

        def would_fit(devices: int) -> bool:
            cache_share = min(size, config.kv_heads) / min(devices, config.kv_heads)
            return weights * size / devices + cache * cache_share <= available

        larger = (n for n in range(size + 1, _LARGEST_ADVISED + 1) if divides(config, n))
        # A CPU's devices share its memory, so more of them would not help.
        if jax.default_backend() != "cpu" and (enough := next(filter(would_fit, larger), None)):
            advice += f", or spread it over {enough} devices (--tensor-parallel {enough})"
        where = f"on each of {size * len(replicas)} devices, " if replicas else ""
        raise InputError(
            f"{where}the weights need {weights / 1e9:.1f} GB and a cache of {self.cells} cells "
            f"{cache / 1e9:.1f} GB, but {available / 1e9:.1f} GB are free: {advice}"
        )


def free_tokens() -> int:
    """About how many tokens a step takes in the time of one, while it waits for memory."""
    return 8 if jax.default_backend() == "cpu" else 128


def available_memory(devices: list[Any]) -> int:
    """On the fullest of some of this host's devices."""
    stats = [device.memory_stats() for device in devices]
    if all(each and "bytes_limit" in each for each in stats):
        return min(each["bytes_limit"] - each["bytes_in_use"] for each in stats)
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # no container, or one without a limit
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        available = min(available, limit - psutil.Process().memory_info().rss)
    return available // len(devices)
