"""The base of an accelerator's back end: its own kernels, and `xla` for any that fails."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp

from jaxllm.kernels import first_use
from jaxllm.kernels.cells import DTYPES
from jaxllm.kernels.first_use import Trial
from jaxllm.kernels.interface import Heads, Kernels, Needs
from jaxllm.kernels.xla import XlaKernels

_MOST_WEIGHTS = 1 << 26  # in one trial; a larger matrix, such as a vocabulary, has fewer outputs


@dataclass(frozen=True)
class AcceleratorKernels(XlaKernels):
    """A subclass calls `super()` for each kernel that `failed` names, and its revision ends in
    `replacements`. The names are "attention", "norms", and "q8_0 weights" and the like.
    """

    failed: frozenset[str] = frozenset()

    @property
    def replacements(self) -> str:
        names = ", ".join(sorted(self.failed))
        return f", xla {XlaKernels.version} for {names}" if names else ""

    def checked(self, needs: Needs) -> Self:
        failed = set(self.failed)
        for trial in self.trials(needs):
            if trial.kernel in failed:
                continue
            standard = self.reference(trial.kernel), self.tolerance(trial.kernel, needs.cache_type)
            if fault := first_use.fault(trial, self, *standard):
                message = f"the {self.platform} kernel for {trial.kernel} {fault}; using xla for it"
                logging.getLogger("jaxllm").warning(message)
                failed.add(trial.kernel)
        return replace(self, failed=frozenset(failed))

    def trials(self, needs: Needs) -> Iterator[Trial]:
        """One for each shape that the model needs. A back end may add trials of its own."""
        for kind, outputs, inputs in sorted(needs.matrices):
            matrix = kind, min(outputs, _MOST_WEIGHTS // inputs), inputs
            sizes = tuple(self.linear_sizes(*matrix))
            yield Trial(f"{kind} weights", first_use.linear, sizes, matrix)
        for heads in sorted(needs.heads):
            if sizes := tuple(self.attention_sizes(heads, needs.cache_type)):
                yield Trial("attention", first_use.attention, sizes, (heads, needs.cache_type))
        # The matrix with the most outputs, the vocabulary's as a rule, reads the residual stream.
        _, _, hidden = max(needs.matrices, key=lambda matrix: (matrix[1], -matrix[2]))
        for size in sorted({hidden, *(heads.head_dim for heads in needs.heads)}):
            yield Trial("norms", first_use.norm, (64, 1), (size,))

    def linear_sizes(self, kind: str, outputs: int, inputs: int) -> Iterable[int]:
        """Sizes of step that between them take every tiling of this product."""
        return 1024, 64, 1

    def attention_sizes(self, heads: Heads, cache_type: str) -> Iterable[int]:
        """The same for attention, or none if these kernels leave it to `xla` in any case."""
        return 256, 64, 1

    def reference(self, kernel: str) -> Kernels:
        """The back end whose results the named kernel must come close to."""
        return XlaKernels(self.platform)

    def tolerance(self, kernel: str, cache_type: str) -> float:
        """How close, as a share of the largest result. Zero asks for the same bits."""
        if kernel != "attention":
            return 1e-4
        # xla rounds nothing after the cache. Others may round rotated keys and weights likewise.
        rounded = jnp.float16 if cache_type == "q8_0" else DTYPES[cache_type]
        return max(4 * float(jnp.finfo(rounded).eps), 1e-4)
