"""Arrays of zeros that take no resident memory on a CPU until they are written."""

import ctypes
import mmap
import sys

import jax
import jax.numpy as jnp
from jax.sharding import Sharding
from jax.typing import DTypeLike
from jaxtyping import Array


def zeros(shape: tuple[int, ...], dtype: DTypeLike, sharding: Sharding | None = None) -> Array:
    """Like `jnp.zeros`. The memory must be XLA's own, or a step could not update it in place."""
    if sharding is None and sys.platform == "linux" and jax.default_backend() == "cpu":
        array = jax.lax.empty(shape, dtype)
        if not isinstance(array, jax.core.Tracer) and array.nbytes > mmap.PAGESIZE:
            _clear(array.block_until_ready().unsafe_buffer_pointer(), array.nbytes)
            return array
    return jnp.zeros(shape, dtype, device=sharding)


def _clear(address: int, size: int) -> None:
    """Hands the whole pages back to Linux, which gives zeros when they are next touched."""
    head = -address % mmap.PAGESIZE
    pages = (size - head) // mmap.PAGESIZE * mmap.PAGESIZE
    span = ctypes.c_void_p(address + head), ctypes.c_size_t(pages)
    if ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED):  # it refuses locked memory
        pages = 0
    ctypes.memset(address, 0, head)
    ctypes.memset(address + head + pages, 0, size - head - pages)
