"""How far a step runs ahead, by drafts or by a burst. Only speed depends on it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from jaxllm.engine.sequence import Sequence

PATIENCE = 3  # bursts are so many times as long when nobody waits for each token
LONGEST_BURST = 16 * PATIENCE
SHORT_BURST = 2  # beside sequences that get just one token from it, and so go at half the pace

_MEMORY = 0.8  # the weight of the past at each new draft
_LONGEST_REST = 1024
_OVERHEAD = 0.3  # of any draft, in steps: more dispatches, a slower product, and no burst


class DraftLimits(NamedTuple):
    shortest: int
    longest: int
    cost: float  # of guessing one token, in steps of the target model


@dataclass
class Speculation:
    """How one sequence's drafts have fared, and so how long the next should be."""

    hits: float = 2.0
    misses: float = 1.0
    rest: int = 0  # steps since the last draft
    patience: int = 4  # steps to rest before drafts that did not pay get another try

    def length(self, cost: float, longest: int) -> int:
        """The length with the most tokens a second, if each drafted token costs `cost` steps."""
        chance = self.hits / (self.hits + self.misses)
        costs = [1, *(1 + _OVERHEAD + n * cost for n in range(1, longest + 1))]
        gains = [(1 - chance ** (n + 1)) / total for n, total in enumerate(costs)]
        if best := gains.index(max(gains)):
            return best
        self.rest += 1
        if self.rest < self.patience or cost >= 1:
            return 0
        self.patience = min(4 * self.patience, _LONGEST_REST)
        return 1

    def record(self, drafted: int, accepted: int) -> None:
        self.hits = _MEMORY * self.hits + accepted
        self.misses = max(_MEMORY * self.misses + (accepted < drafted), 0.01)
        self.rest = 0
        if accepted > 1:
            self.patience = Speculation.patience


@dataclass
class Lookahead:
    """Its methods take the decoding sequences, each with the most tokens that it can still use."""

    burst: int  # rounds of one sequence that take about a tenth of a second
    free_tokens: int  # about how many a step takes in the time of one, while it waits for memory
    drafts: DraftLimits | None = None
    speculations: dict[Sequence, Speculation] = field(default_factory=dict)
    ramp: int = LONGEST_BURST  # the most rounds of the next burst

    def expect_arrival(self) -> None:
        """A new request waits out the burst under way, so bursts start again at 1, 2, 4 ..."""
        self.ramp = 1

    def draft_lengths(self, decoding: dict[Sequence, int], spare: int) -> dict[Sequence, int]:
        """Of `spare` tokens in all, at most."""
        assert self.drafts
        # Checking a token is nearly free while a step waits for memory, and not once it computes.
        cost = self.drafts.cost + min(1.0, len(decoding) / self.free_tokens)
        lengths = {}
        for sequence, most in decoding.items():
            speculation = self.speculations.setdefault(sequence, Speculation())
            wanted = max(speculation.length(cost, self.drafts.longest), self.drafts.shortest)
            if (length := min(wanted, most - 1, spare)) > 0:
                lengths[sequence] = length
                spare -= length
        return lengths

    def burst_rounds(self, decoding: dict[Sequence, int], free_cells: int) -> int:
        bursting = list(filter(can_burst, decoding))
        waiting = len(decoding) - len(bursting)
        if waiting > len(bursting):  # they would lose more than the others gain
            return 1
        if self.drafts and not all(self.speculations[each].rest for each in decoding):
            return 1
        rounds = min(map(self.rounds_alone, bursting)) // -(-len(bursting) // self.free_tokens)
        # A burst may end early, so it takes only the cells that are free, and evicts nothing.
        limits = (free_cells - waiting) // len(bursting), *(decoding[each] for each in bursting)
        most, self.ramp = self.ramp, min(2 * self.ramp, LONGEST_BURST)
        return max(1, min(rounds, most, SHORT_BURST if waiting else LONGEST_BURST, *limits))

    def rounds_alone(self, sequence: Sequence) -> int:
        # A stop string is found on the host, and would waste the rest of a long burst.
        urgent = sequence.request.interactive or sequence.request.options.stops_late
        return self.burst * (1 if urgent else PATIENCE)

    def prefers_bursts(self, sequence: Sequence) -> bool:
        """Then even a single round runs as one, so that its last token needs no other program."""
        long = sequence.request.limit > 2 and self.rounds_alone(sequence) > 1
        return long and can_burst(sequence)


def can_burst(sequence: Sequence) -> bool:
    """A grammar needs the host for each token, and a text to save must not outrun its reader."""
    return not (sequence.request.grammar or sequence.request.hold_back)
