"""Rows as items, each with an identity that its place in the data has no part in."""

import dataclasses
import hashlib
import json
import re
import string
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxllm.errors import InputError, located
from jaxllm.evaluation.answers import excerpt, fold_boolean, right_answer
from jaxllm.evaluation.rows import Data, Row, as_text, read_rows, structure
from jaxllm.evaluation.task import Task, template_parts

ItemFields = Mapping[str, str]


@dataclass(frozen=True)
class Item:
    id: str
    row: Row
    fields: ItemFields  # what the task reads of its row
    where: str  # its file and line
    prompt: str
    choices: list[str]
    answer: int | str | list[str] | None  # the right choice's index, or the accepted answers

    @property
    def expected(self) -> list[str]:
        if isinstance(self.answer, int):
            return [self.choices[self.answer]]
        return [self.answer] if isinstance(self.answer, str) else self.answer or []


class Example(NamedTuple):
    """A worked example, which is shown before an item."""

    id: str
    fields: ItemFields
    prompt: str
    choices: list[str]
    solution: str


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

    def outputs(self, task: Task) -> int:
        return len(self.item.choices) or task.samples


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def read_data(data: Data, tasks: Iterable[Task], limit: int | None = None) -> dict[str, Row]:
    names = {name for task in tasks for name in (*task.fields, task.id) if name}
    return read_rows(data, sorted(names), limit)


def items_of(task: Task, rows: Mapping[str, Row], ids: Sequence[str] = ()) -> list[Item]:
    """In the order of their ids, which stored rows bring with them."""
    items = []
    for where, row in rows.items():
        with located(where):
            items.append(_item(task, row, where))
    if not ids:  # Of rows that ask the same, the other cells decide which is the second.
        items.sort(key=lambda item: json.dumps(item.row, sort_keys=True))
        ids = numbered(item.id for item in items)
        for item, id in zip(items, ids, strict=True):
            if task.id and id != item.id:
                other = next(x.where for x in items if x.id == item.id)
                raise InputError(f"{item.where}: the id {item.id!r:.40} is also at {other}")
    return with_ids(items, ids)


def with_ids(items: Iterable[Item], ids: Iterable[str]) -> list[Item]:
    named = (dataclasses.replace(item, id=id) for item, id in zip(items, ids, strict=True))
    return sorted(named, key=lambda item: (len(item.id), item.id))


def numbered(ids: Iterable[str]) -> list[str]:
    """With -2, -3 and so on after an id that comes again."""
    copies, found = Counter[str](), []
    for id in ids:
        copies[id] += 1
        found.append(id if copies[id] == 1 else f"{id}-{copies[id]}")
    return found


def example_fields(task: Task, rows: Mapping[str, Row]) -> list[ItemFields]:
    """What a run keeps of its examples. Of several accepted answers, they show the first."""
    items = items_of(dataclasses.replace(task, id=None), rows)
    items = with_ids(items, numbered(digest(x.fields)[:16] for x in items))
    return [
        {**x.fields, task.answer: _solutions(task, x.row.field(task.answer))[0]}
        if task.answer and isinstance(x.answer, list)
        else x.fields
        for x in items
    ]


def examples_of(task: Task, stored: Sequence[ItemFields]) -> list[Example]:
    examples = []
    for id, fields in zip(numbered(digest(x)[:16] for x in stored), stored, strict=True):
        solution = fields[task.answer or ""]
        if choices := _choices(task, fields):
            solution = choices[_right_choice(solution, choices, task.answer_format)]
        examples.append(Example(id, fields, _fill(task.prompt, fields), choices, solution))
    return examples


def units_of(task: Task, items: Sequence[Item], split: Sequence[int] = (1, 1)) -> list[Unit]:
    """In the order of `results.jsonl`. Part i of n is every nth, starting with the ith."""
    part, parts = split
    return [Unit(seed, item) for seed in task.seeds for item in items][part - 1 :: parts]


def _item(task: Task, row: Row, where: str) -> Item:
    """Each value gets one spelling, so that JSON Lines and CSV give an item the same identity."""
    fields = {x: as_text(x, row.field(x)) for x in (*task.fields, task.id) if x}
    for name in filter(None, (task.answer, task.id)):
        if not fields[name]:
            raise InputError(f"{name} is empty")
    if not any(fields[name] for _, name, _ in template_parts(task.prompt) if name):
        raise InputError("every field of the prompt is empty")
    prompt, choices = _fill(task.prompt, fields), _choices(task, fields)
    if isinstance(task.choices, str):
        fields[task.choices] = as_text(task.choices, choices)
    answer: int | str | list[str] | None = None
    spelling = {}
    if task.answer and choices:
        if task.answer_format != "text":  # Spreadsheets and data frames write 3 as 3.0.
            fields[task.answer] = re.sub(r"[.,]0+$", "", fields[task.answer]).upper()
        answer = _right_choice(fields[task.answer], choices, task.answer_format)
    elif task.answer:
        solutions = _solutions(task, row.field(task.answer))
        accepted = [right_answer(task, solution) for solution in solutions]
        answer = accepted[0] if solutions == [fields[task.answer]] else accepted
        if isinstance(answer, str) and task.match == "number" and task.answer_extract is None:
            fields[task.answer] = answer
        given = fields[task.answer] if isinstance(answer, str) else as_text(task.answer, solutions)
        spelling = {task.answer: fold_boolean(given)}
    identity = fields[task.id] if task.id else digest(fields | spelling)[:16]
    return Item(identity, row, fields, where, prompt, choices, answer)


def _solutions(task: Task, cell: Any) -> list[str]:
    """A list in the answer's cell holds answers that are all accepted."""
    name, values = task.answer or "", structure(cell)
    # In mathematics the text [2, 5] is an interval.
    interval = task.match == "math" and isinstance(cell, str) and not re.search("['\"]", cell)
    texts = [as_text(name, x) for x in values] if isinstance(values, list) and not interval else []
    if not all(excerpt(text, task.answer_extract) for text in texts if text):
        texts = []  # The pattern is meant for the list's own text.
    return [text for text in texts if text] or [as_text(name, cell)]


def _choices(task: Task, fields: ItemFields) -> list[str]:
    if task.choices is None:
        return []
    if isinstance(task.choices, str):
        choices = _elements(task.choices, fields)
    else:
        choices = [_fill(template, fields) for template in task.choices]
    if len(choices) < 2 or not all(choices):
        raise InputError("it needs two or more choices, and none may be empty")
    return choices


def _right_choice(answer: str, choices: list[str], answer_format: str) -> int:
    labels = {
        "index": [str(index) for index in range(len(choices))],
        "number": [str(index + 1) for index in range(len(choices))],
        "letter": list(string.ascii_uppercase[: len(choices)]),
        "text": [choice.strip() for choice in choices],
    }[answer_format]
    if answer not in labels:
        raise InputError(
            f"the answer {answer!r:.40} is none of {', '.join(labels):.100}; "
            f"answer_format is {answer_format}, and may be index, number, letter or text"
        )
    return labels.index(answer)


def _fill(template: str, fields: ItemFields) -> str:
    text = ""
    for literal, name, index in template_parts(template):
        text += literal
        if name and index is None:
            text += fields[name]
        elif name and index is not None:
            if index >= len(elements := _elements(name, fields)):
                raise InputError(f"{name} has {len(elements)} elements, and so no [{index}]")
            text += elements[index]
    return text


def _elements(name: str, fields: ItemFields) -> list[str]:
    if not isinstance(elements := structure(fields[name]), list):
        raise InputError(f'{name} must be a list such as ["a", "b"], not {fields[name]!r:.40}')
    return [as_text(name, element) for element in elements]
