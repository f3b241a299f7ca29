"""The outputs that a run's folder holds, and the file that new ones are added to.

Records go to `results.partial.jsonl` as they are made, without grades and in any order. So a kill
at any moment costs at most the line that was being written.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from jaxllm.errors import InputError
from jaxllm.evaluation.grading import Record
from jaxllm.files.disk import writing

PARTIAL = "results.partial.jsonl"
DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)

Key = tuple[int, str]  # a seed and an item's id


class Entry(NamedTuple):
    path: Path
    offset: int
    outputs: int
    prompt_hash: str
    version_1: bool


class Journal:
    """Keeps only each record's place in memory."""

    def __init__(self, folder: Path, results: Path | None = None) -> None:
        self.path = folder / PARTIAL
        self.entries: dict[Key, Entry] = {}
        self._end = 0  # of its last whole line
        for path in self.path, results:
            if path and path.exists():
                self._index(path)

    def __getitem__(self, key: Key) -> Record:
        entry = self.entries[key]
        with entry.path.open("rb") as file:
            file.seek(entry.offset)
            return json.loads(file.readline())

    def add(self, record: Record) -> None:
        """Hold the folder's lock."""
        line = json.dumps(record).encode() + b"\n"
        with writing(self.path), self.path.open("ab") as file:
            file.truncate(self._end)
            file.write(line)
        self.entries[key_of(record)] = _entry(self.path, self._end, record)
        self._end += len(line)

    def remove_if_within(self, counts: Mapping[Key, int]) -> None:
        """It stays while it holds outputs that the run lacks, as a stopped extension leaves."""
        if all(entry.outputs <= counts.get(key, 0) for key, entry in self.entries.items()):
            self.path.unlink(missing_ok=True)

    def _index(self, path: Path) -> None:
        for number, offset, line in lines(path):
            if path == self.path:
                if not line.endswith(b"\n"):
                    return
                self._end = offset + len(line)
            try:
                record = json.loads(line)
                key, entry = key_of(record), _entry(path, offset, record)
                old = self.entries.get(key)
            except DAMAGE:
                advice = "; remove that line to resume" if path == self.path else ""
                raise InputError(f"{path}, line {number}: damaged{advice}") from None
            if not old or path == self.path or entry.outputs >= old.outputs:
                self.entries[key] = entry


def lines(path: Path) -> Iterator[tuple[int, int, bytes]]:
    """Those that are not blank, each after its number and its offset."""
    offset = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield number, offset, line
            offset += len(line)


def key_of(record: Record) -> Key:
    return record["seed"], record["id"]


def check_outputs(record: Record) -> None:
    """Raises one of `DAMAGE` unless they are whole."""
    if not isinstance(record["prompt_hash"], str) or not all(
        len(x["tokens"]) == len(x["logprobs"]) and isinstance(x["text"], str)
        for x in record["outputs"]
    ):
        raise ValueError


def _entry(path: Path, offset: int, record: Record) -> Entry:
    check_outputs(record)
    return Entry(
        path, offset, len(record["outputs"]), record["prompt_hash"], "prompt" not in record
    )
