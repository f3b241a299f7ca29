"""The key of a kept program: a text that spells out all that tracing and compiling depend on.

What cannot be spelled out, such as a caller's own code, gives no key, and so is never kept.
"""

import contextlib
import dataclasses
import functools
import os
import sys
import threading
import types
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import xxhash
from jax.tree_util import PyTreeDef
from jaxlib import xla_client

from jaxllm._version import IMPORTED_AT

_VERSION = 1
_PACKAGE = Path(__file__).parents[1]
# The modules whose functions run while a program is traced, and those that they may come from.
_TRACED = tuple(f"jaxllm.{x}" for x in ("kernels", "kv", "models", "sampling", "engine.runner"))
_KNOWN = {"jaxllm", "jax", "jaxlib", "numpy", "flax", *sys.stdlib_module_names} - {"unittest"}
_WRAPPED = ("__wrapped__", "__func__", "func", "fget")  # by `jit`, a method, `partial`, a property
# JAX remembers the traces of inner functions, so a patch may live on in them after it is undone.
was_patched = threading.Event()


class _UnknownError(Exception):
    """A key cannot cover this."""


def keys_of(signatures: list[Any]) -> list[str | None]:
    """A signature holds a function, its compiler options, and its arguments' tree and types."""
    keys: list[str | None] = [None] * len(signatures)
    with contextlib.suppress(_UnknownError, OSError):
        _require_unpatched()
        settings = sorted(jax.config.values.items()), os.environ.get("XLA_FLAGS")
        shared = repr((_VERSION, _source(), _platform(), settings))
        for index, signature in enumerate(signatures):
            with contextlib.suppress(_UnknownError):
                keys[index] = shared + _spelled(signature)
    return keys


def _spelled(value: Any) -> str:
    kind = type(value)
    if value is None or kind in (bool, int, float, str) or isinstance(value, np.generic):
        return repr(value)
    if kind in (list, tuple):
        return f"[{','.join(map(_spelled, value))}]"
    if kind is dict:
        return _spelled([*value.items()])
    if kind is frozenset:
        return f"{{{','.join(sorted(map(_spelled, value)))}}}"
    if not isinstance(value, Hashable):
        raise _UnknownError
    return _spelled_object(value)


@functools.lru_cache(maxsize=1024, typed=True)  # as most layers are alike
def _spelled_object(value: Any) -> str:
    """Field by field, since a `repr` of our own classes leaves some out."""
    if isinstance(value, jax.core.ShapedArray):
        return repr((value.shape, str(value.dtype), value.weak_type))
    if isinstance(value, PyTreeDef):
        return _spelled([value.node_data(), *value.children()])
    if isinstance(value, type | types.FunctionType):
        return _name(value)
    if isinstance(value, tuple):
        return _spelled([type(value), *value])
    if dataclasses.is_dataclass(value):
        return _spelled([type(value), *(getattr(value, x.name) for x in dataclasses.fields(value))])
    raise _UnknownError


def _name(code: Any) -> str:
    """Of a class or function that the source defines, and that closes over nothing."""
    if code.__module__.partition(".")[0] not in ("jaxllm", "builtins") or "<" in code.__qualname__:
        raise _UnknownError
    return f"{code.__module__}.{code.__qualname__}"


def _require_unpatched() -> None:
    """A function that a caller has put in place of one of ours is not in the source."""
    modules = [x for name, x in sys.modules.copy().items() if name.startswith(_TRACED)]
    members = [x for module in modules for x in vars(module).values()]
    classes = {x for x in members if isinstance(x, type) and x.__module__.startswith(_TRACED)}
    members += [x for each in classes for x in vars(each).values()]
    if any(map(_is_foreign, {id(x): x for x in members}.values())):
        was_patched.set()
        raise _UnknownError


def _is_foreign(member: Any) -> bool:
    """Whether it is a caller's function, however wrapped, or a caller's subclass of our own."""
    if issubclass(kind := type(member), type):  # A mock would deceive `isinstance`.
        homes = [x.__module__.partition(".")[0] for x in member.__mro__]
        return homes[0] != "jaxllm" and "jaxllm" in homes
    if kind is types.FunctionType:
        home = member.__globals__.get("__name__", "").partition(".")[0]
    elif callable(member) or isinstance(member, property | classmethod | functools.partialmethod):
        home = kind.__module__.partition(".")[0]
    else:
        return False
    if home not in _KNOWN and not home.startswith("namedtuple_"):
        return True
    return any(_is_foreign(getattr(member, name, None)) for name in _WRAPPED)


def _source() -> str:
    """A digest of the package, unless a file may have changed since this process read it."""
    paths = _source_files()
    if any(path.stat().st_ctime >= IMPORTED_AT for path in paths):
        raise _UnknownError
    return _digest(paths)


@functools.cache
def _source_files() -> tuple[Path, ...]:
    if not (paths := tuple(sorted(_PACKAGE.rglob("*.py")))):  # frozen, or in a zip file
        raise _UnknownError
    return paths


@functools.cache
def _digest(paths: tuple[Path, ...]) -> str:
    return xxhash.xxh3_128_hexdigest(b"\0".join(path.read_bytes() for path in paths))


@functools.cache
def _platform() -> tuple[Any, ...]:
    """The topology covers the CPU's model and features, as machines may share a home folder."""
    topology = xla_client.get_topology_for_devices(jax.devices()).fingerprint()
    return jax.__version__, jaxlib.__version__, np.__version__, sys.version_info[:2], topology
