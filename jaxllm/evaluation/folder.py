"""A run's folder: made once, added to a record at a time, and never overwritten.

Records go to `results.partial.jsonl` in their final order. That file becomes `results.jsonl` when
it is whole, so a kill at any moment costs at most the line that was being written.
"""

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxllm.errors import InputError
from jaxllm.evaluation.grading import metrics
from jaxllm.evaluation.items import Item, as_json_lines, read_examples, read_items
from jaxllm.evaluation.manifest import DECIDING, FORMAT, VERSION, Manifest, differences, sha256
from jaxllm.evaluation.runner import Record, Unit, units_of
from jaxllm.evaluation.task import Task
from jaxllm.files.disk import read_text, replacing, writing
from jaxllm.files.locks import lock

MANIFEST, SUMMARY = "manifest.json", "summary.json"
RESULTS, PARTIAL = "results.jsonl", "results.partial.jsonl"

_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


class Run:
    """An existing run, finished or not."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if not (self.path / MANIFEST).is_file():
            raise InputError(f"{path} is no evaluation run: it has no {MANIFEST}")
        text = read_text(self.path / MANIFEST)
        try:
            self.manifest: Manifest = json.loads(text)
            if self.manifest["format"] != FORMAT:
                raise ValueError("it has another format")
            if (version := self.manifest["version"]) != VERSION:
                raise ValueError(f"it has version {version}, and this release reads {VERSION}")
            self.task = Task.parse(self.manifest["task"])
            self._check_sections()
        except _DAMAGE as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"cannot read {self.path / MANIFEST}: {cause}") from None

    @classmethod
    def start(
        cls, path: Path, manifest: Manifest, items: Sequence[Item], examples: Sequence[Item]
    ) -> "Run":
        """Makes the run, or opens it if it is there with the same settings. Hold its `lock`."""
        refuse_other_run(path, manifest)
        if not (path / MANIFEST).exists():
            _write(path / MANIFEST, _pretty(manifest))
        for name, rows in ("items", items), ("examples", examples):
            if rows and not (path / f"{name}.jsonl").exists():
                _write(path / f"{name}.jsonl", as_json_lines(rows))
        return cls(path)

    @property
    def finished(self) -> bool:
        return (self.path / RESULTS).exists()

    @cached_property
    def items(self) -> list[Item]:
        return read_items(self._data_file("items"), self.task)

    @cached_property
    def examples(self) -> list[Item]:
        return read_examples(self._data_file("examples"), self.task) if self.task.shots else []

    @cached_property
    def units(self) -> list[Unit]:
        return units_of(self.task, self.items, self.manifest["split"])

    def records(self) -> Iterator[Record]:
        """Those written so far, each checked to be the one that is due."""
        path, finished, count = self.path / RESULTS, self.finished, 0
        if not finished and not (path := self.path / PARTIAL).exists():
            return
        units = self.units
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.strip() or not (finished or line.endswith(b"\n")):
                    continue
                try:
                    record = json.loads(line)
                    self._check_record(record, units[count])
                except _DAMAGE:
                    advice = "" if finished else "; remove it and the lines below to resume"
                    raise InputError(
                        f"{path}, line {number}: damaged, or not the record that is due{advice}"
                    ) from None
                count += 1
                yield record
        if finished and count < len(units):
            raise InputError(f"{path} has {count} of its {len(units)} records")

    def finish(self, remaining: Iterable[Record]) -> None:
        """Adds the records that follow those of `records`. Hold the run's `lock`."""
        if self.finished:
            return
        with writing(self.path / PARTIAL), (self.path / PARTIAL).open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
            for record in remaining:
                file.write(json.dumps(record).encode() + b"\n")
                file.flush()
            os.fsync(file.fileno())
        (self.path / PARTIAL).replace(self.path / RESULTS)

    def save_summary(self, summary: dict[str, Any]) -> None:
        if not (self.path / SUMMARY).exists():
            _write(self.path / SUMMARY, _pretty(summary))

    def _check_sections(self) -> None:
        part, parts = self.manifest["split"]
        if not (type(part) is type(parts) is int and 1 <= part <= parts):
            raise ValueError("its split is impossible")
        for name in (*DECIDING, "load", "versions", "machine"):
            if not isinstance(self.manifest[name], dict):
                raise ValueError(f"its {name} is no object")

    def _check_record(self, record: Record, unit: Unit) -> None:
        outputs = record["outputs"]
        if not (
            (record["seed"], record["id"]) == unit.key
            and isinstance(record["prompt_hash"], str)
            and len(outputs) == (len(unit.item.choices) or self.task.samples)
            and all(len(x["tokens"]) == len(x["logprobs"]) and "text" in x for x in outputs)
            and record["metrics"] == metrics(self.task, record)
        ):
            raise ValueError

    def _data_file(self, name: str) -> Path:
        path = self.path / f"{name}.jsonl"
        if sha256(read_text(path).encode()) != self.manifest["data"].get(name):
            raise InputError(f"{path} has changed since the run was made")
        return path


def refuse_other_run(path: Path, manifest: Manifest) -> None:
    """Raises unless `path` is free, or holds a run that agrees with all that `manifest` has."""
    advice = "name another folder with -o"
    if (path / MANIFEST).exists():
        sections = [name for name in (*DECIDING, "split") if name in manifest]
        if changed := differences(Run(path).manifest, manifest, sections):
            listed = ", ".join(itertools.islice(changed.values(), 6))
            raise InputError(f"{path} holds a run with other settings: {listed}; {advice}")
    elif path.exists() and (not path.is_dir() or any(path.glob("[!.]*"))):
        raise InputError(f"{path} is in use and is no evaluation run; {advice}")


def merge(parts: Sequence[Run], path: Path) -> Run:
    """The run that one process would have made, from all its parts in any order."""
    first, count = parts[0], parts[0].manifest["split"][1]
    for part in parts:
        if changed := differences(first.manifest, part.manifest):
            listed = ", ".join(changed.values())
            raise InputError(f"{first.path} and {part.path} differ in {listed}")
        if not part.finished:
            raise InputError(f"{part.path} is not finished; run its command again")
    parts = sorted(parts, key=lambda part: part.manifest["split"])
    splits = [part.manifest["split"] for part in parts]
    if len(parts) != count or splits != [[index + 1, count] for index in range(count)]:
        given = ", ".join(f"{index}/{total}" for index, total in splits)
        raise InputError(f"merging needs each of the {count} parts once, not {given}")
    manifest = first.manifest | {"split": [1, 1]}
    refuse_other_run(path, manifest)
    rounds = itertools.zip_longest(*(part.records() for part in parts))
    records = (record for each in rounds for record in each if record)
    with lock(path):
        run = Run.start(path, manifest, first.items, first.examples)
        run.finish(itertools.islice(records, sum(1 for _ in run.records()), None))
    return run


def _write(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)


def _pretty(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
