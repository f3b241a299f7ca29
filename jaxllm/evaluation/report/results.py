"""The runs of a report, read once, and the estimates that are made from them."""

import itertools
import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxllm.errors import InputError
from jaxllm.evaluation.analysis import Scores, mismatch
from jaxllm.evaluation.run import Run, Sample
from jaxllm.evaluation.statistics import best_of, estimate, paired_gap
from jaxllm.evaluation.sweep import open_runs
from jaxllm.evaluation.task import template_parts

MAX_RUNS = 64

log = logging.getLogger("jaxllm")


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Metric:
    """A score, and how it is shown: in percent if it is a share in every run."""

    name: str
    is_share: bool
    decimals: int

    @property
    def heading(self) -> str:
        return f"{self.name} (%)" if self.is_share else self.name

    @property
    def difference(self) -> str:
        return f"\u0394 {self.name}{' (points)' * self.is_share}"

    @property
    def scale(self) -> int:
        return 100 if self.is_share else 1

    def estimate(self, values: Iterable[float], paired: bool = False) -> Estimate | None:
        if not (values := list(values)):
            return None
        found = estimate(values, paired, self.is_share)
        return Estimate(*(self.scale * x for x in (found["mean"], *found["interval"])))

    def shown(self, value: Estimate | None, sign: str = "") -> str:
        if value is None:
            return "\N{EN DASH}"
        mean, low, high = (f"{x:{sign}z.{self.decimals}f}".replace("-", "\u2212") for x in value)
        return mean if value.low == value.high else f"{mean} ({low}, {high})"


class Result:
    """One run."""

    def __init__(self, run: Run, label: str, first: Run) -> None:
        if not run.finished:
            raise InputError(f"{run.path} is unfinished; run its command again to resume it")
        self.run, self.label = run, label
        renamed = run.ids_in(first)
        self.scores = Scores(run.records(), renamed)
        self.by_item = {name: self.scores.by_item(name) for name in self.scores.values}
        self.samples: list[Sample] = [
            replace(x, id=renamed[x.id]) if x.id in renamed else x for x in run.samples()
        ]
        asked = [name for _, name, _ in template_parts(run.task.prompt) if name]
        self.titles = {
            renamed.get(x.id, x.id): max((x.fields[name] for name in asked), key=len)
            for x in run.items
        }
        self.generates = run.task.choices is None

    def gaps(self, other: "Result", metric: Metric) -> list[float]:
        """This run's score less the other's, for each item that both have."""
        ours, theirs = (x.by_item.get(metric.name, {}) for x in (self, other))
        return [paired_gap(theirs[id], score) for id, score in ours.items() if id in theirs]

    def curve(self, metric: Metric) -> dict[int, Estimate | None]:
        """The best of k samples. They are of one seed, unless a seed has only one."""
        draws = defaultdict[str, dict[int, list[float]]](lambda: defaultdict(list))
        for sample in self.samples if self.generates else ():
            if metric.name in sample.scores:
                pool = sample.seed if self.run.task.samples > 1 else 0
                draws[sample.id][pool].append(sample.scores[metric.name])
        most = min((len(x) for pools in draws.values() for x in pools.values()), default=0)
        powers = (2**power for power in range(most.bit_length()))
        ks = range(1, most + 1) if most <= 8 else sorted({*powers, most})
        return {
            k: metric.estimate(
                statistics.fmean(best_of(k, x) for x in pools.values()) for pools in draws.values()
            )
            for k in (ks if most > 1 else ())
        }


class Results(Sequence[Result]):
    def __init__(self, runs: Iterable[Any], labels: Sequence[str], metric: str | None) -> None:
        opened = list(_opened(runs))
        if not 0 < len(opened) <= MAX_RUNS:
            raise InputError(f"a report takes from 1 to {MAX_RUNS} runs, not {len(opened)}")
        if labels and not len(labels) == len({*labels}) == len(opened):
            raise InputError(
                f"give each of the {len(opened)} runs a label of its own, or give none"
            )
        self._results = [
            Result(run, label, opened[0])
            for run, label in zip(opened, labels or _labels(opened), strict=True)
        ]
        names = list(dict.fromkeys(name for result in self for name in result.by_item))
        metric = metric or names[0]
        if metric not in names:
            raise InputError(f"no run has the metric {metric!r}; they have {', '.join(names)}")
        self.metrics = [self._metric(name) for name in sorted(names, key=lambda x: x != metric)]
        self.metric = self.metrics[0]
        self.labels = [result.label for result in self]
        self.ids = list(dict.fromkeys(x.id for result in self for x in result.samples))
        warnings = itertools.starmap(mismatch, itertools.combinations(opened, 2))
        self.mismatch = next(filter(None, warnings), None)
        if self.mismatch:
            log.warning(self.mismatch)

    def __len__(self) -> int:
        return len(self._results)

    def __getitem__(self, index: Any) -> Any:
        return self._results[index]

    def _metric(self, name: str) -> Metric:
        having = [result for result in self if name in result.by_item]
        if all(result.scores.are_shares(name) for result in having):
            return Metric(name, True, 1)
        largest = max(abs(statistics.fmean(x.by_item[name].values())) for x in having)
        return Metric(name, False, max(0, 2 - math.floor(math.log10(largest or 1))))


def _opened(runs: Iterable[Any]) -> Iterator[Run]:
    for run in runs:
        if isinstance(run, Run):
            yield run
        else:
            yield from _opened(run) if isinstance(run, list) else open_runs([run])


def _labels(runs: list[Run]) -> list[str]:
    """The first way of naming the runs that tells them apart."""

    def short(run: Run) -> str:
        parts = [str(x) if name == "model" else f"{name} {x}" for name, x in run.varied.items()]
        return ", ".join(parts) or run.name

    for naming in short, lambda run: run.name, lambda run: str(run.path):
        if len({*map(naming, runs)}) == len(runs):
            return list(map(naming, runs))
    return [f"{place}: {short(run)}" for place, run in enumerate(runs, 1)]
