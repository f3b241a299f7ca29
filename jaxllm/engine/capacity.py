"""How much of everything an engine gets, and whether that fits in memory."""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import psutil

from jaxllm.engine.options import number
from jaxllm.errors import InputError
from jaxllm.kernels import Kernels
from jaxllm.kv.cache import DTYPES
from jaxllm.models.config import ModelConfig

DEFAULT_CONTEXT = 8192
MAX_CONTEXT = 1 << 24  # beyond it, float32 cannot tell positions apart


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
        """Of the cells, and of the tables beside them: rows, samplers and rope."""
        cell = (
            2 * len(config.layers) * math.prod(kernels.cell_shape(config.kv_heads, config.head_dim))
        )
        words = (
            self.rows * (4 * self.context + 2 * config.vocab_size) + self.context * config.head_dim
        )
        return self.cells * cell * np.dtype(DTYPES[cache_type]).itemsize + 4 * words

    def require_memory(self, weights: int, cache: int) -> None:
        available = available_memory()
        if weights + cache > available:
            advice = "quantize it" if weights > available else "choose a smaller context (-c)"
            raise InputError(
                f"the weights need {weights / 1e9:.1f} GB and a cache of {self.cells} cells "
                f"{cache / 1e9:.1f} GB, but {available / 1e9:.1f} GB are free: {advice}"
            )


def free_tokens() -> int:
    """About how many tokens a step takes in the time of one, while it waits for memory."""
    return 8 if jax.default_backend() == "cpu" else 128


def available_memory() -> int:
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # no container, or one without a limit
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        available = min(available, limit - psutil.Process().memory_info().rss)
    return available
