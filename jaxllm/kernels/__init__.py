"""The arithmetic, behind one interface."""

import functools
import logging

import jax

from jaxllm.errors import InputError
from jaxllm.kernels.cpu import CpuKernels, FastCpuKernels
from jaxllm.kernels.interface import Kernels
from jaxllm.kernels.xla import XlaKernels
from jaxllm.kernels.xla.inexact import InexactKernels

BACKENDS = ("auto", "cpu", "gpu", "tpu", "xla")
ARITHMETICS = ("portable", "fast")


@functools.cache
def choose(backend: str = "auto", inexact: bool = False, arithmetic: str | None = None) -> Kernels:
    """The kernels of a back end: `auto` is the device's own, or `xla` where they cannot run.

    `portable` arithmetic is the CPU's default, and `fast` an accelerator's.
    `inexact` leaves everything to XLA, in whatever shape and order it likes.
    """
    platform = jax.default_backend()
    _refuse_conflicts(backend, platform, inexact, arithmetic)
    if inexact:
        return InexactKernels(platform)
    if backend == "xla" or platform not in BACKENDS:
        return XlaKernels(platform)
    if platform == "tpu":
        # Pallas is slow to import, so only its users do.
        from jaxllm.kernels.tpu import TpuKernels

        return TpuKernels()
    try:
        if platform == "cpu":
            return FastCpuKernels() if arithmetic == "fast" else CpuKernels()
        from jaxllm.kernels.cuda import CudaKernels

        return CudaKernels(fast=arithmetic != "portable")
    except (OSError, AttributeError) as error:  # a library, or a function of an old one, is absent
        problem = f"the CUDA kernels cannot run ({error})"
        if platform == "cpu":
            problem = "the C++ kernels were not built (reinstall jaxllm with a C++17 compiler)"
        if backend == "cpu":
            raise InputError(problem) from None
        logging.getLogger("jaxllm").warning(f"{problem}; using the slower xla back end")
        return XlaKernels(platform)


def _refuse_conflicts(backend: str, platform: str, inexact: bool, arithmetic: str | None) -> None:
    if backend not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    if arithmetic not in (None, *ARITHMETICS):
        raise InputError(f"arithmetic must be {' or '.join(ARITHMETICS)}, not {arithmetic!r}")
    if inexact and backend not in ("auto", "xla"):
        raise InputError(f"inexact leaves all to XLA, so it cannot use the {backend} back end")
    if arithmetic and (inexact or backend == "xla"):
        other = "inexact" if inexact else "the xla back end"
        raise InputError(f"{other} sums in XLA's own order, so it has no {arithmetic} arithmetic")
    if backend == "cpu" and platform != "cpu":
        raise InputError("the cpu back end needs JAX on the CPU: set JAX_PLATFORMS=cpu")
    if backend in ("gpu", "tpu") and backend != platform:
        extra = "cuda" if backend == "gpu" else "tpu"
        raise InputError(
            f"the {backend} back end needs a {backend.upper()}, but JAX is on the "
            f"{platform.upper()}: install jaxllm[{extra}], and check JAX_PLATFORMS"
        )
    offered = {"cpu": ARITHMETICS, "gpu": ARITHMETICS, "tpu": ["fast"]}.get(platform, [])
    if arithmetic and arithmetic not in offered:
        raise InputError(f"a {platform.upper()} has no {arithmetic} arithmetic: leave it unset")
