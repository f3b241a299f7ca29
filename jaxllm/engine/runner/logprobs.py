"""Log-probabilities of given tokens and of the likeliest, with the bits that a draw reports."""

from jaxtyping import Array, Bool, Float, Int

from jaxllm.kernels.interface import SamplerKernels
from jaxllm.options import MAX_ALTERNATIVES
from jaxllm.sampling.stage import largest

Alternatives = tuple[Int[Array, "*outputs most"], Float[Array, "*outputs most"]]


def score(
    kernels: SamplerKernels, logits: Float[Array, "outputs vocab"], tokens: Int[Array, " outputs"]
) -> tuple[Float[Array, " outputs"], Bool[Array, " outputs"]]:
    return kernels.score(logits, tokens)


def alternatives(
    kernels: SamplerKernels, logits: Float[Array, "outputs vocab"], wanted: Bool[Array, " outputs"]
) -> Alternatives:
    """The likeliest tokens, best first, and their log-probabilities."""

    def one(row: Array) -> Alternatives:
        _, ids = largest(row, MAX_ALTERNATIVES)
        return ids, kernels.log_softmax(row)[ids]

    return kernels.for_rows(one, wanted, logits)
