"""Which arithmetic a back end gives, as fingerprints and files record it."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

from jaxllm.kernels.interface.recurrent import ConvolutionShape, RecurrenceShape


class Heads(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    latent: bool = False  # the keys serve as values too, so the pool of values has no width

    @property
    def value_dim(self) -> int:
        return 0 if self.latent else self.head_dim


class Needs(NamedTuple):
    """What a model will ask of the kernels."""

    matrices: frozenset[tuple[str, int, int]]  # each kind of weight, with outputs and inputs
    heads: frozenset[Heads]
    cache_type: str
    recurrent: frozenset[ConvolutionShape | RecurrenceShape] = frozenset()


class KernelIdentity(ABC):
    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def revision(self) -> str:
        """Changes whenever any result's bits may change."""

    @property
    def compiler_options(self) -> dict[str, Any]:
        """For `jax.jit`, in programs that loop over these kernels. They change no bit."""
        return {}

    def checked(self, needs: Needs) -> Self:
        """These kernels, less any that fail on this device at a model's shapes."""
        return self
