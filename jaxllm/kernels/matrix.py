"""Weight matrices on the device: plain or quantized, cut into panels of outputs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from jaxllm import pytrees
from jaxllm.display import brief
from jaxllm.kernels.quantized import FORMATS, Format, Quantized, Tensor, levels

PLAIN_KINDS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
PLAIN_TYPES = {short: jnp.dtype(name) for name, short in PLAIN_KINDS.items()}
CODES = "low", "high"  # the other planes hold factors


class Matrix(pytrees.PyTreeNode):
    """One matrix, or a stack of experts. A plain one has only the plane `low`.

    A plane of uint16 holds the bits of 16-bit floats. No gradient can pass through bits, so while
    JAX is tracing, `master` keeps the floats that they were rounded from. No kernel reads it.
    """

    planes: dict[str, Shaped[Array, "matrices panels _ width"]]
    kind: str = pytrees.field(pytree_node=False)
    outputs: int = pytrees.field(pytree_node=False)
    master: Float[Array, "matrices outputs inputs"] | None = pytrees.field(
        default=None, kw_only=True
    )

    def __post_init__(self) -> None:
        # Outside a trace it would only take memory, and make the matrix another type to `jit`.
        if isinstance(self.master, jax.Array) and not isinstance(self.master, jax.core.Tracer):
            object.__setattr__(self, "master", None)

    def __repr__(self) -> str:
        return brief(self, kind=self.kind, outputs=self.outputs)

    def rows(self, outputs: Int[Array, " tokens"]) -> Float[Array, "tokens inputs"]:
        """The weights of some outputs, which is how an embedding is looked up."""
        panel, lane = jnp.divmod(outputs, self.planes["low"].shape[-1])
        columns = {name: _columns(plane, panel, lane).T for name, plane in self.planes.items()}
        return as_rows(self.kind, columns)


class Reordered(pytrees.PyTreeNode):
    """A matrix whose column i multiplies input `order[i]`."""

    matrix: Matrix
    order: Int[Array, "matrices inputs"]

    def inputs(self, x: Float[Array, "tokens inputs"], bounds: Int[Array, " bounds"]) -> Array:
        """Each row in the order of the matrix that will multiply it."""
        if len(self.order) == 1:
            return x.at[:, self.order[0]].get(mode="clip")
        which = (jnp.arange(len(x))[:, None] >= bounds[1:-1]).sum(1)
        return jnp.take_along_axis(x, self.order[which], 1, mode="clip")


def _columns(plane: Array, panel: Array, lane: Array) -> Shaped[Array, "tokens _"]:
    def gather() -> Array:
        return plane[0, panel, :, lane]

    def select(place: tuple[Array, Array]) -> Array:
        panel, lane = place
        bits = plane[0, panel].view(f"uint{8 * plane.dtype.itemsize}")
        return jnp.where(jnp.arange(plane.shape[-1]) == lane, bits, 0).max(1).view(plane.dtype)

    # To gather single columns, a TPU would transpose the whole plane in every step.
    return lax.platform_dependent(tpu=lambda: lax.map(select, (panel, lane)), default=gather)


def as_rows(kind: str, columns: dict[str, Shaped[Array, "_ tokens"]]) -> Float[Array, "tokens _"]:
    weights = expand(kind, columns).T.astype(jnp.float32)
    # A product with a float32 factor is rounded, so XLA must not fuse it with a later sum.
    rounded = "d" in columns and columns["d"].dtype == jnp.float32
    return lax.optimization_barrier(weights) if rounded else weights


def operand_type(kind: str) -> DTypeLike:
    """What an accelerator rounds both sides of a product to."""
    return jnp.float32 if kind in ("f32", "f16") else jnp.bfloat16


def product(
    a: Float[Array, "rows inner"], b: Float[Array, "_ _"], transposed: bool = False
) -> Float[Array, "rows columns"]:
    """`a @ b`, or `a @ b.T`, summed in float32 and with no further rounding of the operands."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    axes = ((1,), (int(transposed),)), ((), ())
    return lax.dot_general(a, b, axes, precision, preferred_element_type=jnp.float32)


def planes_of(tensor: Tensor) -> tuple[str, dict[str, Shaped[np.ndarray, "matrices outputs _"]]]:
    """A host tensor's kind, and its planes as stacks."""
    if isinstance(tensor, Quantized):
        kind, planes = tensor.kind, tensor.planes
    else:
        kind = PLAIN_KINDS[tensor.dtype.name]
        # XLA on a CPU would widen a whole bf16 array in order to read a part of it.
        planes = {"low": tensor.view(np.uint16) if kind == "bf16" else tensor}
    return kind, {name: plane.reshape(-1, *plane.shape[-2:]) for name, plane in planes.items()}


def expand(kind: str, panel: dict[str, Shaped[Array, "_ width"]]) -> Float[Array, "inputs width"]:
    """A panel's weights."""
    half = jnp.bfloat16 if kind == "bf16" else jnp.float16
    panel = {name: x.view(half) if x.dtype == jnp.uint16 else x for name, x in panel.items()}
    if kind not in FORMATS:
        return panel["low"]
    form, width = FORMATS[kind], panel["low"].shape[-1]

    def fields(name: str, bits: int) -> Int[Array, "inputs width"]:
        """Cuts each byte into fields, and orders them by field, then word, then byte."""
        grouped = panel[name].reshape(-1, 1, 4 if bits == 4 else 1, 1, width)
        shifts = np.arange(0, 8, bits)[:, None, None, None] + 8 * np.arange(4)[:, None]
        cut = (grouped >> shifts.astype(np.uint32)) & ((1 << bits) - 1)
        return cut.reshape(-1, width).astype(jnp.int32)

    codes = panel["low"].astype(jnp.int32) if form.floating else fields("low", form.low_bits)
    if form.bits == 8 and not form.floating:
        codes = (codes ^ 128) - 128
    if "high" in panel:
        codes |= fields("high", form.bits - form.low_bits) << form.low_bits
    factors = {name: x.astype(jnp.float32) for name, x in panel.items() if name not in CODES}
    return decode(form, codes, factors, lambda x, times: jnp.repeat(x, times, axis=0))


def decode(
    form: Format,
    codes: Int[Array, "inputs width"],
    factors: dict[str, Float[Array, "_ width"]],
    repeat: Callable[[Array, int], Array],
) -> Float[Array, "inputs width"]:
    """The weights, from the other planes' numbers as floats. `repeat` repeats each row.

    Every product that feeds a sum is exact, so fusing cannot change a bit.
    """
    d, scales = factors["d"], factors.get("scales")
    if form.factor == "e8m0":
        d = lax.bitcast_convert_type(d.astype(jnp.int32) << 23, jnp.float32) * 0.5
    steps = repeat(d, form.block)
    if scales is not None:
        if form.scales == "e4m3":
            scales = _e4m3(scales.astype(jnp.int32))
        if form.scales == "nibbles":
            both = scales.astype(jnp.int32)
            scales, mins = (x.astype(jnp.float32) for x in (both & 15, both >> 4 & 15))
            factors = factors | {"mins": mins}
        scales = repeat(scales, form.group)
        steps = scales / steps if form.factor == "divisor" else steps * scales

    if form.table:
        codes = _look_up(levels(form.table)[: 2**form.bits], codes)
    numbers = _e4m3(codes) if form.floating else (codes - form.zero).astype(jnp.float32)
    if form.offsets == "zeros":
        numbers -= repeat(factors["mins"], form.block)
    weights = steps * numbers
    if form.offsets == "mins":
        offsets = repeat(factors["dmin"], form.block)
        weights -= offsets * repeat(factors["mins"], form.group) if "mins" in factors else offsets
    return weights


def _look_up(table: np.ndarray, codes: Int[Array, "..."]) -> Int[Array, "..."]:
    """Picks a word of the table and shifts its byte out, since a TPU cannot gather."""
    first, *others = map(int, table.view(np.int32))
    word = jnp.full_like(codes, first)
    for index, other in enumerate(others, 1):
        word = jnp.where(codes >= 4 * index, other, word)
    return word << 24 - 8 * (codes & 3) >> 24


def _e4m3(bits: Int[Array, "..."]) -> Float[Array, "..."]:
    """From signed bytes. Weights are never NaN, so the format's one NaN is just its next value."""
    size = bits & 0x7F
    normal = lax.bitcast_convert_type((size << 20) + (127 - 7 << 23), jnp.float32)
    value = jnp.where(size < 8, size.astype(jnp.float32) * 2.0**-9, normal)
    return jnp.where(bits < 0, -value, value)
