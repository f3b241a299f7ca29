"""The one request that `verify` makes in many ways, and how its results are compared."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from jaxllm.api import LLM
from jaxllm.engine.capacity import Capacity
from jaxllm.engine.core import Core
from jaxllm.engine.drafts import Drafter
from jaxllm.engine.engine import Engine
from jaxllm.engine.results import Completion, Score
from jaxllm.engine.scheduler.lookahead import DraftLimits
from jaxllm.engine.weights import Weights
from jaxllm.errors import InputError
from jaxllm.models.model import Model

SLOTS = 8
FEWEST = 8  # tokens of a prompt or an answer, for every check to have something to work on

_TEXT = (
    "The keeper of the lighthouse wrote down the wind, the tide and every ship that passed. "
    "On the 14th of March, at 3:20, she saw a light where no light should be, and "
)


class Token(NamedTuple):
    id: int
    logprob: float


def trace(result: Completion | Score) -> list[Token]:
    return list(map(Token, result.tokens, result.logprobs))


@dataclass(frozen=True)
class Probe:
    llm: LLM
    prompt: list[int]
    new: int  # tokens to generate
    seed: int

    @classmethod
    def fitting(cls, llm: LLM, prompt: int, new: int, seed: int) -> "Probe":
        """With a shorter prompt than asked, if the context has no room for it."""
        length = min(prompt, llm.context - new)
        if min(length, new) < FEWEST:
            raise InputError(
                f"a prompt and an answer need {FEWEST} tokens or more each, "
                f"not {length} and {new}, in a context (-c) of {llm.context}"
            )
        repeats = length // len(_TEXT.split()) + 1
        return cls(llm, llm.tokenizer.encode(_TEXT * repeats)[:length], new, seed)

    @property
    def options(self) -> dict[str, Any]:
        return {"max_tokens": self.new, "seed": self.seed, "top_p": 0.95, "ignore_eos": True}

    def run(self, llm: LLM | None = None, **options: Any) -> Completion:
        """By itself, on a new engine unless one is given."""
        return (llm or self.engine()).generate([self.prompt], **self.options | options)[0]

    def stranger(self, number: int, length: int) -> list[int]:
        """A prompt that shares no prefix with the probe's, or with another stranger's."""
        first = (self.prompt[0] + 1 + number) % self.llm.model.config.vocab_size
        return [first, *self.prompt[::-1][: length - 1]]

    def engine(
        self,
        *,
        model: Model | None = None,
        cells: int | None = None,
        page_size: int | None = None,
        batch_size: int = 256,
        drafter: Drafter | None = None,
    ) -> LLM:
        """Another engine over the weights that are loaded, with a small cold cache of its own."""
        target, inputs = model or self.llm.model, self.llm.engine.inputs
        cells = cells or SLOTS * (len(self.prompt) + self.new)
        capacity, drafts = Capacity(inputs.context, SLOTS, cells, batch_size), DraftLimits(5, 5, 0)
        weights = Weights(target, self.llm.engine.weights.loaded, inputs.identity.weights)

        def allocate(model: Model) -> Core:
            return Core.allocate(model, inputs, capacity, drafter, drafts, page_size)

        return LLM(Engine(inputs, weights, allocate), {})

    def first_difference(self, expected: list[Token], actual: list[Token]) -> str | None:
        for place, pair in enumerate(zip_longest(expected, actual), 1):
            if pair[0] != pair[1]:
                wanted, found = map(self._describe, pair)
                return f"token {place} of {len(expected)} is {found}, not {wanted}"
        return None

    def _describe(self, token: Token | None) -> str:
        if token is None:
            return "absent"
        text = self.llm.tokenizer.decode([token.id], special=True)
        return f"{token.id} {text!r} with log-probability {token.logprob:.9g}"
