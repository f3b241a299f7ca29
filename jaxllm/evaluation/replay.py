"""Running a run's items again, to check its records."""

import json
from collections.abc import Collection, Iterator
from contextlib import closing
from typing import NamedTuple

from jaxllm.api import LLM
from jaxllm.errors import InputError
from jaxllm.evaluation import manifest, runner
from jaxllm.evaluation.analysis import first_difference
from jaxllm.evaluation.folder import Folder
from jaxllm.evaluation.grading import Grader, Record, Scorer, scores_of, ungraded
from jaxllm.evaluation.items import Unit
from jaxllm.evaluation.journal import key_of


class Check(NamedTuple):
    """What replaying one record has found."""

    difference: str | None  # the first, or None if every bit is the same
    causes: list[str]  # the changes since the run that can explain it
    corrected: list[str]  # grades of version 1 that are different today


def chosen_units(run: Folder, ids: Collection[str] = (), seed: int | None = None) -> list[Unit]:
    held = set(map(key_of, run.records()))
    units = [
        unit
        for unit in run.units
        if unit.key in held and seed in (None, unit.seed) and (not ids or unit.item.id in ids)
    ]
    if (missing := {*ids} - {unit.item.id for unit in units}) or not units:
        which = f" of item {min(missing)!r}" if missing else ""
        under = "" if seed is None else f" under seed {seed}"
        raise InputError(f"{run.path} has no record{which}{under}")
    return units


def replay(run: Folder, llm: LLM, units: list[Unit], scorer: Scorer | None) -> Iterator[Check]:
    """A custom scorer's grades are checked only if it is given."""
    if scorer and not run.task.scorer:
        raise InputError(f"{run.path} was not graded by a scorer; regrade it to use one")
    grader = Grader(run.task, scorer) if scorer or not run.task.scorer else None
    now = manifest.describe_model(llm, run.task, {})
    changed = manifest.differences(run.manifest, now, ["model"])
    # Records of version 1 hold no prompt, even when they have been regraded.
    kind = runner.Evaluator if "prompt" in next(run.records()) else runner.Version1Evaluator
    evaluator, keys = kind(llm, run.task, run.examples), {x.key for x in units}
    saved = (record for record in run.records() if key_of(record) in keys)
    with closing(runner.records(llm.engine, [runner.Work(evaluator, x) for x in units])) as again:
        for unit, old, made in zip(units, saved, again, strict=True):
            new, corrected = json.loads(json.dumps(made)), []
            if grader:
                new = grader.graded(unit.item, new)
            if run.manifest["version"] == 1:
                corrected, old = _corrections(old, new), ungraded(old)
            if found := first_difference(old, new):
                yield Check(found.description, found.causes(changed), [])
            else:
                yield Check(None, [], corrected)


def _corrections(old: Record, new: Record) -> list[str]:
    if "sampler_seed" not in old:  # Choices are graded as they always were.
        return []
    return [
        f"item {old['id']}, seed {old['seed']}, sample {index}: the answer {b['answer']!r:.60} "
        f"is now graded {'right' if b['scores']['accuracy'] else 'wrong'}"
        for index, (a, b) in enumerate(zip(old["outputs"], new["outputs"], strict=True))
        if scores_of(old, a) != b["scores"]
    ]
