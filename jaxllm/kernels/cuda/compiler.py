"""Compiles CUDA C++ with NVRTC, which JAX's CUDA build installs, and keeps the results on disk."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import tempfile
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import jax
import xxhash

SOURCES = Path(__file__).with_name("src")
# The CPU kernels fuse a product with a sum only where they say so, and flush subnormals.
_FLAGS = ("--std=c++17", "-default-device", "--fmad=false", "--ftz=true", "--ptxas-options=-v")


@functools.cache
def headers_digest() -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(map(Path.read_bytes, sorted(SOURCES.glob("*.cuh")))))


@functools.cache
def nvrtc() -> ctypes.CDLL:
    """That of JAX's CUDA release, from pip or else the system. Raises OSError if there is none."""
    name = f"libnvrtc.so.{13 if importlib.util.find_spec('jax_cuda13_plugin') else 12}"
    package = importlib.util.find_spec("nvidia")
    for folder in (package and package.submodule_search_locations) or ():
        for path in Path(folder).glob(f"*/lib/{name}"):
            for builtins in path.parent.glob("libnvrtc-builtins.so.*"):  # it opens these by name
                ctypes.CDLL(str(builtins), ctypes.RTLD_GLOBAL)
            return ctypes.CDLL(str(path))
    return ctypes.CDLL(name)


def compile_cubin(source: str, architecture: int) -> tuple[bytes, str]:
    """The code for a compute capability, such as 90, and the compiler's report on it."""
    library, program = nvrtc(), c_void_p()
    # The "a" target has Hopper's own matrix instructions.
    flags = [f"-arch=sm_{architecture}{'a' * (architecture == 90)}", f"-I{SOURCES}", *_FLAGS]

    def fetch(what: str) -> bytes:
        size = c_size_t()
        getattr(library, f"nvrtcGet{what}Size")(program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(library, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    library.nvrtcCreateProgram(byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        options = (c_char_p * len(flags))(*map(os.fsencode, flags))
        failed = library.nvrtcCompileProgram(program, len(flags), options)
        report = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failed:
            raise RuntimeError(f"NVRTC: {report}")
        return fetch("CUBIN"), report
    finally:
        library.nvrtcDestroyProgram(byref(program))


def cubin(source: str, architecture: int) -> bytes:
    major, minor = c_int(), c_int()
    nvrtc().nvrtcVersion(byref(major), byref(minor))
    recipe = f"{source} {architecture} {_FLAGS} {major.value}.{minor.value}"
    return kept(recipe, lambda: compile_cubin(source, architecture)[0])


def kept(recipe: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, from beside JAX's compiled programs if it is there and whole."""
    if not (folder := _folder()):
        return build()
    path = folder / xxhash.xxh3_128_hexdigest(f"{headers_digest()} {recipe}".encode())
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:8] == xxhash.xxh3_64_digest(stored[8:]):
            return stored[8:]
    code = build()
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, "code").write_bytes(xxhash.xxh3_64_digest(code) + code)
            Path(scratch, "code").replace(path)
    return code


def _folder() -> Path | None:
    programs = jax.config.values["jax_compilation_cache_dir"]
    return Path(programs, "cuda") if programs and "://" not in programs else None
