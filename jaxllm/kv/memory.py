"""Arrays of zeros that take no resident memory on a CPU until they are written."""

import ctypes
import functools
import math
import mmap
import sys

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import Sharding
from jax.typing import DTypeLike
from jaxtyping import Array


def zeros(shape: tuple[int, ...], dtype: DTypeLike, sharding: Sharding | None = None) -> Array:
    """Like `jnp.zeros`. The memory must be XLA's own, or a step could not update it in place."""
    if is_lazy(sharding) and math.prod(shape) * jnp.dtype(dtype).itemsize > mmap.PAGESIZE:
        array = _unwritten(tuple(shape), jnp.dtype(dtype))
        if not isinstance(array, jax.core.Tracer):
            _clear(array.block_until_ready().unsafe_buffer_pointer(), array.nbytes)
            return array
    return jnp.zeros(shape, dtype, device=sharding)


def is_lazy(sharding: Sharding | None) -> bool:
    return sharding is None and sys.platform == "linux" and jax.default_backend() == "cpu"


@functools.partial(jax.jit, static_argnums=(0, 1))
def _unwritten(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """On a CPU, `lax.empty` would touch every page."""
    return buffer_callback(lambda *_: None, jax.ShapeDtypeStruct(shape, dtype))()


def _clear(address: int, size: int) -> None:
    """Hands the whole pages back to Linux, which gives zeros when they are next touched."""
    head = -address % mmap.PAGESIZE
    pages = (size - head) // mmap.PAGESIZE * mmap.PAGESIZE
    span = ctypes.c_void_p(address + head), ctypes.c_size_t(pages)
    if ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED):  # it refuses locked memory
        pages = 0
    ctypes.memset(address, 0, head)
    ctypes.memset(address + head + pages, 0, size - head - pages)
