"""A data file's rows as items, each with an identity that its place in the file has no part in."""

import dataclasses
import hashlib
import json
import os
import re
import string
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxllm.errors import InputError, located
from jaxllm.evaluation.grading import right_answer
from jaxllm.evaluation.task import Task, template_parts
from jaxllm.files.records import read_records
from jaxllm.text.tokenizer import require_unicode

ItemFields = Mapping[str, str]


@dataclass(frozen=True)
class Item:
    id: str
    fields: ItemFields  # what the task reads of its row
    where: str  # its file and line
    prompt: str
    choices: list[str]
    answer: int | str  # the right choice's index, or what an extracted answer must equal
    solution: str  # what follows its prompt when it is shown as an example


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def read_items(path: str | os.PathLike[str], task: Task, limit: int | None = None) -> list[Item]:
    """The file's first `limit` items, in the order of their ids."""
    names = [*task.fields, *filter(None, [task.id])]
    items: dict[str, Item] = {}
    copies = Counter[str]()
    for line, record in list(read_records(path, names).items())[:limit]:
        where = f"{path}, line {line}"
        with located(where):
            item = _item(task, _normal_fields(task, record), where)
        copies[item.id] += 1
        if item.id in items and task.id:
            raise InputError(f"{where}: the id {item.id!r:.40} is also at {items[item.id].where}")
        if item.id in items:  # The rows are alike, so it does not matter which is the second.
            item = dataclasses.replace(item, id=f"{item.id}-{copies[item.id]}")
        items[item.id] = item
    return sorted(items.values(), key=lambda item: (len(item.id), item.id))


def read_examples(path: str | os.PathLike[str], task: Task) -> list[Item]:
    """Worked examples, which need no id."""
    return read_items(path, dataclasses.replace(task, id=None))


def as_json_lines(items: Iterable[Item]) -> bytes:
    """A data file that gives these items again, the same however theirs was saved."""
    return "".join(json.dumps(item.fields, sort_keys=True) + "\n" for item in items).encode()


def _normal_fields(task: Task, record: Mapping[str, Any]) -> ItemFields:
    """One spelling for each value, so that JSON Lines and CSV give an item the same identity."""
    fields = {name: _text(name, value) for name, value in record.items()}
    for name in filter(None, (task.answer, task.id)):
        if not fields[name]:
            raise InputError(f"{name} is empty")
    if isinstance(task.choices, str):
        fields[task.choices] = _text(task.choices, _elements(task.choices, fields))
    if task.choices is not None and task.answer_format != "text":
        # Spreadsheets and data frames write 3 as 3.0.
        fields[task.answer] = re.sub(r"[.,]0+$", "", fields[task.answer]).upper()
    if task.match == "number" and task.answer_extract is None:
        fields[task.answer] = right_answer(task, fields[task.answer])
    return fields


def _item(task: Task, fields: ItemFields, where: str) -> Item:
    identity = fields[task.id] if task.id else digest(fields)[:16]
    prompt, solution = _fill(task.prompt, fields), fields[task.answer]
    if not any(fields[name] for _, name, _ in template_parts(task.prompt) if name):
        raise InputError("every field of the prompt is empty")
    if task.choices is None:
        return Item(identity, fields, where, prompt, [], right_answer(task, solution), solution)
    if isinstance(task.choices, str):
        choices = _elements(task.choices, fields)
    else:
        choices = [_fill(template, fields) for template in task.choices]
    if len(choices) < 2 or not all(choices):
        raise InputError("it needs two or more choices, and none may be empty")
    index = _right_choice(solution, choices, task.answer_format)
    return Item(identity, fields, where, prompt, choices, index, choices[index])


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
    if (elements := _as_list(fields[name])) is None:
        raise InputError(f'{name} must be a JSON list such as ["a", "b"], not {fields[name]!r:.40}')
    return [_text(name, element) for element in elements]


def _as_list(text: str) -> list[Any] | None:
    try:
        value = json.loads(text) if text.startswith("[") else None
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, list) else None


def _text(name: str, value: Any) -> str:
    """As a table's cell would hold it."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str):
        value = "" if value is None else json.dumps(value, ensure_ascii=False)
    return require_unicode(value.strip(), name)
