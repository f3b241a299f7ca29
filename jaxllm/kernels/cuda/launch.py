"""Turns a list of kernel launches into one call that XLA can run, or record in a CUDA graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxllm.kernels.cuda.driver import Card

_SOURCE = """#include "{header}"
using Kernel = {kernel};
static_assert(Kernel::kThreads == {threads} && sizeof(Kernel::Shared) <= {shared_bytes});
struct Words {{ Word at[{count}]; }};
ENTRY({entry}) {{
  if ({followed}) let_next_kernel_start();  // only ever one of ours: XLA's would not wait
  Kernel op{{}};
{assignments}
  op.run(*reinterpret_cast<Kernel::Shared*>(shared_memory));
  await_previous_kernel();  // so that the last kernel ends last, even if it had nothing to do
}}
"""


@dataclass(eq=False)
class Buffer:
    """Memory for kernels to write: a result or scratch space. It may take over an operand's."""

    shape: tuple[int, ...]
    dtype: DTypeLike = jnp.float32
    overwrites: Array | None = None


class Launch(NamedTuple):
    header: str
    kernel: str  # a struct of that header, with its template arguments
    grid: tuple[int, ...]
    threads: int
    # By field: an array, a Buffer or a number. One that is None stays zero, as a constant.
    arguments: Mapping[str, Any]
    shared_bytes: int = 16

    @property
    def entry(self) -> str:
        """Its name in a profile."""
        return f"jaxllm_{self.kernel.partition('<')[0]}"

    def source(self, fields: Sequence[str], followed: bool) -> str:
        lines = (f"  set(op.{field}, words.at[{i}]);" for i, field in enumerate(fields))
        parts = {"entry": self.entry, "count": len(fields), "assignments": "\n".join(lines)}
        return _SOURCE.format(**self._asdict(), **parts, followed=int(followed))


def template(name: str, *arguments: Any) -> str:
    spelled = (str(x).lower() if isinstance(x, bool) else str(x) for x in arguments)
    return f"{name}<{', '.join(spelled)}>"


def run(card: Card, launches: Sequence[Launch], results: Sequence[Buffer]) -> list[Array]:
    """Runs the launches in order. Each but the first calls `await_previous_kernel` itself."""
    values = [x for launch in launches for x in launch.arguments.values() if x is not None]
    outputs = {id(x): x for x in (*results, *values) if isinstance(x, Buffer)}
    operands = {id(x): x for x in values if isinstance(x, jax.Array | np.ndarray | np.generic)}
    operands |= {-key: x.overwrites for key, x in outputs.items() if x.overwrites is not None}
    buffers = {key: index for index, key in enumerate([*operands, *outputs])}

    plan: list[int] = []
    for launch in launches:
        given = {field: x for field, x in launch.arguments.items() if x is not None}
        source = launch.source(list(given), followed=launch is not launches[-1])
        key = card.load(source, launch.entry, launch.shared_bytes)
        early = bool(plan) and card.architecture >= 90
        plan += key, *(*launch.grid, 1, 1)[:3], launch.threads, launch.shared_bytes, early
        plan.append(len(given))
        for x in given.values():
            plan += (buffers[id(x)], 0) if id(x) in buffers else (-1, _word(x))

    # The kernels read raw memory, and cannot check types for themselves.
    assert all(x.dtype.itemsize <= 4 for x in operands.values())
    call = jax.ffi.ffi_call(
        "jaxllm_launch",
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs.values()],
        input_output_aliases={buffers[-x]: i for i, x in enumerate(outputs) if -x in buffers},
        vmap_method="sequential",
    )
    return list(call(*operands.values(), plan=np.array(plan, np.int64))[: len(results)])


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def _word(number: float) -> int:
    return int(np.float32(number).view(np.uint32)) if isinstance(number, float) else int(number)
