"""Laying spans of tokens out as a step's batch, in a small fixed set of shapes."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxllm.steps import Batch, bucket


class Span(NamedTuple):
    row: int
    tokens: list[int]
    outputs: int  # how many of its last tokens need logits


def make_batch(spans: Iterable[Span], max_outputs: int) -> Batch:
    tokens: list[int] = []
    rows: list[int] = []
    outputs: list[int] = []
    for span in spans:
        tokens += span.tokens
        rows += [span.row] * len(span.tokens)
        outputs += range(len(tokens) - span.outputs, len(tokens))
    size = bucket(len(tokens))
    output_size = next(n for n in (1, min(size, max_outputs), size) if len(outputs) <= n)
    return Batch(padded(tokens, size), padded(rows, size), padded(outputs, output_size))


def padded(values: list[int] | np.ndarray, size: int) -> Int[np.ndarray, " size"]:
    array = np.full(size, -1, np.int32)
    array[: len(values)] = values
    return array
