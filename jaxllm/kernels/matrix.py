"""Weight matrices on the device: plain or quantized, cut into panels of outputs."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from jaxllm.kernels.quantized import FORMATS, Quantized, Tensor

PLAIN_KINDS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


class Matrix(struct.PyTreeNode):
    """One matrix, or a stack of experts. A plain one has only the plane `low`.

    A plane of uint16 holds the bits of 16-bit floats.
    """

    planes: dict[str, Shaped[Array, "matrices panels _ width"]]
    kind: str = struct.field(pytree_node=False)
    outputs: int = struct.field(pytree_node=False)

    def rows(self, outputs: Int[Array, " tokens"]) -> Float[Array, "tokens inputs"]:
        """The weights of some outputs, which is how an embedding is looked up."""
        panel, lane = jnp.divmod(outputs, self.planes["low"].shape[-1])
        columns = {name: _columns(plane, panel, lane).T for name, plane in self.planes.items()}
        return expand(self.kind, columns).T.astype(jnp.float32)


def _columns(plane: Array, panel: Array, lane: Array) -> Shaped[Array, "tokens _"]:
    def gather() -> Array:
        return plane[0, panel, :, lane]

    def select(place: tuple[Array, Array]) -> Array:
        panel, lane = place
        bits = plane[0, panel].view(f"uint{8 * plane.dtype.itemsize}")
        return jnp.where(jnp.arange(plane.shape[-1]) == lane, bits, 0).max(1).view(plane.dtype)

    # To gather single columns, a TPU would transpose the whole plane in every step.
    return lax.platform_dependent(tpu=lambda: lax.map(select, (panel, lane)), default=gather)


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
    """A panel's weights. Every product here is exact, so fusing cannot change a bit."""
    half = jnp.bfloat16 if kind == "bf16" else jnp.float16
    panel = {name: x.view(half) if x.dtype == jnp.uint16 else x for name, x in panel.items()}
    if kind not in FORMATS:
        return panel["low"]
    form, width = FORMATS[kind], panel["low"].shape[-1]

    def fields(name: str, words: int, count: int, bits: int) -> Int[Array, "inputs width"]:
        """Cuts each byte into `count` fields, and orders them by field, then word, then byte."""
        grouped = panel[name].reshape(-1, 1, words, 1, width)
        shifts = bits * np.arange(count)[:, None, None, None] + 8 * np.arange(4)[:, None]
        cut = (grouped >> shifts.astype(np.uint32)) & ((1 << bits) - 1)
        return cut.reshape(-1, width).astype(jnp.int32)

    def spread(name: str, times: int) -> Float[Array, "inputs width"]:
        return jnp.repeat(panel[name].astype(jnp.float32), times, axis=0)

    codes = (fields("low", 1, 1, 8) ^ 128) - 128 if form.bits == 8 else fields("low", 4, 2, 4)
    if "high" in panel:
        codes |= fields("high", 1, 8 // (form.bits - 4), form.bits - 4) << 4
    weights = spread("d", form.block) * (codes - form.zero).astype(jnp.float32)
    if "scales" in panel:
        weights *= spread("scales", form.group)
    if form.has_mins:
        weights -= spread("dmin", form.block) * spread("mins", form.group)
    return weights
