"""Laying runs of tokens out as a step's batch, in a small fixed set of shapes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxllm.steps import Batch, bucket


class Run(NamedTuple):
    row: int
    tokens: list[int]
    outputs: int  # how many of its last tokens need logits


def make_batch(runs: Sequence[Run], max_outputs: int) -> Batch:
    tokens: list[int] = []
    rows: list[int] = []
    outputs: list[int] = []
    for run in runs:
        tokens += run.tokens
        rows += [run.row] * len(run.tokens)
        outputs += range(len(tokens) - run.outputs, len(tokens))
    size = bucket(len(tokens))
    output_size = next(n for n in (1, min(size, max_outputs), size) if len(outputs) <= n)
    return Batch(_padded(tokens, size), _padded(rows, size), _padded(outputs, output_size))


def _padded(values: list[int], size: int) -> np.ndarray:
    return np.array(values + [-1] * (size - len(values)), np.int32)
