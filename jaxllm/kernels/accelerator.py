"""What the `gpu` and `tpu` back ends share.

Products, attention and norms are Pallas kernels, each of which `xla` replaces if it fails.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxllm.kernels import first_use
from jaxllm.kernels.interface import AttentionParams, Count, Function, Needs, Placement, Pool
from jaxllm.kernels.matrix import Matrix
from jaxllm.kernels.xla import FUNCTIONS, XlaKernels, only_real
from jaxllm.kernels.xla import attention as xla_attention

Ref = Any  # a Pallas reference to memory, or a pytree of them
Interpret = Any  # False, True, or the settings of one of Pallas's interpreters


@dataclass(frozen=True)
class AcceleratorKernels(XlaKernels):
    interpret: Interpret = False
    failed: frozenset[str] = frozenset()  # the trials of `first_use` whose kernels `xla` replaces

    pool_types: ClassVar[tuple[str, ...]]
    _multiply: ClassVar[Any]
    _attend: ClassVar[Any]
    _normalize: ClassVar[Any]

    @property
    def name(self) -> str:
        return self.platform

    @property
    def revision(self) -> str:
        device = "interpreted" if self.interpret else jax.devices()[0].device_kind
        own = f"1, JAX {jax.__version__}, {device}"
        replaced = f", xla {XlaKernels.version} for {', '.join(sorted(self.failed))}"
        return own + replaced * bool(self.failed)

    def checked(self, needs: Needs) -> Self:
        trials = first_use.trials(*max(needs.heads), needs.cache_type)
        reference, failed = XlaKernels(self.platform), set(self.failed)
        for name, trial in trials.items():
            if name not in failed and (fault := first_use.fault(trial, self, reference)):
                message = f"the {self.name} kernel for {name} {fault}; using xla for it"
                logging.getLogger("jaxllm").warning(message)
                failed.add(name)
        return replace(self, failed=frozenset(failed))

    def linear(self, x: Array, matrix: Matrix, bounds: Array) -> Array:
        if f"{matrix.kind} weights" in self.failed:
            return super().linear(x, matrix, bounds)
        return self._multiply(x, matrix, bounds, self.interpret)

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
        if "attention" in self.failed or keys.dtype.name not in self.pool_types or q.shape[2] % 2:
            return super().attention(q, k, v, keys, values, at, params)
        keys, values = xla_attention.store(k, v, keys, values, at)
        return self._attend(q, keys, values, k.shape[1], at, params, self.interpret), keys, values

    def norm(self, x: Array, weight: Array, bias: Array | None, eps: float, count: Count) -> Array:
        if "norms" in self.failed:
            return super().norm(x, weight, bias, eps, count)
        rows = x.reshape(-1, x.shape[-1])
        real = jnp.int32(count) * (len(rows) // len(x))
        return self._normalize(rows, weight, bias, eps, real, self.interpret).reshape(x.shape)

    def apply(
        self, function: Function, x: Array, factor: Array | None = None, count: Count | None = None
    ) -> Array:
        def compute(x: Array, factor: Array | None) -> Array:
            y = FUNCTIONS[function](x)
            return only_real(y if factor is None else y * factor, count)

        return fenced(compute, x, factor)


def fenced(compute: Callable[..., Array], *operands: Any) -> Array:
    """Keeps a GPU's compiler from fusing `compute` with its neighbours, and so rounding otherwise.

    A TPU's compiler fuses across the barriers, so there it serves only for elementwise work.
    """
    return lax.optimization_barrier(compute(*lax.optimization_barrier(operands)))
