"""The engine's programs: `jax.jit`, but ready ahead of their call, and kept between processes."""

import functools
import inspect
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import jax
from jax.extend.backend import register_backend_cache
from jax.stages import Compiled, Lowered

from jaxllm.engine.runner.maps import PROGRAMS_READY
from jaxllm.kernels.interface import KernelIdentity

_NEWEST_JAX = (0, 12, 2)  # on which `files.executables` has been tested


class Program:
    """Takes the keywords of `jax.jit`. Call it with positional arguments, outside any trace."""

    def __init__(self, function: Callable, **how: Any) -> None:
        self.jitted, self.description = jax.jit(function, **how), (function, how)
        names = enumerate(inspect.signature(function).parameters)
        static = jax.tree.leaves([how.get("static_argnums"), how.get("static_argnames")])
        self.static = {place for place, name in names if place in static or name in static}

    def __call__(self, *arguments: Any) -> Any:
        return Call(self, arguments).run()

    def call(self, *arguments: Any) -> "Call":
        return Call(self, arguments)


@functools.cache
def compiled(function: Callable, kernels: KernelIdentity, **how: Any) -> Program:
    """With the compiler options that these kernels ask for."""
    return Program(function, compiler_options=kernels.compiler_options, **how)


class Call(NamedTuple):
    """A program with its arguments. If it is only to be prepared, shapes may stand for arrays."""

    program: Program
    arguments: tuple[Any, ...]

    def run(self) -> Any:
        if not keeper():  # `jit` finds whatever `prepare` has compiled.
            return self.program.jitted(*self.arguments)
        slot, leaves = self.flattened()
        if not slot.executable:
            _fill({slot: self})
        assert slot.executable
        return slot.executable(*leaves)

    def lower(self) -> Lowered:
        return self.program.jitted.lower(*self.arguments)

    def flattened(self) -> tuple["_Slot", list[Any]]:
        numbered, places = list(enumerate(self.arguments)), self.program.static
        static = tuple((place, x) for place, x in numbered if place in places)
        leaves, tree = jax.tree.flatten([x for place, x in numbered if place not in places])
        types = tuple([getattr(x, "aval", None) or jax.typeof(x) for x in leaves])
        context = (kept := keeper()) and kept.trace_context()
        return _slot(self.program, static, tree, types, context), leaves


def prepare(calls: Iterable[Call]) -> None:
    """Leaves these calls nothing to compile."""
    if _is_eager():
        return
    if missing := {slot: call for call in calls if not (slot := call.flattened()[0]).executable}:
        _fill(missing)


def preload(*settings: Any) -> None:
    """Loads, in the background, the programs that a process with these settings ran first."""
    if kept := keeper():
        kept.preload(repr(settings))


def keeper() -> ModuleType | None:
    """The module that keeps programs, where it can. It needs a JAX whose internals it knows.

    It also needs one CPU device: no array has a sharding to key on, and tracing loads no kernel.
    """
    on_one_cpu = jax.device_count() == 1 and jax.default_backend() == "cpu"
    if not on_one_cpu or jax.__version_info__ > _NEWEST_JAX or _is_eager():
        return None
    from jaxllm.files import executables

    return executables


def _is_eager() -> bool:
    config: Any = jax.config  # whose settings have no declared types
    return config.jax_disable_jit


def _fill(calls: dict["_Slot", Call]) -> None:
    started = time.perf_counter()
    if kept := keeper():
        signatures = [(x.program.description, x.static, x.tree, x.types) for x in calls]
        made = kept.fetch_or_compile(signatures, [call.lower for call in calls.values()])
    else:
        made = [call.lower().compile() for call in calls.values()]
    for slot, executable in zip(calls, made, strict=True):
        slot.executable = executable
    jax.monitoring.record_event_duration_secs(PROGRAMS_READY, time.perf_counter() - started)


@dataclass(eq=False)
class _Slot:
    """The place of a program's executable for one kind of arguments."""

    program: Program
    static: tuple[Any, ...]
    tree: Any
    types: tuple[Any, ...]
    context: Any  # JAX's settings that bear on tracing
    executable: Compiled | None = None


_slot = functools.lru_cache(maxsize=2048)(_Slot)
register_backend_cache(_slot, "jaxllm's programs")  # so that `jax.clear_caches` lets them go
