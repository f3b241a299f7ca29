"""The arithmetic, behind one interface."""

import functools
import logging

import jax

from jaxllm.errors import InputError
from jaxllm.kernels.cpu import CpuKernels
from jaxllm.kernels.interface import Kernels
from jaxllm.kernels.xla import XlaKernels

BACKENDS = ("auto", "cpu", "xla")


@functools.cache
def choose(backend: str = "auto") -> Kernels:
    """The kernels of a back end: `auto` is `cpu` on a CPU where they were built, else `xla`."""
    if backend not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    platform = jax.default_backend()
    if backend == "cpu" and platform != "cpu":
        raise InputError("the cpu back end needs JAX on the CPU: set JAX_PLATFORMS=cpu")
    if backend == "xla" or platform != "cpu":
        return XlaKernels(platform)
    try:
        return CpuKernels()
    except OSError:
        problem = "the C++ kernels were not built (reinstall jaxllm with a C++17 compiler)"
        if backend == "cpu":
            raise InputError(problem) from None
        logging.getLogger("jaxllm").warning(f"{problem}; using the slower xla back end")
        return XlaKernels(platform)
