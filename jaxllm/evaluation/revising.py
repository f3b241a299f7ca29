"""New runs from stored ones, with no model: regrading and merging."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxllm.errors import InputError
from jaxllm.evaluation import manifest, writing
from jaxllm.evaluation.folder import EXAMPLES, ITEMS, MANIFEST, Folder, data_files
from jaxllm.evaluation.grading import Grader, Record, Scorer, scorer_name
from jaxllm.evaluation.task import GRADING, Task
from jaxllm.files.locks import lock

log = logging.getLogger("jaxllm")


def regrade(
    source: Path, path: Path, scorer: Scorer | None, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Grades the outputs in `source` anew into `path`, which may be the same. Returns a summary."""
    in_place = path.resolve() == source.resolve()
    if writing.holds_run(path) and not in_place:
        raise InputError(f"{path} holds another run; name another folder")
    run = _finished(Folder(source))
    task = _regraded_task(run.task, scorer, settings)
    items, grader = run.items_for(task), Grader(task, scorer)
    files = data_files(items, [example.fields for example in run.examples])
    description = run.manifest | manifest.describe_job(
        task, len(items), files, run.manifest["split"]
    )
    by_id, changes = {item.id: item for item in items}, []

    def records() -> Iterator[Record]:
        for old in run.records():
            yield (new := grader.graded(by_id[old["id"]], old))
            changes.append(new["metrics"] != old["metrics"])

    with lock(path):
        summary = writing.commit(path, files | {MANIFEST: writing.pretty(description)}, records())
    log.info(f"{path}: the scores of {sum(changes)} of {len(changes)} records have changed")
    return summary


def merge(parts: Sequence[Folder], path: Path) -> None:
    """Writes the run that one process would have made, from all its parts in any order."""
    first, count = parts[0], parts[0].manifest["split"][1]
    for part in parts:
        sections = (*manifest.DECIDING, "version")
        if changed := manifest.differences(first.manifest, part.manifest, sections):
            listed = ", ".join(changed.values())
            raise InputError(f"{first.path} and {part.path} differ in {listed}")
        _finished(part)
    parts = sorted(parts, key=lambda part: part.manifest["split"])
    splits = [part.manifest["split"] for part in parts]
    if len(parts) != count or splits != [[index + 1, count] for index in range(count)]:
        given = ", ".join(f"{index}/{total}" for index, total in splits)
        raise InputError(f"merging needs each of the {count} parts once, not {given}")
    rounds = itertools.zip_longest(*(part.records() for part in parts))
    _copy(first, first.manifest | {"split": [1, 1]}, (x for xs in rounds for x in xs if x), path)


def copy(run: Folder, path: Path) -> None:
    _copy(_finished(run), run.manifest, run.records(), path)


def _copy(
    run: Folder, description: manifest.Manifest, records: Iterator[Record], path: Path
) -> None:
    if writing.holds_run(path):
        sections = (*manifest.DECIDING, "split")
        if changed := manifest.differences(Folder(path).manifest, description, sections):
            listed = ", ".join(itertools.islice(changed.values(), 6))
            raise InputError(
                f"{path} holds a run with other settings: {listed}; name another folder"
            )
    files = {
        name: run.file(name).read_bytes() for name in (ITEMS, EXAMPLES) if run.file(name).exists()
    }
    with lock(path):
        writing.commit(path, files | {MANIFEST: writing.pretty(description)}, records)


def _regraded_task(old: Task, scorer: Scorer | None, settings: Mapping[str, Any]) -> Task:
    given = {name: value for name, value in settings.items() if value is not None}
    if others := given.keys() - {*GRADING}:
        raise InputError(f"regrading can change {', '.join(GRADING)}, and not {min(others)}")
    if scorer or "match" in given:
        given["scorer"] = scorer and scorer_name(scorer)
    # An empty pattern takes the old one away.
    task = Task.parse(dataclasses.asdict(old) | {name: x or None for name, x in given.items()})
    if task.shots and (task.answer, task.answer_format) != (old.answer, old.answer_format):
        raise InputError(
            "the prompts show the examples' answers, so another answer needs a new run"
        )
    return task


def _finished(run: Folder) -> Folder:
    if not run.finished:
        raise InputError(f"{run.path} is not finished; run its command again")
    return run
