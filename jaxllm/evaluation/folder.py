"""Reading a run's folder, of any version. Nothing in it is ever run as code."""

import json
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxllm.errors import InputError
from jaxllm.evaluation.grading import Grader, Record, metrics
from jaxllm.evaluation.items import (
    Example,
    Item,
    ItemFields,
    Unit,
    digest,
    examples_of,
    items_of,
    numbered,
    units_of,
)
from jaxllm.evaluation.journal import DAMAGE, Journal, check_outputs, key_of, lines
from jaxllm.evaluation.manifest import DECIDING, FORMAT, VERSION, Manifest, sha256
from jaxllm.evaluation.rows import Row
from jaxllm.evaluation.task import Task
from jaxllm.files.disk import read_text

MANIFEST, SUMMARY, RESULTS = "manifest.json", "summary.json", "results.jsonl"
ITEMS, EXAMPLES = "items.jsonl", "examples.jsonl"
NEXT = ".next"  # files that have replaced the folder's own, and are about to be moved there


class Folder:
    """An existing run, finished or not."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if not self.file(MANIFEST).is_file():
            raise InputError(f"{path} is no evaluation run: it has no {MANIFEST}")
        self._text = read_text(self.file(MANIFEST))
        try:
            self.manifest: Manifest = json.loads(self._text)
            if self.manifest["format"] != FORMAT:
                raise ValueError("it has another format")
            if (version := self.manifest["version"]) not in range(1, VERSION + 1):
                raise ValueError(f"it has version {version}, and this release reads 1 to {VERSION}")
            self.task = Task.parse(self.manifest["task"])
            self._check_sections()
        except DAMAGE as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"cannot read {self.path / MANIFEST}: {cause}") from None

    def file(self, name: str) -> Path:
        newer = self.path / NEXT / name
        return newer if newer.exists() else self.path / name

    @property
    def finished(self) -> bool:
        return self.file(RESULTS).exists()

    @property
    def is_current(self) -> bool:
        """False once the folder has been extended, regraded or removed."""
        path = self.file(MANIFEST)
        return path.is_file() and read_text(path) == self._text

    @cached_property
    def items(self) -> list[Item]:
        return self.items_for(self.task)

    def items_for(self, task: Task) -> list[Item]:
        """Its items as that task grades them. They keep their ids."""
        stored = self._stored_items
        if self.manifest["version"] == 1:  # which kept the fields in use, and no id
            rows, name = stored, self.task.id
            ids = numbered(row[name] if name else digest(row)[:16] for row in rows)
        else:
            rows, ids = [x["row"] for x in stored], [x["id"] for x in stored]
        placed = {f"{self.path / ITEMS}, line {n}": Row(row) for n, row in enumerate(rows, 1)}
        return items_of(task, placed, ids)

    @cached_property
    def _stored_items(self) -> list[Any]:
        return self._data(ITEMS)

    @cached_property
    def stored_ids(self) -> dict[str, str]:
        """Its items' ids, by those that a new run of its task would give them.

        An id depends on how the answer is spelled, which version 1 or a regrading may have changed.
        """
        stored = {item.where: item.id for item in self.items}
        afresh = items_of(self.task, {item.where: item.row for item in self.items})
        return {item.id: stored[item.where] for item in afresh}

    def ids_in(self, other: "Folder") -> dict[str, str]:
        """The other run's ids for the items that both have under different ones."""
        ours, theirs = ({item.id for item in run.items} for run in (self, other))
        if ours <= theirs or theirs <= ours:
            return {}
        pairs = ((id, other.stored_ids.get(new)) for new, id in self.stored_ids.items())
        return {a: b for a, b in pairs if b and a not in theirs and b not in ours}

    @cached_property
    def examples(self) -> list[Example]:
        return examples_of(self.task, self._data(EXAMPLES)) if self.task.shots else []

    @cached_property
    def units(self) -> list[Unit]:
        return units_of(self.task, self.items, self.manifest["split"])

    def records(self) -> Iterator[Record]:
        """Each checked to be the one that is due. An unfinished run gives those that it has."""
        self._check_current()
        return self._results() if self.finished else self._so_far()

    def _results(self) -> Iterator[Record]:
        path, units, count = self.file(RESULTS), self.units, 0
        for number, _, line in lines(path):
            try:
                check_outputs(record := json.loads(line))
                unit = units[count]
                if (key_of(record), len(record["outputs"])) != (unit.key, unit.outputs(self.task)):
                    raise ValueError
                if record["metrics"] != metrics(self.task, record):
                    raise ValueError
            except (*DAMAGE, StopIteration):
                cause = "damaged, or not the record that is due"
                raise InputError(f"{path}, line {number}: {cause}") from None
            count += 1
            yield record
        if count < len(units):
            raise InputError(f"{path} has {count} of its {len(units)} records")

    def _so_far(self) -> Iterator[Record]:
        if self.task.scorer:
            raise InputError(f"{self.path} is not finished, so its scorer has graded nothing")
        journal, grader = Journal(self.path), Grader(self.task)
        for unit in self.units:
            entry, count = journal.entries.get(unit.key), unit.outputs(self.task)
            if entry and entry.outputs >= count:
                yield grader.graded(unit.item, journal[unit.key])

    def _check_sections(self) -> None:
        part, parts = self.manifest["split"]
        if not (type(part) is type(parts) is int and 1 <= part <= parts):
            raise ValueError("its split is impossible")
        for name in (*DECIDING, "load", "versions", "machine"):
            if not isinstance(self.manifest[name], dict):
                raise ValueError(f"its {name} is no object")

    def _check_current(self) -> None:
        if not self.is_current:
            raise InputError(f"{self.path} has changed since it was opened; open it again")

    def _data(self, name: str) -> list[Any]:
        self._check_current()
        text = read_text(path := self.file(name))
        if sha256(text.encode()) != self.manifest["data"].get(path.stem):
            raise InputError(f"{path} has changed since the run was made")
        return [json.loads(line) for line in text.split("\n") if line]


def data_files(items: Iterable[Item], examples: Iterable[ItemFields]) -> dict[str, bytes]:
    """The content of the files that `Folder` reads these from."""
    texts = {
        ITEMS: [json.dumps({"id": item.id, "row": item.row}) for item in items],
        EXAMPLES: [json.dumps(fields, sort_keys=True) for fields in examples],
    }
    return {name: "\n".join([*rows, ""]).encode() for name, rows in texts.items() if rows}
