"""Weight matrices on the device: plain or quantized, cut into panels of outputs."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jaxllm.kernels.quantized import FORMATS, Quantized, Tensor

PLAIN_KINDS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_STRIP = 256  # outputs; no panel on a CPU is wider


class Matrix(struct.PyTreeNode):
    """One matrix, or a stack of experts. A plain one has only the plane `low`; bf16 as bits."""

    planes: dict[str, Shaped[Array, "matrices panels _ width"]]
    kind: str = struct.field(pytree_node=False)
    outputs: int = struct.field(pytree_node=False)

    def rows(self, outputs: Int[Array, " tokens"]) -> Float[Array, "tokens inputs"]:
        """The weights of some outputs, which is how an embedding is looked up."""
        panel, lane = jnp.divmod(outputs, self.planes["low"].shape[-1])
        columns = {name: _columns(plane, panel, lane).T for name, plane in self.planes.items()}
        return expand(self.kind, columns).T.astype(jnp.float32)


def _columns(plane: Array, panel: Array, lane: Array) -> Shaped[Array, "tokens _"]:
    *_, depth, width = plane.shape
    if width <= _STRIP:
        return plane[0, panel, :, lane]

    # To gather single columns, a TPU would transpose the whole plane in every step.
    def from_strip(place: tuple[Array, Array]) -> Array:
        panel, lane = place
        start = jnp.minimum(lane // _STRIP * _STRIP, width - _STRIP)
        strip = lax.dynamic_slice(plane, (0, panel, 0, start), (1, 1, depth, _STRIP))[0, 0]
        bits = strip.view(f"uint{8 * plane.dtype.itemsize}")
        return jnp.where(jnp.arange(_STRIP) == lane - start, bits, 0).max(1).view(plane.dtype)

    return lax.map(from_strip, (panel, lane))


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
    if kind not in FORMATS:
        return panel["low"].view(jnp.bfloat16) if kind == "bf16" else panel["low"]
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
