"""What passes between the scheduler and the runner: a plan one way, and its result back."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxllm.engine.results import Chunk, Scored
from jaxllm.engine.scheduler.edits import Edit, Entries, Row
from jaxllm.engine.sequence import Sequence
from jaxllm.errors import JaxllmError

if TYPE_CHECKING:
    from jaxllm.kv.snapshot import Snapshot


class Scheduled(NamedTuple):
    """One sequence's share of a step."""

    sequence: Sequence
    past: Row  # what its row held before this step
    tokens: list[int]  # to evaluate
    entries: Entries  # for those tokens, and for as many more as a draft or a burst may add
    outputs: int  # how many of the last of those need logits
    targets: tuple[int, ...]  # to score, one with each of the first outputs
    draws: bool  # whether to draw a token from the last output
    draft: int  # how many tokens may be guessed beyond that one


class Coming(NamedTuple):
    """The shapes that the running replies may meet, to be compiled before a first token."""

    steps: list[int]  # tokens, each with its logits
    bursts: list[int]  # sequences
    drafts: list[int]  # sequences
    edits: bool  # to rows and recurrent states
    swaps: bool  # of rows to the host and back


class Plan(NamedTuple):
    edits: list[Edit]  # to the KV cache, before the step
    admitted: list[Sequence]  # those that have just got a row, for the first time or again
    preempted: dict[int, Sequence]  # by the row that each has lost
    scheduled: list[Scheduled]
    rounds: int  # of decoding in this one dispatch
    bursting: int  # how many of `scheduled`, from the first, go on after the first round
    as_burst: bool  # which even a single round may be
    coming: Coming | None  # if a reply begins with this step


class Outcome(NamedTuple):
    """What a step gave one sequence."""

    chunks: list[Chunk]  # the tokens drawn, as yet without their text
    scores: list[Scored]
    ahead: list[int]  # evaluated beyond the scheduled tokens: a draft, or a burst's own draws
    error: JaxllmError | None  # which came after the chunks
    sampled_logprobs: tuple[float, ...] = ()  # at least one for each chunk, if they were asked for
    values: Float[np.ndarray, "tokens hidden"] | None = None  # at the point that it pools


class Result(NamedTuple):
    outcomes: list[Outcome]  # in the order of `Plan.scheduled`
    snapshots: dict[int, "Snapshot"]  # by the row that was swapped out
