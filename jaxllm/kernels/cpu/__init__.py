"""The kernels in C++, called through XLA's foreign function interface."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxllm import asserts
from jaxllm.kernels.cells import cache_type_of, check_pools
from jaxllm.kernels.cpu import library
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
from jaxllm.kernels.interface.layers import Activated, Inputs, Normed
from jaxllm.kernels.interface.recurrent import (
    KEY_STEP,
    QKV,
    Gates,
    Matrices,
    RecurrenceParams,
    Tails,
)
from jaxllm.kernels.matrix import Matrix, planes_of
from jaxllm.kernels.quantized import FORMATS, Tensor, levels, without_block

# As in kernels.h.
_PANEL = 32
_MOST_PRODUCTS = 3
_TYPES = (
    *("f32", "f16", "bf16", "q8_0", "q4_0", "q5_0", "q4_k", "q5_k", "q6_k", "q4_1", "q5_1", "q2_k"),
    *("q3_k", "iq1", "iq2", "iq3_xxs", "iq3_s", "iq4_nl", "iq4_xs", "mxfp4", "nvfp4", "nvfp4div"),
    *("int4", "uint4", "int8", "fp8"),
)
_PLANES = ("low", "d", "high", "scales", "dmin", "mins")
_ABSENT = np.zeros(0, np.float32)


@dataclass(frozen=True)
class CpuKernels(Kernels):
    """Activations are float32, rounded to int8 in blocks of 32 where the weights are integers."""

    instruction_set: str = field(default_factory=lambda: library.instruction_sets()[-1])
    page_size: int = 16

    name = "cpu"
    revision = "1"
    fast = False
    sums_in_lanes = True

    def __post_init__(self) -> None:
        if self.instruction_set not in library.instruction_sets():
            raise ValueError(f"this CPU runs only {', '.join(library.instruction_sets())}")

    @property
    def compiler_options(self) -> dict[str, Any]:
        # XLA would wake its own threads for the sampler's loops, on cores that these kernels hold.
        options: dict[str, Any] = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
        if jax.__version_info__ < (0, 11):  # its older emitters compile a sampler in half the time
            options["xla_cpu_use_fusion_emitters"] = False
        return options

    def _call(
        self, name: str, out: Any, *operands: Any, aliases: dict | None = None, **attributes: float
    ) -> Any:
        typed = {
            key: np.float32(value) if isinstance(value, float) else np.int32(value)
            for key, value in attributes.items()
        }
        call = jax.ffi.ffi_call(
            f"jaxllm_{name}", out, input_output_aliases=aliases, vmap_method="sequential"
        )
        operands = tuple(_ABSENT if operand is None else operand for operand in operands)
        # The C++ side reads raw memory, and cannot check types for itself.
        assert all(jnp.result_type(operand).itemsize <= 4 for operand in operands), name
        isa = np.int32(library.INSTRUCTION_SETS.index(self.instruction_set))
        return call(*operands, isa=isa, **typed)

    def panels(self, tensor: Tensor, zeros: Zeros = np.zeros) -> tuple[str, Panels]:
        kind, planes = planes_of(tensor)
        packed = {}
        for name, plane in planes.items():
            stack = zeros(panel_shape(plane, _PANEL), plane.dtype)
            for rows, panels in zip(plane, stack, strict=True):
                library.pack(rows, panels)
            packed[name] = stack
        return kind, packed

    def linear(self, x: Array, matrix: Matrix, bounds: Array) -> Array:
        return self.linears(x, [matrix], bounds)[0]

    def linears(self, x: Array, matrices: Sequence[Matrix], bounds: Array) -> list[Array]:
        return self.fused_linears(x, matrices, bounds)

    def fused_linears(
        self, x: Inputs, matrices: Sequence[Matrix], bounds: Array, residual: Array | None = None
    ) -> list[Array]:
        """Neighbours of one kind share a call, which rounds x once and wakes the workers once."""
        weight = bias = factor = None
        before: dict[str, float] = {"function": -1, "eps": 0.0}
        if isinstance(x, Normed):
            x, weight, bias, eps = x
            before["eps"] = float(eps)
        elif isinstance(x, Activated):
            function, x, factor = x
            before["function"] = get_args(Function).index(function)
        floats = x, weight, bias, factor, residual
        asserts.assert_type([each for each in floats if each is not None], jnp.float32)
        asserts.assert_type(bounds, jnp.int32)
        assert weight is None or weight.shape == x.shape[1:]
        assert factor is None or factor.shape == x.shape
        assert residual is None or [residual.shape] == [(len(x), m.outputs) for m in matrices]
        asserts.assert_scalar_in(len(matrices), 1, _MOST_PRODUCTS)
        results = []
        for kind, run in itertools.groupby(matrices, lambda matrix: matrix.kind):
            alike = list(run)
            names = [name for name in _PLANES if name in alike[0].planes]
            planes = [matrix.planes[name] for matrix in alike for name in names]
            asserts.assert_shape(planes, (len(bounds) - 1, None, None, _PANEL))
            out = [_floats(len(x), matrix.outputs) for matrix in alike]
            present = sum(1 << _PLANES.index(name) for name in names)
            form, number = FORMATS.get(kind), _TYPES.index(without_block(kind))
            attributes = {"type": number, "present": present, "block": form.block if form else 0}
            operands = *floats, bounds, levels(form.table) if form and form.table else None, *planes
            settings = attributes | before | {"fast": self.fast}
            results += self._call("linear", out, *operands, aliases=None, **settings)
        return results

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
        check_pools(k, v, keys, values)
        asserts.assert_type([q, k, v, params.rope], jnp.float32)
        pools = [keys, values]
        written = [pool for pool, new in zip(pools, (k, v), strict=True) if new.size]
        out, *pools[: len(written)] = self._call(
            "attention",
            [_floats(*q.shape), *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in written)],
            *(q, k, v, keys, values, *at, params.rope, params.sinks),
            aliases={3 + index: 1 + index for index in range(len(written))},
            type=_TYPES.index(cache_type_of(keys.dtype)),
            window=params.window or 0,
            scale=float(params.scale),
            cap=float(params.cap or 0),
        )
        return out, pools[0], pools[1]

    def convolve(
        self, x: Array, weight: Array, bias: Array | None, tails: Tails, at: Placement, silu: bool
    ) -> tuple[Array, Tails]:
        asserts.assert_type([x, weight, tails], jnp.float32)
        asserts.assert_shape(tails, (None, len(weight) - 1, x.shape[1]))
        out = _floats(*x.shape), _floats(*tails.shape)
        operands = tails, x, weight, bias, at.seq, at.column, at.real
        return self._call("convolve", out, *operands, aliases={0: 1}, silu=silu)

    def recurrence(
        self, qkv: QKV, gates: Gates, states: Matrices, at: Placement, params: RecurrenceParams
    ) -> tuple[Array, Matrices]:
        (_, heads, value_dim), key_dim = qkv[2].shape, qkv[1].shape[2]
        asserts.assert_type([*qkv, states], jnp.float32)
        asserts.assert_shape(states, (None, heads, value_dim // _PANEL, key_dim, _PANEL))
        asserts.assert_is_divisible(key_dim, KEY_STEP)
        out = _floats(*qkv[2].shape), _floats(*states.shape)
        operands = states, *qkv, *gates, at.seq, at.column, at.real
        settings: dict[str, Any] = {name: float(x) for name, x in params._asdict().items()}
        return self._call("recurrence", out, *operands, aliases={0: 1}, **settings)

    def norm(self, x: Array, weight: Array, bias: Array | None, eps: float, count: Count) -> Array:
        asserts.assert_type([x, weight], jnp.float32)
        return self._call("norm", _floats(*x.shape), x, weight, bias, count, eps=float(eps))

    def apply(
        self, function: Function, x: Array, factor: Array | None = None, count: Count | None = None
    ) -> Array:
        x, factor = jax.tree.map(lambda a: jnp.asarray(a, jnp.float32), (x, factor))
        out = _floats(1, x.size) if count is None else _floats(*x.shape)
        rows = np.int32(1) if count is None else count
        code = get_args(Function).index(function)
        return self._call("apply", out, x, factor, rows, function=code).reshape(x.shape)

    def multiply_add(self, a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
        operands = jnp.broadcast_arrays(*(jnp.asarray(x, jnp.float32) for x in (a, b, c)))
        return self._call("multiply_add", _floats(*operands[0].shape), *operands)

    def weighted_sum(self, x: Array, rows: Array, shares: Array, count: Count) -> Array:
        asserts.assert_type([x, rows, shares], [jnp.float32, jnp.int32, jnp.float32])
        return self._call("weighted_sum", _floats(len(rows), x.shape[1]), x, rows, shares, count)

    def total(self, x: Array) -> Array:
        return self._call("total", _floats(), x.astype(jnp.float32))

    def log_softmax(self, x: Array) -> Array:
        return self._call("log_softmax", _floats(*x.shape), x.astype(jnp.float32))

    def shortest_prefix(self, scores: Array, weights: Array, target: Array) -> Array:
        operands = scores.astype(jnp.float32), weights.astype(jnp.int32), jnp.int32(target)
        return self._call("shortest_prefix", jax.ShapeDtypeStruct(scores.shape, bool), *operands)

    def gumbel_argmax(self, logits: Array, key: Array) -> Array:
        token = jax.ShapeDtypeStruct((), jnp.int32)
        return self._call("gumbel_argmax", token, logits.astype(jnp.float32), key)

    def score(self, logits: Array, tokens: Array) -> tuple[Array, Array]:
        assert tokens.shape == logits.shape[:1]
        out = _floats(len(tokens)), jax.ShapeDtypeStruct(tokens.shape, bool)
        return self._call("score", out, logits.astype(jnp.float32), tokens.astype(jnp.int32))


@dataclass(frozen=True)
class FastCpuKernels(CpuKernels):
    """Also rounds activations to bf16 where the weights are bf16, alike on every CPU."""

    name = "cpu-fast"
    fast = True


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
