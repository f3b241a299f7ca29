"""Making runs. To start, resume or extend one is the same: generate what it lacks, then grade."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxllm.api import LLM
from jaxllm.errors import InputError, JaxllmError
from jaxllm.evaluation import manifest, runner, writing
from jaxllm.evaluation.folder import MANIFEST, RESULTS, Folder, data_files
from jaxllm.evaluation.grading import Grader, Record, Scorer
from jaxllm.evaluation.items import Item, ItemFields, examples_of, units_of, with_ids
from jaxllm.evaluation.journal import Journal, Key
from jaxllm.evaluation.task import GRADING, Task
from jaxllm.files.locks import lock

log = logging.getLogger("jaxllm")


class Job:
    """A run as it is to be. Making one checks all that can be checked without the model."""

    def __init__(
        self,
        path: Path,
        task: Task,
        items: list[Item],
        examples: Sequence[ItemFields],
        split: Sequence[int],
        scorer: Scorer | None,
        writes: bool = True,
    ) -> None:
        self.path, self.task, self.writes = path, task, writes
        for name in "delimiter", "separator":
            if task.chat and getattr(task, name) != getattr(Task, name):
                log.warning(f"{name} is not used, as a chat has turns")
        self.grader = Grader(task, scorer)
        self.examples = examples_of(task, examples)
        self._old: Folder | None = None
        self.items = _with_stored_ids(items, old) if (old := self._opened()) else items
        self.units = units_of(task, self.items, split)
        if not self.units:
            raise InputError("part {}/{} has no items; split the run into fewer".format(*split))
        self.files = data_files(self.items, examples)
        self.manifest = manifest.describe_job(task, len(items), self.files, split)
        if writes:
            self.stored_run()

    def stored_run(self) -> Folder | None:
        """The run in its folder, if there is one. The job must have all that that run has."""
        if not (old := self._opened()):
            return None
        fields = {item.id: item.fields for item in self.items}
        sections = [name for name in (*manifest.DECIDING, "split") if name in self.manifest]
        changed = manifest.differences(old.manifest, self.manifest, sections)
        free = ["task.pass_at", *(f"task.{name}" for name in GRADING if not old.finished)]
        if self.task.samples >= old.task.samples:
            free.append("task.samples")
        if {unit.key for unit in old.units} <= {unit.key for unit in self.units}:
            free.append("task.seeds")
            if all(fields.get(item.id) == item.fields for item in old.items_for(self.task)):
                free += ["data.items", "data.count"]
        if changed := {name: text for name, text in changed.items() if name not in free}:
            regradable = {*changed} <= {f"task.{name}" for name in GRADING}
            advice = "regrade it" if regradable else "only add seeds, samples or items"
            listed = ", ".join(itertools.islice(changed.values(), 6))
            raise InputError(
                f"{self.path} holds a run with other settings: {listed}; "
                f"name another folder, or {advice}"
            )
        return old

    def _opened(self) -> Folder | None:
        """Read again only if another process has changed it, as while the model loads."""
        if not (self._old and self._old.is_current):
            self._old = Folder(self.path) if writing.holds_run(self.path) else None
        return self._old


class _Progress:
    """A job with its model, and what its folder has so far."""

    def __init__(self, job: Job, llm: LLM, load_settings: Mapping[str, Any]) -> None:
        self.job, self.evaluator = job, runner.Evaluator(llm, job.task, job.examples)
        self.hashes = list(map(self.evaluator.checked_hash, job.units))
        self.wanted = {unit.key: unit.outputs(job.task) for unit in job.units}
        job.manifest |= manifest.describe_model(llm, job.task, load_settings)

    def open(self) -> list[int]:
        """Makes or reads the folder, under its lock. Returns how many outputs each unit has."""
        job, self.old = self.job, self.job.stored_run()
        writing.settle(job.path)
        if not self.old:
            writing.commit(job.path, job.files | {MANIFEST: writing.pretty(job.manifest)})
        self.journal = Journal(job.path, job.path / RESULTS)
        own = {unit.key for unit in self.old.units} if self.old else set()
        done = [
            self._usable(key, prompt_hash, key in own)
            for key, prompt_hash in zip(self.wanted, self.hashes, strict=True)
        ]
        ready = sum(a == b for a, b in zip(done, self.wanted.values(), strict=True))
        state = f"{job.path} has {ready} of {len(done)} records"
        log.info(state if any(done) else f"writing {job.path}")
        return done

    def add(self, work: runner.Work, record: Record) -> None:
        earlier = self.journal[work.unit.key]["outputs"][: work.done] if work.done else []
        self.journal.add(record | {"outputs": earlier + record["outputs"]})

    def finish(self) -> None:
        job = self.job
        if not self._unchanged:
            files = job.files | {MANIFEST: writing.pretty(job.manifest)}
            writing.commit(job.path, files, self._graded())
        elif self.old and self.old.manifest["version"] < manifest.VERSION:
            log.warning(f"{job.path} has an older release's grades; regrade it to renew them")
        self.journal.remove_if_within(self.wanted)

    @cached_property
    def _unchanged(self) -> bool:
        """Whether the folder holds this very run. A scorer may have been edited since."""
        if not (self.old and self.old.finished) or self.job.task.scorer:
            return False
        changed = manifest.differences(self.old.manifest, self.job.manifest).keys()
        return changed <= ({"data.items"} if self.old.manifest["version"] == 1 else set())

    def _usable(self, key: Key, prompt_hash: str, in_old_run: bool) -> int:
        """How many of a unit's stored outputs can be kept."""
        entry, task, wanted = self.journal.entries.get(key), self.job.task, self.wanted[key]
        if not entry:
            return 0
        if entry.version_1 and task.chat and task.choices and not self._unchanged:
            return 0  # The choices had other tokens then.
        if in_old_run and entry.outputs >= wanted:
            return wanted
        # An extension that was given up may have left another question's outputs under this id.
        return min(entry.outputs, wanted) if entry.prompt_hash == prompt_hash else 0

    def _graded(self) -> Iterator[Record]:
        for unit in self.job.units:
            record = self.journal[unit.key]
            if "prompt" not in record:  # version 1
                record = self.evaluator.ask(unit)[0] | record
            yield self.job.grader.graded(unit.item, record)


def carry_out(
    llm: LLM, jobs: Sequence[Job], load_settings: Mapping[str, Any], progress: bool = True
) -> None:
    """Runs the jobs of one model together, so that each prompt is evaluated once for them all."""
    states = [_Progress(job, llm, load_settings) for job in jobs]
    identity = llm.engine.inputs.identity
    with ExitStack() as locks:
        pending = []
        for state in states:
            job = state.job
            if job.writes:
                locks.enter_context(lock(job.path))
            done = _from_first_host(state.open() if job.writes else [0] * len(job.units))
            pending += [
                (state, runner.Work(state.evaluator, unit, count))
                for unit, count in zip(job.units, done, strict=True)
                if count < state.wanted[unit.key]
            ]
        pending.sort(key=lambda pair: pair[1].evaluator.prompts.order(pair[1].unit))
        total = sum(len(job.units) for job in jobs)
        shown = {"total": total, "initial": total - len(pending), "disable": not progress or None}
        records = runner.records(llm.engine, [work for _, work in pending])
        with closing(records), tqdm(records, unit="item", leave=False, **shown) as bar:
            for record, (state, work) in zip(bar, pending, strict=True):
                if llm.engine.inputs.identity is not identity:
                    raise JaxllmError("the model's weights were updated during the evaluation")
                if state.job.writes:
                    state.add(work, record)
        for state in states:
            if state.job.writes:
                state.finish()


def _with_stored_ids(items: list[Item], old: Folder) -> list[Item]:
    try:
        ids = old.stored_ids
    except InputError:
        return items
    return (
        items
        if {*ids} == {*ids.values()}
        else with_ids(items, [ids.get(x.id, x.id) for x in items])
    )


def _from_first_host(counts: list[int]) -> list[int]:
    """Hosts that run one command together must make the same requests."""
    if jax.process_count() == 1:
        return counts
    from jax.experimental.multihost_utils import broadcast_one_to_all

    return broadcast_one_to_all(np.array(counts, np.int32)).tolist()
