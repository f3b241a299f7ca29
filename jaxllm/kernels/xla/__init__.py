"""The kernels in plain JAX, for any device.

XLA picks its order of summation and its fusions from array shapes. So every computation here runs
in a loop over tiles of one fixed shape, and the number of tiles is hidden from the compiler.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array

from jaxllm.kernels.interface import (
    AttentionParams,
    Count,
    Function,
    Kernels,
    Panels,
    Placement,
    Pool,
    Zeros,
    panel_shape,
)
from jaxllm.kernels.interface.recurrent import QKV, Gates, Matrices, RecurrenceParams, Tails
from jaxllm.kernels.matrix import Matrix, expand, operand_type, planes_of, product
from jaxllm.kernels.quantized import Tensor
from jaxllm.kernels.xla import attention as xla_attention
from jaxllm.kernels.xla import recurrent

FUNCTIONS: dict[Function, Callable[[Array], Array]] = {
    "exp": jnp.exp,
    "log": jnp.log,
    "tanh": jnp.tanh,
    "silu": jax.nn.silu,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "sigmoid": jax.nn.sigmoid,
    "softplus": jax.nn.softplus,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "gelu": partial(jax.nn.gelu, approximate=False),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
}
_PANEL_WIDTHS = {"gpu": 128, "tpu": 256}  # what their matrix units take at once
_OUTPUTS_AT_ONCE = 1024  # on an accelerator


@dataclass(frozen=True)
class XlaKernels(Kernels):
    """Activations are float32. On an accelerator, a product with bf16 or quantized weights takes
    its operands as bf16 and sums in float32; every other product runs at the highest precision.
    """

    platform: str = "cpu"
    page_size: int = 16
    key_block = 256  # as a TPU reads, which covers these kernels' own blocks too

    version = 2

    @property
    def name(self) -> str:
        return "xla"

    @property
    def revision(self) -> str:
        return f"{self.version}, JAX {jax.__version__}, {jax.devices()[0].device_kind}"

    @property
    def cache_type(self) -> str:
        return "bf16" if self.platform == "tpu" else "f16"

    @property
    def tile(self) -> int:
        return 16 if self.platform == "cpu" else 128

    def cell_shape(self, kv_heads: int, head_dim: int) -> tuple[int, int]:
        """A pool that does not fill a TPU's tiles of 8 by 128 is stored with its cells innermost,
        and then transposed whole in every step. One padded run for each cell avoids that.
        """
        if self.platform != "tpu" or (kv_heads % 8 == 0 and head_dim % 128 == 0):
            return kv_heads, head_dim
        return 1, -(-kv_heads * head_dim // 128) * 128

    def panels(self, tensor: Tensor, zeros: Zeros = np.zeros) -> tuple[str, Panels]:
        kind, planes = planes_of(tensor)
        outputs = tensor.shape[-2]
        # A CPU widens each panel to float32, which is quick only while it fits in a cache.
        narrow = math.gcd(-(-outputs // 32) * 32, 256)
        width = narrow if self.platform == "cpu" else _PANEL_WIDTHS.get(self.platform, 128)
        packed = {}
        for name, plane in planes.items():
            panels = zeros(panel_shape(plane, width), plane.dtype)
            for panel in range(panels.shape[1]):
                rows = plane[:, panel * width : (panel + 1) * width]
                panels[:, panel, :, : rows.shape[1]] = rows.swapaxes(1, 2)
            packed[name] = panels.view(self._stored_type(panels.dtype))
        return kind, packed

    def linear(self, x: Array, matrix: Matrix, bounds: Array) -> Array:
        matrices, panels, _, width = matrix.planes["low"].shape
        dtype = self._operand_type(matrix.kind)
        # Always as many, the last repeated if need be, so that a mesh does not change the shape.
        together = None if self.platform == "cpu" else _OUTPUTS_AT_ONCE // width
        indices = np.arange(panels + -panels % (together or 1)).clip(max=panels - 1)

        def multiply(which: Array | int, tile: Array) -> Array:
            def by_panel(index: Array) -> Array:
                panel = {name: plane[which, index] for name, plane in matrix.planes.items()}
                return product(tile.astype(dtype), expand(matrix.kind, panel).astype(dtype))

            products = lax.map(by_panel, indices, batch_size=together)
            return products.swapaxes(0, 1).reshape(len(tile), -1)[:, : matrix.outputs]

        def by_matrix(which: Array | int, out: Array) -> Array:
            start, end = bounds[which], bounds[which + 1]
            return _over_tiles(partial(multiply, which), self.tile, start, end, out, x)

        out = jnp.zeros((len(x), matrix.outputs), jnp.float32)
        return by_matrix(0, out) if matrices == 1 else lax.fori_loop(0, matrices, by_matrix, out)

    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        keys: Pool,
        values: Pool,
        at: Placement,
        params: AttentionParams,
    ) -> tuple[Array, Pool, Pool]:
        keys, values = xla_attention.store(k, v, keys, values, at)
        tiling = xla_attention.Tiling()
        return xla_attention.attend(q, keys, values, k.shape[1], at, params, tiling), keys, values

    def convolve(
        self, x: Array, weight: Array, bias: Array | None, tails: Tails, at: Placement, silu: bool
    ) -> tuple[Array, Tails]:
        return self.recur(partial(recurrent.convolve, weight, bias, silu), x, tails, at)

    def recurrence(
        self, qkv: QKV, gates: Gates, states: Matrices, at: Placement, params: RecurrenceParams
    ) -> tuple[Array, Matrices]:
        tokens = *qkv, gates.step, gates.beta
        return self.recur(partial(recurrent.recurrence, gates, params), tokens, states, at)

    def norm(self, x: Array, weight: Array, bias: Array | None, eps: float, count: Count) -> Array:
        normalize = partial(normalized, eps=eps, weight=weight, bias=bias)
        return _over_tiles(normalize, self.tile, 0, count, jnp.zeros_like(x), x)

    def apply(
        self, function: Function, x: Array, factor: Array | None = None, count: Count | None = None
    ) -> Array:
        def compute(x: Array, factor: ArrayLike = 1.0) -> Array:
            return FUNCTIONS[function](x) * factor

        operands = (x,) if factor is None else (x, factor)
        if count is None:
            return lax.optimization_barrier(compute(*lax.optimization_barrier(operands)))
        return _over_tiles(compute, self.tile, 0, count, jnp.zeros_like(x), *operands)

    def multiply_add(self, a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
        a, b, c = jnp.broadcast_arrays(*(jnp.asarray(x, jnp.float32) for x in (a, b, c)))
        flat = [x.ravel() for x in (a, b, c)]
        out = _over_tiles(lambda a, b, c: a * b + c, 4096, 0, a.size, flat[0], *flat)
        return out.reshape(a.shape)

    def total(self, x: Array) -> Array:
        def sums(rows: Array) -> Array:
            return jnp.broadcast_to(rows.sum(-1, keepdims=True), rows.shape)

        return self._by_rows(sums, x)[0]

    def log_softmax(self, x: Array) -> Array:
        return self._by_rows(jax.nn.log_softmax, x)

    def shortest_prefix(self, scores: Array, weights: Array, target: Array) -> Array:
        bits = lax.bitcast_convert_type(scores, jnp.uint32)
        ranks = jnp.where(bits >> 31, ~bits, bits | jnp.uint32(1 << 31))

        def bisect(step: Array, floor: Array) -> Array:
            trial = floor | jnp.uint32(1 << 31) >> step.astype(jnp.uint32)
            return jnp.where(weights.sum(where=ranks >= trial) >= target, trial, floor)

        floor = lax.fori_loop(0, 32, bisect, jnp.uint32(0))
        tied = jnp.where(ranks == floor, weights, 0)
        before = weights.sum(where=ranks > floor) + tied.cumsum() - tied
        return (ranks > floor) | (ranks == floor) & (before < target)

    def gumbel_argmax(self, logits: Array, key: Array) -> Array:
        tokens = jnp.arange(len(logits), dtype=jnp.uint32)
        bits, _ = threefry2x32_p.bind(*jnp.broadcast_arrays(key[0], key[1], jnp.uint32(1), tokens))
        uniform = ((bits >> 1).astype(jnp.float32) + 0.5) * 2.0**-31

        def noise(u: Array) -> Array:
            return -jnp.log(jnp.minimum(-jnp.log1p(-u), 25 * math.log(2)))

        return jnp.argmax(logits + self._by_rows(noise, uniform)).astype(jnp.int32)

    def _stored_type(self, dtype: np.dtype) -> DTypeLike:
        """A cast costs a GPU its fastest product, and a TPU can read float16 only as bits."""
        if self.platform != "cpu" and dtype == np.uint16:
            return jnp.bfloat16
        return np.uint16 if self.platform == "tpu" and dtype == np.float16 else dtype

    def _operand_type(self, kind: str) -> DTypeLike:
        return jnp.float32 if self.platform == "cpu" else operand_type(kind)

    def _by_rows(self, compute: Callable[[Array], Array], x: Array) -> Array:
        """`compute` takes some rows, and treats each by itself."""
        rows = x.reshape(-1, x.shape[-1])
        return _over_tiles(compute, 1, 0, len(rows), rows, rows).reshape(x.shape)


def normalized(x: Array, eps: float, weight: Array, bias: Array | None = None) -> Array:
    if bias is not None:
        x -= x.mean(-1, keepdims=True)
    x *= lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)
    return x * weight if bias is None else x * weight + bias


def only_real(x: Array, count: Count | None) -> Array:
    """Zeros for the tokens from `count` on."""
    if count is None:
        return x
    return jnp.where(jnp.expand_dims(jnp.arange(len(x)), range(1, x.ndim)) < count, x, 0)


def _over_tiles(
    compute: Callable[..., Array],
    tile: int,
    start: Array | int,
    end: Array | int,
    out: Array,
    *operands: Array,
) -> Array:
    """Replaces rows `start` to `end` of `out` by `compute`, which always sees `tile` rows."""
    start, end = lax.optimization_barrier((jnp.int32(start), jnp.int32(end)))
    length = len(out)

    def pad(x: Array) -> Array:
        return jnp.pad(x, [(0, -length % tile)] + [(0, 0)] * (x.ndim - 1))

    padded = [pad(x) for x in operands]

    def run(index: Array, out: Array) -> Array:
        first = index * tile
        new = compute(*(lax.dynamic_slice_in_dim(x, first, tile) for x in padded))
        rows = jnp.expand_dims(first + jnp.arange(tile), range(1, out.ndim))
        old = lax.dynamic_slice_in_dim(out, first, tile)
        merged = jnp.where((rows >= start) & (rows < end), new, old)
        return lax.dynamic_update_slice_in_dim(out, merged, first, 0)

    stop = jnp.where(end > start, -(-end // tile), 0)
    return lax.fori_loop(start // tile, stop, run, pad(out))[:length]
