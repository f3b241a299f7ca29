"""Laying spans of tokens out as a step's batch, in a small fixed set of shapes."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxllm.engine.scheduler.edits import Entries
from jaxllm.engine.scheduler.lookahead import LONGEST_BURST
from jaxllm.steps import Batch, bucket


class Span(NamedTuple):
    row: int
    tokens: list[int]
    entries: Entries  # at least one for each token
    outputs: int  # how many of its last tokens need logits


def blank_spans(tokens: int, outputs: int) -> list[Span]:
    """Of a step that is only to be compiled."""
    span = Span(0, [0], np.zeros((4, 1), np.int32), 0)
    return [span._replace(outputs=int(place < outputs)) for place in range(tokens)]


def make_batch(spans: list[Span], max_outputs: int) -> Batch:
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


def step_entries(spans: list[Span]) -> Entries:
    real = np.concatenate([span.entries[:, : len(span.tokens)] for span in spans], axis=1)
    entries = np.zeros((4, bucket(real.shape[1])), np.int32)
    entries[:, : real.shape[1]] = real
    return entries


def burst_entries(spans: list[Span]) -> Int[np.ndarray, "rounds 4 tokens"]:
    """Each span has one token in each round."""
    entries = np.zeros((LONGEST_BURST, 4, bucket(len(spans))), np.int32)
    for place, span in enumerate(spans):
        entries[: span.entries.shape[1], :, place] = span.entries.T
    return entries


def padded(values: list[int] | np.ndarray, size: int) -> Int[np.ndarray, " size"]:
    array = np.full(size, -1, np.int32)
    array[: len(values)] = values
    return array
