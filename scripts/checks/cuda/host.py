"""Cards that are not there. Their kernels are built by the host's compiler, and run on the CPU."""

import ctypes
import functools
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax

from jaxllm.kernels.cuda import compiler
from jaxllm.kernels.cuda.driver import Card

HERE = Path(__file__).parent
# Cores and KiB of shared memory on each, by compute capability: A100, L40S, H100, B200, RTX 5090.
CARDS = {80: (108, 164), 89: (142, 100), 90: (132, 228), 100: (148, 228), 120: (170, 100)}
NO_CODE = bytes(8)  # an image that loads, and cannot be launched

_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-w", "-pipe"]
_FLAGS += ["-fno-strict-aliasing", "-fno-gnu-unique", "-U_FORTIFY_SOURCE", "-fcf-protection=none"]
_FLAGS += ["-mfma", "-mf16c"] * (platform.machine() == "x86_64")


def _library(source: str, flags: list[str], *depends_on: Path) -> bytes:
    def build() -> bytes:
        with tempfile.NamedTemporaryFile() as built:
            cxx = shlex.split(os.environ.get("CXX", "c++"))
            command = [*cxx, *_FLAGS, *flags, f"-I{compiler.SOURCES}", "-x", "c++", "-"]
            done = subprocess.run(
                [*command, "-o", built.name], input=source, text=True, capture_output=True
            )
            if done.returncode:
                raise RuntimeError(done.stderr)
            return Path(built.name).read_bytes()

    recipe = [
        source,
        *_FLAGS,
        *(x for x in flags if "/" not in x),
        *map(Path.read_text, depends_on),
    ]
    return compiler.kept(" ".join(recipe), build)


@functools.cache
def mock_driver() -> ctypes.CDLL:
    """It holds the real launcher too."""
    source = (HERE / "mock_driver.cc").read_text()
    flags = ["-O1", f"-I{jax.ffi.include_dir()}"]
    code = _library(f"// {jax.__version__}\n{source}", flags, compiler.SOURCES / "launcher.cc")
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(code)
        library = ctypes.CDLL(file.name, ctypes.RTLD_GLOBAL)
    handler = jax.ffi.pycapsule(library.jaxllm_launch_on_host)
    jax.ffi.register_ffi_target("jaxllm_launch", handler, platform="cpu")
    return library


def host_image(source: str, architecture: int) -> bytes:
    """What the mock driver takes for a cubin."""
    shim = HERE / "shim.h"
    flags = ["-O1", "-nodefaultlibs", f"-D__CUDA_ARCH__={architecture}0", f"-include{shim}"]
    code = _library(source, flags, shim)
    return len(code).to_bytes(8, "little") + code


def card(
    architecture: int, cores: int | None = None, build: Callable[[str, int], bytes] = host_image
) -> Card:
    """With few `cores`, small problems take the tiles that large ones would."""
    driver, (real_cores, kib) = mock_driver(), CARDS[architecture]
    ordinal = driver.add_card(cores or real_cores, architecture, kib << 10)
    return Card(driver, driver, [ordinal], build)
