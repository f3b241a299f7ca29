"""The arithmetic, behind one interface."""

import functools
import logging

import jax

from jaxllm.errors import InputError
from jaxllm.kernels.cpu import CpuKernels
from jaxllm.kernels.interface import Kernels
from jaxllm.kernels.xla import XlaKernels
from jaxllm.kernels.xla.inexact import InexactKernels

BACKENDS = ("auto", "cpu", "gpu", "tpu", "xla")
ARITHMETICS = ("portable", "fast")


@functools.cache
def choose(backend: str = "auto", inexact: bool = False, arithmetic: str | None = None) -> Kernels:
    """The kernels of a back end: `auto` is the device's own, or `xla` where there are none.

    `inexact` leaves everything to XLA, in whatever shape and order it likes.
    """
    if backend not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    platform = jax.default_backend()
    if inexact:
        if backend not in ("auto", "xla"):
            raise InputError(f"inexact leaves all to XLA, so it cannot use the {backend} back end")
        return InexactKernels(platform)
    if backend == "cpu" and platform != "cpu":
        raise InputError("the cpu back end needs JAX on the CPU: set JAX_PLATFORMS=cpu")
    if backend in ("gpu", "tpu") and backend != platform:
        extra = "cuda" if backend == "gpu" else "tpu"
        raise InputError(
            f"the {backend} back end needs a {backend.upper()}, but JAX is on the "
            f"{platform.upper()}: install jaxllm[{extra}], and check JAX_PLATFORMS"
        )
    if backend == "xla" or platform not in BACKENDS:
        return XlaKernels(platform)
    if platform == "gpu":
        logging.getLogger("jaxllm").warning("there are no gpu kernels; using the slower xla")
        return XlaKernels(platform)
    if platform == "tpu":
        # Pallas is slow to import, so only its users do.
        from jaxllm.kernels.tpu import TpuKernels

        return TpuKernels()
    try:
        return CpuKernels()
    except OSError:
        problem = "the C++ kernels were not built (reinstall jaxllm with a C++17 compiler)"
        if backend == "cpu":
            raise InputError(problem) from None
        logging.getLogger("jaxllm").warning(f"{problem}; using the slower xla back end")
        return XlaKernels(platform)
