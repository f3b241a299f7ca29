"""From items to records: prompts, keys, and the model's outputs."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxllm.api import LLM
from jaxllm.errors import InputError, located
from jaxllm.evaluation import feeding
from jaxllm.evaluation.grading import extract_answer, metrics
from jaxllm.evaluation.items import Item, digest
from jaxllm.evaluation.task import Task
from jaxllm.text.continuation import continuation_tokens

Record = dict[str, Any]


class Unit(NamedTuple):
    """One item under one seed. It makes one record, whatever else is in the run."""

    seed: int
    item: Item

    @property
    def key(self) -> tuple[int, str]:
        return self.seed, self.item.id

    @property
    def sampler_seed(self) -> int:
        """Of 52 bits, which every JSON reader keeps."""
        return int(digest(*self.key)[:13], 16)


def units_of(task: Task, items: Sequence[Item], split: Sequence[int] = (1, 1)) -> list[Unit]:
    """In the order of `results.jsonl`. Part i of n is every nth, starting with the ith."""
    part, parts = split
    return [Unit(seed, item) for seed in task.seeds for item in items][part - 1 :: parts]


class Evaluator:
    def __init__(self, llm: LLM, task: Task, examples: Sequence[Item] = ()) -> None:
        self.llm = llm
        self.task = task
        self._inputs = llm.engine.inputs
        self._ranked = {
            seed: sorted(examples, key=lambda shot: digest("shot", seed, shot.id))
            for seed in task.seeds
        }

    def check(self, units: Sequence[Unit]) -> None:
        """Refuses now what would fail in the middle of the run."""
        for unit in units:
            with located(unit.item.where):
                if self.task.choices is None:
                    feeding.samples(self.llm, self._prompt(unit), self.task.sampling)
                for pair in self._pairs(unit):
                    self._inputs.score(*pair)

    def records(self, units: Sequence[Unit]) -> Iterator[Record]:
        run = self._generate if self.task.choices is None else self._choose
        for unit, outputs in zip(units, run(units), strict=True):
            prompt = self._prompt(unit)
            record: Record = {"seed": unit.seed, "id": unit.item.id, "answer": unit.item.answer}
            record["metrics"] = metrics(self.task, record | {"outputs": outputs})
            record |= {"prompt_tokens": len(prompt), "prompt_hash": digest(prompt)[:16]}
            if self.task.choices is None:
                record["sampler_seed"] = unit.sampler_seed
            yield record | {"outputs": outputs}

    def _choose(self, units: Sequence[Unit]) -> Iterator[list[Record]]:
        scores = feeding.scores(self.llm, (pair for unit in units for pair in self._pairs(unit)))
        for unit in units:
            yield [
                {"text": text, "tokens": score.tokens, "logprobs": score.logprobs}
                for text, score in zip(unit.item.choices, scores, strict=False)
            ]

    def _generate(self, units: Sequence[Unit]) -> Iterator[list[Record]]:
        task, options = self.task, self.task.sampling | {"n": self.task.samples}
        requests = ((self._prompt(unit), options | {"seed": unit.sampler_seed}) for unit in units)
        completions = feeding.completions(self.llm, requests)
        for _ in units:
            yield [
                {
                    "text": each.text,
                    "answer": extract_answer(task, each.text),
                    "finish_reason": each.finish_reason,
                    "tokens": each.tokens,
                    "logprobs": each.logprobs,
                }
                | ({"top_logprobs": each.top_logprobs} if each.top_logprobs else {})
                for each in itertools.islice(completions, task.samples)
            ]

    def _prompt(self, unit: Unit) -> list[int]:
        if not self.task.chat:
            return self._encode(self._raw_prompt(unit)[0])
        system_prompt = self.task.system_prompt
        turns = [("system", system_prompt)] if system_prompt is not None else []
        preamble = self.task.preamble
        for shot in self._shots(unit):
            turns += [("user", preamble + shot.prompt), ("assistant", shot.solution)]
            preamble = ""
        turns.append(("user", preamble + unit.item.prompt))
        return self._inputs.template.encode([{"role": x, "content": text} for x, text in turns])

    def _raw_prompt(self, unit: Unit) -> tuple[str, str]:
        """The text, and what joins a choice to it. A space belongs to the word that follows."""
        task = self.task
        shown = [shot.prompt + task.delimiter + shot.solution for shot in self._shots(unit)]
        text = task.preamble + task.separator.join([*shown, unit.item.prompt])
        head = text if task.choices is None else text.rstrip(" ")
        return head, text[len(head) :] + task.delimiter

    def _pairs(self, unit: Unit) -> Iterator[feeding.TokenPair]:
        if not unit.item.choices:
            return
        prompt, tokenizer = self._prompt(unit), self.llm.tokenizer
        text, joint = ("", "") if self.task.chat else self._raw_prompt(unit)
        for choice in unit.item.choices:
            if self.task.chat:  # An answer is a text of its own.
                yield prompt, self._encode(choice, add_special=False)
            else:
                tail = continuation_tokens(
                    tokenizer, prompt, text, joint + choice, parse_special=False
                )
                yield prompt, tail

    def _shots(self, unit: Unit) -> list[Item]:
        """The seed ranks the examples. Items share the first few, and so their cells."""
        question = unit.item.prompt, unit.item.choices
        others = (
            shot for shot in self._ranked[unit.seed] if (shot.prompt, shot.choices) != question
        )
        if len(shots := list(itertools.islice(others, self.task.shots))) < self.task.shots:
            raise InputError(
                f"{self.task.shots} shots need as many examples beside the item itself, "
                f"and there are {len(shots)}"
            )
        return shots

    def _encode(self, text: str, add_special: bool = True) -> list[int]:
        return self.llm.tokenizer.encode(text, add_special=add_special, parse_special=False)
