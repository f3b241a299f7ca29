"""From units to records without grades: the only part of an evaluation that needs the model."""

import itertools
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import cached_property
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
from jaxllm.options import Options, variant_settings
from jaxllm.text.continuation import continuation_tokens
from jaxllm.text.reply import ChatPrompt


class Evaluator:
    """One task on one model. `llm.defaults` has no part in it."""

    def __init__(self, llm: LLM, task: Task, examples: Sequence[Example] = ()) -> None:
        self.task, self.prompts = task, Prompts(task, examples)
        self.options = Options.parse(task.sampling)
        self._inputs, self._tokenizer = llm.engine.inputs, llm.tokenizer

    def checked_hash(self, unit: Unit) -> str:
        """The hash of its prompt. Refuses now what would fail in the middle of the run."""
        with located(unit.item.where):
            return self.ask(unit)[0]["prompt_hash"]

    def ask(self, unit: Unit) -> tuple[Record, list[Request]]:
        """The start of its record, and a request for each output."""
        options = replace(self.options, seed=unit.sampler_seed)
        if self.task.chat:
            prompt = self._inputs.chat_prompt(self.prompts.messages(unit), options)
        else:
            text = self.prompts.raw(unit)[0]
            prompt = ChatPrompt(text, self._tokenizer.encode(text, parse_special=False), None)
        tokens = prompt.tokens
        head: Record = {"seed": unit.seed, "id": unit.item.id, "prompt": prompt.text}
        head |= {"prompt_tokens": len(tokens), "prompt_hash": digest(tokens)[:16]}
        if choices := unit.item.choices:
            tails = (self._choice_tokens(unit, prompt, choice) for choice in choices)
            variant = variant_settings(vars(options))
            return head, [self._inputs.score(tokens, tail, **variant) for tail in tails]
        requests = with_samples(self._request(prompt, options), self.task.samples)
        return head | {"sampler_seed": unit.sampler_seed}, requests

    def _request(self, prompt: ChatPrompt, options: Options) -> Request:
        return self._inputs.request(prompt.tokens, options, reply=prompt.reply)

    def _choice_tokens(self, unit: Unit, prompt: ChatPrompt, choice: str) -> list[int]:
        tokenizer, head = self._tokenizer, prompt.tokens
        if not self.task.chat:
            joined = self.prompts.raw(unit)[1] + choice
            return continuation_tokens(tokenizer, head, prompt.text, joined, parse_special=False)
        reply = self._before_reply + choice
        if tokenizer.is_special(head[-1]):  # Tokenizers differ in whether a space follows one.
            return tokenizer.encode_parts([head[-1], reply])[1:]
        return continuation_tokens(tokenizer, head, None, reply, parse_special=False)

    @cached_property
    def _before_reply(self) -> str:
        """The space that some templates, as Llama 2's, write between the prompt and a reply."""
        template, turns = self._inputs.template, [{"role": "user", "content": "?"}]
        whole = template.render([*turns, {"role": "assistant", "content": "!"}])
        return " " if whole.startswith(template.render(turns) + " !") else ""


class Version1Evaluator(Evaluator):
    """Asks as the first format's runs were asked, so that they replay."""

    def _request(self, prompt: ChatPrompt, options: Options) -> Request:
        return self._inputs.request(prompt.tokens, options)  # A stop string ended a thought too.

    def _choice_tokens(self, unit: Unit, prompt: ChatPrompt, choice: str) -> list[int]:
        if not self.task.chat:
            return super()._choice_tokens(unit, prompt, choice)
        return self._tokenizer.encode(choice, add_special=False, parse_special=False)


class Work(NamedTuple):
    evaluator: Evaluator
    unit: Unit
    done: int = 0  # its outputs that exist already


def records(engine: Engine, work: Sequence[Work]) -> Generator[Record, None, None]:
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
    fields: Record = {"text": x.text, "finish_reason": x.finish_reason}
    if x.reasoning is not None:
        fields |= {"reasoning": x.reasoning, "content": x.content}
    if x.tool_calls:
        fields["tool_calls"] = [{"name": y.name, "arguments": y.arguments} for y in x.tool_calls]
    extras = {"top_logprobs": x.top_logprobs, "sampled_logprobs": x.sampled_logprobs}
    numbers = {"tokens": x.tokens, "logprobs": x.logprobs}
    return fields | numbers | {name: value for name, value in extras.items() if value}
