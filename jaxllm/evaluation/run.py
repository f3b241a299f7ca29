"""A run as the library's users see it."""

import dataclasses
import math
import os
import shlex
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxllm.api import LLM
from jaxllm.errors import InputError, JaxllmError
from jaxllm.evaluation import analysis, replay, revising, sweep_file
from jaxllm.evaluation.folder import Folder
from jaxllm.evaluation.grading import Record, Scorer, likeliest, scores_of
from jaxllm.evaluation.items import Item, Unit
from jaxllm.evaluation.prompts import Prompts

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True)
class Sample:
    """One completion. In a task with choices, one item under one seed, with the model's pick."""

    id: str
    seed: int
    sample: int
    prompt: str  # as the model read it
    output: str
    reasoning: str | None
    answer: str | None  # as it was found in the output
    expected: list[str]  # the accepted answers
    score: float  # the first of `scores`
    finish_reason: str | None
    tokens: int
    logprob: float
    scores: dict[str, float]
    columns: dict[str, Any]  # the item's row of the data


class Run(Folder):
    """An evaluation's outputs and grades. `Run(folder)` opens a stored one, and needs no model."""

    def __init__(self, path: str | os.PathLike[str], _owner: object = None) -> None:
        super().__init__(path)
        self._owner = _owner  # of a temporary folder, which lasts as long as its runs

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Each metric's mean, standard error and 95% interval, as in `summary.json`."""
        return analysis.summarize(self.task, self.records())

    @property
    def metric(self) -> str:
        """The main metric: `accuracy`, or the first that a scorer gives."""
        return next(iter(self.summary["metrics"]), "accuracy")

    @property
    def score(self) -> float:
        """The main metric's mean."""
        if not self.summary["metrics"]:
            raise InputError(f"{self.path} has no record yet; run its command again")
        return self.summary["metrics"][self.metric]["mean"]

    @property
    def name(self) -> str:
        return self.path.resolve().name

    @cached_property
    def varied(self) -> dict[str, Any]:
        """In a sweep, this run's values of the settings that were swept."""
        return sweep_file.read(self.path.resolve().parent).get(self.name, {})

    @cached_property
    def columns(self) -> list[str]:
        """The names of the data's columns, with nested values as `meta.topic`."""
        return list(dict.fromkeys(name for item in self.items for name in item.row.flat()))

    @property
    def replay_command(self) -> str:
        path = f"./{self.path}" if str(self.path).startswith("-") else str(self.path)
        return shlex.join(["jaxllm", "eval", "replay", path])

    def samples(self) -> Iterator[Sample]:
        """In the order of seed, id and sample number."""
        items, prompts = {item.id: item for item in self.items}, Prompts(self.task, self.examples)
        for record in self.records():
            item = items[record["id"]]
            prompt = record.get("prompt") or prompts.shown(Unit(record["seed"], item))
            yield from _samples(record, item, prompt)

    def to_pandas(self) -> "pd.DataFrame":
        """One flat row for each sample: the swept settings, its fields, its scores, and the data.

        A name that is taken gets a prefix, so the data's own `answer` is `data.answer`.
        """
        return data_frame([self])

    def compare(self, other: "Run") -> dict[str, Any]:
        """The other run's scores less this one's, item by item, and where the two first differ."""
        return analysis.compare(self, other)

    def regrade(
        self,
        scorer: Scorer | None = None,
        *,
        out: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> "Run":
        """Grades the stored outputs anew, in place or into the folder `out`, and returns that run.

        `settings` are any of answer, answer_format, extract, answer_extract, match and pass_at.
        """
        summary = revising.regrade(self.path, Path(out or self.path), scorer, settings)
        if out and Path(out).resolve() != self.path.resolve():
            run = Run(out)
        else:
            run = self
            run.__dict__ = vars(Run(self.path, self._owner))  # without what it had read before
        run.summary = summary  # which spares reading every record again
        return run

    def replay(
        self,
        llm: LLM,
        *,
        items: Collection[str] = (),
        seed: int | None = None,
        scorer: Scorer | None = None,
    ) -> list[str]:
        """Runs items again, and returns each record's first difference: none if all is well."""
        units = replay.chosen_units(self, {*map(str, items)}, seed)
        return [x.difference for x in replay.replay(self, llm, units, scorer) if x.difference]

    def save(self, out: str | os.PathLike[str]) -> "Run":
        """Copies it to a folder, and returns that run."""
        revising.copy(self, Path(out))
        return Run(out)

    def __repr__(self) -> str:
        try:
            self._check_current()
            state = f"{self.metric} {self.score:g}" if self.finished else "unfinished"
            return f"<Run {self.name}: {len(self.items)} items, {state}>"
        except JaxllmError as error:
            return f"<Run {self.name}: {error}>"


def data_frame(runs: Collection[Run]) -> "pd.DataFrame":
    try:
        import pandas as pd
    except ImportError:
        raise JaxllmError("to_pandas needs pandas: pip install pandas") from None
    return pd.DataFrame([_flat(sample, run.varied) for run in runs for sample in run.samples()])


def _samples(record: Record, item: Item, prompt: str) -> Iterator[Sample]:
    outputs, columns = record["outputs"], item.row.flat()
    for index, output in enumerate([outputs[likeliest(outputs)]] if item.choices else outputs):
        scores = record["metrics"] if item.choices else scores_of(record, output)
        yield Sample(
            id=item.id,
            seed=record["seed"],
            sample=index,
            prompt=prompt,
            output=output.get("content", output["text"]),
            reasoning=output.get("reasoning"),
            answer=output.get("answer", output["text"]),
            expected=item.expected,
            score=next(iter(scores.values())),
            finish_reason=output.get("finish_reason"),
            tokens=len(output["tokens"]),
            logprob=math.fsum(output["logprobs"]),
            scores=scores,
            columns=columns,
        )


def _flat(sample: Sample, varied: Mapping[str, Any]) -> dict[str, Any]:
    own: dict[str, Any] = vars(sample) | {"expected": " | ".join(sample.expected)}
    scores, columns = own.pop("scores"), own.pop("columns")
    row = {f"sweep.{name}" if name in own else name: x for name, x in varied.items()} | own
    if scores != {"score": sample.score}:
        row |= {f"score.{name}" if name in row else name: x for name, x in scores.items()}
    return row | {f"data.{name}" if name in row else name: x for name, x in columns.items()}
