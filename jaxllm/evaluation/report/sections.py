"""What a report says. Each section is a figure, the table of its numbers, and a caption."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jaxllm.evaluation.report import figures
from jaxllm.evaluation.report.groups import Groups
from jaxllm.evaluation.report.results import Result, Results
from jaxllm.evaluation.report.tables import Table, one_line

_NONE = "\N{EN DASH}"


class Section(NamedTuple):
    name: str  # of its files
    title: str
    caption: str
    svg: str
    table: Table

    @property
    def files(self) -> dict[str, str]:
        texts = {"svg": self.svg, "md": self.table.markdown(), "tex": self.table.latex()}
        return {f"{self.name}.{kind}": text for kind, text in texts.items()}


def scores(results: Results) -> Section:
    panels, ticks, columns = {}, {}, {"Items": [str(len(x.scores.ids)) for x in results]}
    for metric in results.metrics:
        values = [metric.estimate(x.by_item.get(metric.name, {}).values()) for x in results]
        panels[metric.heading] = values
        ticks[metric.heading] = [
            [metric.scale * mean for mean in x.scores.by_seed(metric.name).values()]
            if len(x.run.task.seeds) > 1
            else []
            for x in results
        ]
        columns[metric.heading] = list(map(metric.shown, values))
    caption = "Means over items, with 95% intervals. An item counts once, with its mean over seeds."
    if any(len(x.run.task.seeds) > 1 for x in results):
        caption += " The small marks are the means under each seed."
    if any(x.generates for x in results):
        caption += " A reply is cut off if it reaches the limit on tokens, and is graded as it is."
        columns["Cut off (%)"] = [_share(x, x.scores.cut_short) for x in results]
    if any(x.scores.unanswered for x in results):
        columns["No answer (%)"] = [_share(x, x.scores.unanswered) for x in results]
    svg = figures.intervals(results.labels, panels, ticks)
    return Section("scores", "Scores", caption, svg, _table("Run", results.labels, columns))


def differences(results: Results) -> Iterator[Section]:
    first, *others = results
    metric, rows = results.metric, []
    for earlier, later in itertools.combinations(results, 2):
        gaps = later.gaps(earlier, metric)
        counts = len(gaps), sum(gap > 0 for gap in gaps), sum(gap < 0 for gap in gaps)
        difference = metric.shown(metric.estimate(gaps, paired=True), "+")
        rows.append([later.label, earlier.label, *map(str, counts), difference])
    panels = {
        x.difference: [x.estimate(y.gaps(first, x), paired=True) for y in others]
        for x in results.metrics
    }
    if rows:
        caption = (
            "Differences are taken item by item, on the items that both runs have. The table has "
            "every pair of runs, and counts the items that score higher and lower. The 95% "
            "intervals are not corrected for the number of comparisons."
        )
        if results.mismatch:
            caption = f"Warning: {results.mismatch}. {caption}"
        header = ["Run", "Against", "Items", "Higher", "Lower", metric.difference]
        svg = figures.intervals(results.labels[1:], panels, baseline=first.label)
        yield Section("differences", "Paired differences", caption, svg, Table(header, rows, 2))


def pass_at_k(results: Results) -> Iterator[Section]:
    metric = results.metric
    series = {x.label: x.curve(metric) for x in results}
    if not (ks := sorted({k for curve in series.values() for k in curve})):
        return
    if all(y.scores.get(metric.name, 0) in (0, 1) for x in results for y in x.samples):
        name, heading = "pass@{}", "pass@k (%)"
        caption = "The chance that k of an item's samples include a right one, with 95% intervals."
    else:
        name, heading = "best of {}", f"best {metric.heading} of k"
        caption = (
            f"The expected best {metric.name} among k of an item's samples, with 95% intervals."
        )
    if any(x.run.task.samples == 1 and series[x.label] for x in results):
        caption += " Where a run has one sample under each seed, those are its samples."
    columns = {name.format(k): [metric.shown(x.get(k)) for x in series.values()] for k in ks}
    table = _table("Run", results.labels, columns)
    yield Section("pass-at-k", name.format("k"), caption, figures.curves(series, heading), table)


def by_columns(results: Results, groupings: Mapping[str, Groups]) -> Iterator[Section]:
    metric, names = results.metric, set()
    for column, groups in groupings.items():
        series = {}
        for result in results:
            known = result.by_item.get(metric.name, {})
            values = ([known[id] for id in ids if id in known] for ids in groups.values())
            series[result.label] = list(map(metric.estimate, values))
        name = "-".join(["by", *re.findall(r"\w+", column.lower()[:40])])
        while name in names or name == "by":
            name += "-"
        names.add(name)
        table = Table(
            [column, "Items", *series],
            [
                [one_line(label, 100), str(len(ids)), *map(metric.shown, values)]
                for (label, ids), *values in zip(groups.items(), *series.values(), strict=True)
            ],
        )
        caption = "Means over the items that have each value in this column, with 95% intervals."
        svg = figures.grouped(list(groups), series, metric.heading)
        yield Section(name, f"By {column}", caption, svg, table)


def settings(results: Results) -> tuple[Table, dict[str, str]]:
    """Those in which the runs differ, and those that they share."""
    each = [_settings(x) for x in results]
    values = {name: [x.get(name, _NONE) for x in each] for run in each for name in run}
    differing = [[name, *row] for name, row in values.items() if len({*row}) > 1]
    shared = {name: row[0] for name, row in values.items() if len({*row}) == 1}
    return Table(["", *results.labels], differing, len(results) + 1), shared


def _settings(result: Result) -> dict[str, str]:
    manifest = result.run.manifest
    task = manifest["task"]
    values = {
        **manifest["load"],
        "fingerprint": manifest["fingerprint"],
        "data (SHA-256)": manifest["data"]["items"][:16],
        "part": None if manifest["split"] == [1, 1] else "{} of {}".format(*manifest["split"]),
        **{name: value for name, value in task.items() if name != "sampling"},
        **task["sampling"],
        **manifest["versions"],
    }
    return {name: _text(value) for name, value in values.items() if value not in (None, "", [], {})}


def _text(value: Any) -> str:
    plain = isinstance(value, str) and value.strip() == value
    return value if plain else json.dumps(value, ensure_ascii=False)


def _share(result: Result, count: int) -> str:
    return f"{100 * count / len(result.samples):.1f}" if result.generates else _NONE


def _table(corner: str, labels: list[str], columns: Mapping[str, list[str]]) -> Table:
    return Table([corner, *columns], list(map(list, zip(labels, *columns.values(), strict=True))))
