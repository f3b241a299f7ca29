"""Perplexity over windows of a text, and how far a model is from a reference on it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxllm.api import LLM
from jaxllm.errors import InputError
from jaxllm.evaluation import feeding
from jaxllm.evaluation.feeding import TokenPair
from jaxllm.evaluation.statistics import Mean
from jaxllm.models.model import Model
from jaxllm.options import number
from jaxllm.steps import prefill

CHUNK = 64  # tokens whose logits exist at once


class Windows:
    """A text as pairs of what a window only reads and what it scores. No token is scored twice.

    A window's first token cannot be scored. If the model starts its texts with BOS, BOS takes
    that token's place.
    """

    def __init__(
        self,
        llm: LLM,
        text: str,
        window: int | None = None,
        stride: int | None = None,
        limit: int | None = None,
    ) -> None:
        self.window = number(
            "the window", llm.context if window is None else window, 2, llm.context
        )
        self.stride = number(
            "the stride", self.window if stride is None else stride, 1, self.window
        )
        self._tokens = llm.tokenizer.encode(text, parse_special=False)
        if len(self._tokens) < 2:
            raise InputError("the text has fewer than two tokens")
        self._bos = llm.tokenizer.encode("")[:1] == self._tokens[:1]
        # The last window is the first that reaches the end, and has a token to score.
        end = min(len(self._tokens) - self.window + self.stride, len(self._tokens) - 1)
        self._starts = range(0, max(end, 1), self.stride)[:limit]

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[TokenPair]:
        for start in self._starts:
            tokens = self._tokens[start : start + self.window]
            if self._bos:
                tokens[0] = self._tokens[0]
            seen = max(self.window - self.stride, 1) if start else 1
            yield tokens[:seen], tokens[seen:]


def perplexity(llm: LLM, windows: Iterable[TokenPair]) -> Iterator[dict[str, Any]]:
    """The figures so far, after each window."""
    mean = Mean()
    for score in feeding.scores(llm, windows):
        mean.add(score.logprobs)
        yield {"tokens": mean.count, **_exponential("perplexity", mean)}


def divergence(llm: LLM, reference: LLM, windows: Iterable[TokenPair]) -> Iterator[dict[str, Any]]:
    """As `perplexity`, with the reference's too, and KL(reference, model) in nats a token."""
    if not llm.tokenizer.same_vocabulary(reference.tokenizer):
        raise InputError("the reference model has another vocabulary than the model")
    size = min(llm.model.config.vocab_size, reference.model.config.vocab_size)  # less any padding
    means = defaultdict[str, Mean](Mean)
    for prompt, targets in windows:
        parts = defaultdict[str, list[float]](list)
        both = (_distributions(each, prompt, targets) for each in (llm, reference))
        for start, q, p in zip(range(0, len(targets), CHUNK), *both, strict=True):
            chosen = np.arange(len(q)), targets[start : start + CHUNK]
            q, p = q[:, :size], p[:, :size]
            parts["model"] += q[chosen].tolist()
            parts["reference"] += p[chosen].tolist()
            parts["ratio"] += (q[chosen] - p[chosen]).tolist()
            parts["kl"] += (np.exp(p) * (p - q)).sum(axis=1, dtype=np.float64).tolist()
            parts["same_top"] += (q.argmax(axis=1) == p.argmax(axis=1)).tolist()
        for name, values in parts.items():
            means[name].add(values)
        yield {
            "tokens": means["model"].count,
            **_exponential("perplexity", means["model"]),
            **_exponential("reference_perplexity", means["reference"]),
            **_exponential("perplexity_ratio", means["ratio"]),
            "kl_divergence": means["kl"].value,
            "kl_divergence_error": means["kl"].error,
            "same_top_token": means["same_top"].value,
            "same_top_token_error": means["same_top"].error,
        }


@jax.jit
def _log_softmax(model: Model, logits: Float[Array, "chunk vocab"]) -> Float[Array, "chunk vocab"]:
    """A row at a time, as the engine does, and so with the bits that `LLM.score` gives."""
    return jax.lax.map(model.kernels.log_softmax, logits)


def _distributions(
    llm: LLM, prompt: Sequence[int], targets: Sequence[int]
) -> Iterator[Float[np.ndarray, "chunk vocab"]]:
    """The log-probabilities of every token in each target's place, a chunk at a time."""
    model, inputs = llm.model, [prompt[-1], *targets[:-1]]
    cache = model.new_cache(cache_type=llm.engine.inputs.identity.cache_type)
    for start in range(0, len(prompt) - 1, CHUNK):
        cache, out = prefill(model, cache, prompt[:-1][start : start + CHUNK], donate=True)
        out.check()
    for start in range(0, len(inputs), CHUNK):
        chunk = inputs[start : start + CHUNK]
        cache, out = prefill(model, cache, chunk, all_logits=True, donate=True)
        yield np.asarray(_log_softmax(model, out.check().logits))


def _exponential(name: str, logprob: Mean) -> dict[str, float | None]:
    value = math.exp(min(-logprob.value, 700))
    return {name: value, f"{name}_error": logprob.error and value * logprob.error}
