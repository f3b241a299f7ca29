"""The card: what it has, and loading kernels onto it through the CUDA driver."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

import jax
import xxhash

from jaxllm.kernels.cuda import compiler

LAUNCHER = Path(__file__).with_name("liblauncher.so")
OLDEST = 80  # Ampere: the first with bf16 tensor cores and asynchronous copies
CONSTANTS = {  # of cuda.h
    "DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT": 16,
    "DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": 75,
    "DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": 76,
    "DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": 81,
    "FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": 8,
}
*_PROPERTIES, _DYNAMIC_SHARED_MEMORY = CONSTANTS.values()
_RESERVED = 1024  # bytes of shared memory that the driver takes for each block


class Card:
    """One kind of GPU, of which a host may have several."""

    def __init__(
        self,
        driver: ctypes.CDLL,
        launcher: ctypes.CDLL,
        ordinals: Sequence[int],
        build: Callable[[str, int], bytes] = compiler.cubin,
    ) -> None:
        self._driver, self._launcher, self._build = driver, launcher, build
        self._loaded: set[int] = set()
        self._call("cuInit", 0)
        self._devices = [self._get(c_int, "cuDeviceGet", ordinal) for ordinal in ordinals]
        self.cores, major, minor, self._shared_bytes = (
            self._get(c_int, "cuDeviceGetAttribute", attribute, self._devices[0]).value
            for attribute in _PROPERTIES
        )
        self.architecture = 10 * major + minor

    def shared_bytes(self, resident: int = 1) -> int:
        """The shared memory of each block, when a core holds that many."""
        return self._shared_bytes // resident - _RESERVED

    def load(self, source: str, entry: str, shared_bytes: int) -> int:
        """Readies a kernel for the launcher, and gives its key.

        JAX stores keys in compiled programs, so a key names the same code in every process.
        """
        recipe = f"{compiler.headers_digest()} {self.architecture} {self._shared_bytes} {source}"
        key = xxhash.xxh3_64_intdigest(recipe.encode()) >> 1
        if key not in self._loaded:
            code = self._build(source, self.architecture)
            library = self._get(c_void_p, "cuLibraryLoadData", code, None, None, 0, None, None, 0)
            kernel = self._get(c_void_p, "cuLibraryGetKernel", library, entry.encode())
            for device in self._devices:
                setting = _DYNAMIC_SHARED_MEMORY, shared_bytes
                self._call("cuKernelSetAttribute", *setting, kernel, device)
            self._launcher.jaxllm_add_kernel(c_int64(key), self._driver.cuLaunchKernelEx, kernel)
            self._loaded.add(key)
        return key

    def _get(self, kind: Any, function: str, *arguments: Any) -> Any:
        result = kind()
        self._call(function, byref(result), *arguments)
        return result

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._driver, function)(*arguments):
            name = c_char_p(b"an unknown error")
            self._driver.cuGetErrorName(status, byref(name))
            raise OSError(f"{function} gave {(name.value or b'').decode()} ({status})")


@functools.cache
def launcher() -> ctypes.CDLL:
    if not LAUNCHER.exists():
        raise OSError("their launcher was not built: reinstall jaxllm with a C++17 compiler")
    library = ctypes.CDLL(str(LAUNCHER))
    handler = jax.ffi.pycapsule(library.jaxllm_launch)
    jax.ffi.register_ffi_target("jaxllm_launch", handler, platform="CUDA")
    return library


@functools.cache
def local_card() -> Card:
    """The card that JAX runs on. Raises OSError, with the cause, if the kernels cannot."""
    ordinals = [device.local_hardware_id for device in jax.local_devices()]
    card = Card(ctypes.CDLL("libcuda.so.1"), launcher(), ordinals)
    if card.architecture < OLDEST:
        raise OSError(f"they need sm_{OLDEST} or later, and this card is sm_{card.architecture}")
    compiler.nvrtc()
    return card
