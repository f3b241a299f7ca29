"""What an evaluation asks and how it is graded: every setting that decides a result."""

import dataclasses
import difflib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxllm.engine.prompts import MAX_SAMPLES
from jaxllm.errors import InputError, argument
from jaxllm.files.records import field_name
from jaxllm.options import CHAT_OPTIONS, OPTIONS, VARIANT_OPTIONS, Options, merge, number
from jaxllm.text.tokenizer import require_unicode

MAX_SEEDS = MAX_SHOTS = 1024
PLACES = ("model", "data", "examples", "out", "limit", "sweep")  # a config's other keys
SAMPLING = {"temperature": 0.0, "max_tokens": 256}  # where a task differs from `generate`

# The keys that can change with no new generation.
GRADING = ("answer", "answer_format", "extract", "answer_extract", "match", "scorer", "pass_at")

_TEMPLATE_PART = re.compile(r"((?:[^{}]|\{\{|}})*+)(?:\{([^{}]*)}|(.)|\Z)")
_FIELD = re.compile(r"([^\"'].*?)(?:\[([0-9]{1,6})])?")
_ONE_OF = {
    "answer_format": ("index", "number", "letter", "text"),
    "match": ("exact", "number", "math"),
}
_FOR_GENERATION = ("extract", "answer_extract", "match", "scorer", "samples", "pass_at")

# The options that decide the prompt or the forward pass, and so hold for choices too.
_FOR_PROMPTS = (*VARIANT_OPTIONS, "enable_thinking", "reasoning_effort", "chat_template_kwargs")


@dataclass(frozen=True)
class Task:
    """Build one with `parse`. docs/tasks.md describes the fields."""

    prompt: str
    answer: str | None = None
    id: str | None = None
    choices: str | list[str] | None = None
    answer_format: str = "index"
    chat: bool = False
    system_prompt: str | None = None
    preamble: str = ""
    delimiter: str = " "
    separator: str = "\n\n"
    shots: int = 0
    seeds: list[int] = field(default_factory=lambda: [0])
    extract: str | None = None
    answer_extract: str | None = None
    match: str = "exact"
    scorer: str | None = None  # a function's name, as a label: it is never imported
    samples: int = 1
    pass_at: list[int] = field(default_factory=list)
    sampling: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> "Task":
        values = checked_settings(settings)
        scored = "scorer" in values and not values.get("shots")
        for name in ["prompt"] if scored else ["prompt", "answer"]:
            if name not in values:
                raise InputError(
                    f"the task has no {name}; set it in the config or with {argument(name)}"
                )
        task = cls(**values)
        implied = task.system_prompt is not None or merge(task.sampling).keys() & CHAT_OPTIONS
        task = dataclasses.replace(task, chat=task.chat or bool(implied))
        if task.choices is not None:
            unused = [x for x in _FOR_GENERATION if getattr(task, x) != getattr(cls(""), x)]
            if unused := unused + [x for x in task.sampling if x not in _FOR_PROMPTS]:
                raise InputError(f"{unused[0]} is for generation, and this task has choices")
            stored = {x: y for x, y in _spelled_out(task.sampling).items() if x in _FOR_PROMPTS}
            return dataclasses.replace(task, sampling=stored)
        if task.answer_format != "index":
            raise InputError("answer_format is for a task with choices")
        sampling = _spelled_out(merge(SAMPLING, task.sampling))
        if task.samples > 1 and not (sampling["temperature"] or sampling["dynatemp_range"]):
            raise InputError(
                "at temperature 0 all samples are the same; "
                f"set a temperature above 0, or {argument('samples', 1)}"
            )
        if max(task.pass_at, default=1) > task.samples:
            most = max(task.pass_at)
            raise InputError(f"pass@{most} needs {most} samples or more, not {task.samples}")
        pass_at = sorted({*task.pass_at} or {task.samples} - {1})
        return dataclasses.replace(task, sampling=sampling, pass_at=pass_at)

    @property
    def fields(self) -> list[str]:
        """What it reads of a row, beside its id."""
        choices = [f"{{{self.choices}}}"] if isinstance(self.choices, str) else self.choices or []
        parts = [part for each in (self.prompt, *choices) for part in template_parts(each)]
        return sorted(filter(None, {self.answer, *(name for _, name, _ in parts)}))


KEYS = tuple(each.name for each in dataclasses.fields(Task))


def checked_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Checks each setting by itself. None stands for the default."""
    return {name: _checked(name, value) for name, value in settings.items() if value is not None}


def template_parts(template: str) -> Iterator[tuple[str, str | None, int | None]]:
    """Each literal text, then the field that follows it and the index into that field."""
    advice = "write {field} or {field[0]}, and double a brace that is text"
    for literal, name, stray in (part.groups() for part in _TEMPLATE_PART.finditer(template)):
        text = literal.replace("{{", "{").replace("}}", "}")
        if stray:
            raise InputError(f"a brace is unmatched in {template!r:.60}; {advice}")
        if name is None:
            yield text, None, None
        elif parsed := _FIELD.fullmatch(name.strip()):
            yield text, field_name(parsed[1]), None if parsed[2] is None else int(parsed[2])
        else:
            raise InputError(f"{{{name:.40}}} is no field in {template!r:.60}; {advice}")


def _checked(name: str, value: Any) -> Any:
    if name not in KEYS:
        close = difflib.get_close_matches(name, [*KEYS, *PLACES, *OPTIONS], n=1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        is_option = name in OPTIONS
        raise InputError(
            f"unknown key {name!r}{'; put it under [sampling]' if is_option else hint}"
        )
    if isinstance(value, str):
        require_unicode(value, name)
    match name, value:
        case "id" | "answer" | "choices", str() if value.strip():
            return field_name(value.strip("{}"))
        case "system_prompt" | "preamble" | "delimiter" | "separator" | "scorer", str():
            return value
        case "prompt", str():
            if not any(field for _, field, _ in template_parts(value)):
                raise InputError(
                    f"the prompt names no field; write one as {{field}}: {value!r:.60}"
                )
            return value
        case "choices", [_, _, *_] if all(isinstance(each, str) for each in value):
            for each in value:
                list(template_parts(require_unicode(each, name)))
            return list(value)
        case "answer_format" | "match", _:
            if str(value).lower() not in _ONE_OF[name]:
                raise InputError(f"{name} is one of {', '.join(_ONE_OF[name])}, not {value!r:.40}")
            return value.lower()
        case "chat", bool():
            return value
        case "shots", _:
            return number(name, value, 0, MAX_SHOTS)
        case "samples", _:
            return number(name, value, 1, MAX_SAMPLES)
        case "seeds" | "pass_at", _:
            return _numbers(name, value if isinstance(value, list | tuple | range) else [value])
        case "extract" | "answer_extract", str():
            try:
                re.compile(value)
            except (re.error, RecursionError, OverflowError) as error:
                raise InputError(f"{name} is no regular expression: {error}") from None
            return value
        case "sampling", Mapping():
            options = {key.lower(): x for key, x in value.items()}
            if len(options) < len(value):
                raise InputError("a key is given twice under [sampling]")
            if misplaced := options.keys() & {"seed", "sample", "n", *KEYS, *PLACES}:
                raise InputError(
                    f"{min(misplaced)} cannot stand under [sampling]; "
                    "seeds, samples and the task's other keys go above it"
                )
            if Options.parse(options).transform:
                raise InputError("a run cannot record a transform, and so could not be replayed")
            return options
    raise InputError(f"{name} cannot be {value!r:.40}")


def _numbers(name: str, values: Iterable[Any]) -> list[int]:
    low, high = (0, 2**64 - 1) if name == "seeds" else (1, MAX_SAMPLES)
    numbers = sorted(number(f"each of {name}", value, low, high) for value in values)
    if name == "seeds" and not 1 <= len(numbers) == len({*numbers}) <= MAX_SEEDS:
        raise InputError(f"seeds takes 1 to {MAX_SEEDS} different numbers")
    return numbers


def _spelled_out(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With every default, as JSON, so that a later release's defaults cannot change a run."""
    options = Options.parse(settings)
    stored = options.stored_settings() | {"max_tokens": options.max_tokens}
    stored |= {"sampled_logprobs": True} if options.sampled_logprobs else {}
    del stored["seed"], stored["sample"]
    return json.loads(json.dumps({name: -1 if x is None else x for name, x in stored.items()}))
