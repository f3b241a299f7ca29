"""From units to records without grades: the only part of an evaluation that needs the model."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxllm.api import LLM
from jaxllm.engine.engine import Engine
from jaxllm.engine.output import Output
from jaxllm.engine.prompts import with_samples
from jaxllm.engine.request import Request
from jaxllm.errors import located
from jaxllm.evaluation import feeding
from jaxllm.evaluation.grading import Record
from jaxllm.evaluation.items import Example, Unit, digest
from jaxllm.evaluation.prompts import Prompts
from jaxllm.evaluation.task import Task
from jaxllm.options import Options
from jaxllm.text.continuation import continuation_tokens


class Evaluator:
    """One task on one model. `llm.defaults` has no part in it."""

    def __init__(self, llm: LLM, task: Task, examples: Sequence[Example] = ()) -> None:
        self.task, self.prompts = task, Prompts(task, examples)
        self._inputs = llm.engine.inputs

    def checked_hash(self, unit: Unit) -> str:
        """The hash of its prompt. Refuses now what would fail in the middle of the run."""
        with located(unit.item.where):
            return self.ask(unit)[0]["prompt_hash"]

    def ask(self, unit: Unit) -> tuple[Record, list[Request]]:
        """The start of its record, and a request for each output."""
        inputs = self._inputs
        options = Options.parse(self.task.sampling | {"seed": unit.sampler_seed})
        text, joint = None, ""
        if self.task.chat:
            messages = self.prompts.messages(unit)
            shown, tokens = inputs.template.render(messages), inputs.template.encode(messages)
        else:
            text, joint = self.prompts.raw(unit)
            shown, tokens = text, inputs.tokenizer.encode(text, parse_special=False)
        head: Record = {"seed": unit.seed, "id": unit.item.id, "prompt": shown}
        head |= {"prompt_tokens": len(tokens), "prompt_hash": digest(tokens)[:16]}
        if not unit.item.choices:
            requests = with_samples(inputs.request(tokens, options), self.task.samples)
            return head | {"sampler_seed": unit.sampler_seed}, requests
        tails = (
            continuation_tokens(inputs.tokenizer, tokens, text, joint + x, parse_special=False)
            for x in unit.item.choices
        )
        return head, [inputs.score(tokens, tail) for tail in tails]


class Work(NamedTuple):
    evaluator: Evaluator
    unit: Unit
    done: int = 0  # its outputs that exist already


def records(engine: Engine, work: Sequence[Work]) -> Iterator[Record]:
    """A record for each, in order, with the outputs that were still to be made."""
    ahead, behind = itertools.tee(each.evaluator.ask(each.unit) for each in work)
    pairs = zip(work, ahead, strict=True)
    outputs = feeding.outputs(engine, (x for each, (_, asked) in pairs for x in asked[each.done :]))
    try:
        for each, (head, requests) in zip(work, behind, strict=True):
            made = itertools.islice(outputs, len(requests) - each.done)
            choices = each.unit.item.choices
            fields = map(_choice, choices, made) if choices else map(_sample, made)
            yield head | {"outputs": list(fields)}
    finally:
        outputs.close()


def _choice(text: str, output: Output) -> Record:
    score = output.score()
    return {"text": text, "tokens": score.tokens, "logprobs": score.logprobs}


def _sample(output: Output) -> Record:
    x = output.completion()
    fields = {"text": x.text, "finish_reason": x.finish_reason}
    extras = {"top_logprobs": x.top_logprobs, "sampled_logprobs": x.sampled_logprobs}
    numbers = {"tokens": x.tokens, "logprobs": x.logprobs}
    return fields | numbers | {name: value for name, value in extras.items() if value}
