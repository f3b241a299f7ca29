"""Reading runs: one's scores with their intervals, and where and why two differ."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jaxllm.errors import InputError
from jaxllm.evaluation.folder import Folder
from jaxllm.evaluation.grading import Record
from jaxllm.evaluation.manifest import differences
from jaxllm.evaluation.statistics import DIGITS, estimate, paired_gap
from jaxllm.evaluation.task import GRADING, Task
from jaxllm.text.prefix import common_prefix

_PROMPTING = (
    *("task.prompt", "task.chat", "task.system_prompt", "task.preamble", "task.delimiter"),
    *("task.separator", "task.shots", "task.choices", "task.seeds", "data.items", "data.examples"),
    *("model.tokenizer", "model.chat_template"),
)
_ARITHMETIC = (
    *("model.weights", "model.cache_type", "model.backend", "model.revision", "model.release"),
    "model.context",
)
_DRAWING = ("task.sampling", "task.seeds", "task.samples", "model.end_tokens")
_GRADING = (*(f"task.{name}" for name in GRADING), "data.items")

log = logging.getLogger("jaxllm")


class Difference(NamedTuple):
    """Where two records part. Of several, the one of lowest `rank` tells most."""

    rank: int
    description: str
    suspects: tuple[str, ...]  # the starts of the names of manifest fields that could cause it

    def causes(self, changed: Mapping[str, str]) -> list[str]:
        return [text for name, text in changed.items() if name.startswith(self.suspects)]


class Scores:
    """Each metric's values. An item counts once, with its mean over the seeds."""

    def __init__(self, records: Iterable[Record], renamed: Mapping[str, str] | None = None) -> None:
        self.values = defaultdict[str, dict[str, dict[int, float]]](dict)  # by item, then seed
        self.unanswered = self.cut_short = 0
        self.ids: set[str] = set()
        for record in records:
            self.ids.add(id := (renamed or {}).get(record["id"], record["id"]))
            for name, value in record["metrics"].items():
                self.values[name].setdefault(id, {})[record["seed"]] = value
            for output in record["outputs"]:
                self.unanswered += output.get("answer", "") is None
                self.cut_short += output.get("finish_reason") == "length"

    def by_item(self, name: str) -> dict[str, float]:
        return {id: _mean(seeds.values()) for id, seeds in self.values[name].items()}

    def by_seed(self, name: str) -> dict[str, float]:
        values = defaultdict(list)
        for seeds in self.values[name].values():
            for seed, value in seeds.items():
                values[seed].append(value)
        return {str(seed): _rounded(_mean(values[seed])) for seed in sorted(values)}

    def are_shares(self, name: str) -> bool:
        return all(0 <= x <= 1 for seeds in self.values[name].values() for x in seeds.values())


def summarize(task: Task, records: Iterable[Record]) -> dict[str, Any]:
    scores, table = Scores(records), {}
    for name in scores.values:
        table[name] = estimate([*scores.by_item(name).values()], shares=scores.are_shares(name))
        table[name]["by_seed"] = scores.by_seed(name)
    summary = {"items": len(scores.ids), "seeds": task.seeds, "metrics": table}
    if task.choices is None:
        summary |= {"samples": task.samples}
        summary |= {"unanswered": scores.unanswered, "cut_short": scores.cut_short}
    return summary


def compare(first: Folder, second: Folder) -> dict[str, Any]:
    """The second run less the first, on the items that both have."""
    ours, theirs = Scores(first.records()), Scores(second.records(), second.ids_in(first))
    if not (shared := sorted(ours.ids & theirs.ids)):
        raise InputError(f"{first.path} and {second.path} have no item in common")
    if warning := mismatch(first, second):
        log.warning(warning)
    table = {}
    for name in (name for name in ours.values if name in theirs.values):
        a, b = ours.by_item(name), theirs.by_item(name)
        gaps = [paired_gap(a[id], b[id]) for id in shared]
        table[name] = {
            "first": _rounded(_mean(a[id] for id in shared)),
            "second": _rounded(_mean(b[id] for id in shared)),
            **estimate(gaps, True, ours.are_shares(name) and theirs.are_shares(name)),
            "better": sum(gap > 0 for gap in gaps),
            "worse": sum(gap < 0 for gap in gaps),
        }
    paired = differing = 0
    telling: Difference | None = None
    for pair in _paired_records(first, second):
        paired += 1
        if found := first_difference(*pair):
            differing += 1
            telling = found if telling is None or found.rank < telling.rank else telling
    changed = differences(first.manifest, second.manifest)
    beside = differences(first.manifest, second.manifest, ("load", "versions", "machine"))
    return {
        "items": len(shared),
        "metrics": table,
        "records": paired,
        "differing_records": differing,
        "first_difference": telling and telling.description,
        "explained_by": telling.causes(changed) if telling else [],
        "manifest_differences": [*changed.values(), *beside.values()],
    }


def mismatch(first: Folder, second: Folder) -> str | None:
    """A warning, if ids that the data gave would pair items that are not the same."""
    same_data = first.manifest["data"]["items"] == second.manifest["data"]["items"]
    if same_data or not (first.task.id and second.task.id):  # Other ids are hashes of the fields.
        return None
    theirs = {item.id: item for item in second.items}
    unlike = {
        a.id: name
        for a in first.items
        if (b := theirs.get(a.id))
        for name in sorted(a.fields.keys() & b.fields.keys())
        # A cell's spelling depends on the file's format, and a field's on the task's `match`.
        if a.fields[name] != b.fields[name] and a.row.field(name) != b.row.field(name)
    }
    if not unlike:
        return None
    id, name = next(iter(unlike.items()))
    return (
        f"{first.path} and {second.path} have different data in {len(unlike)} of the items that "
        f"are paired by id, such as the {name} of item {id}"
    )


def first_difference(first: Record, second: Record) -> Difference | None:
    """Fields that only one of them has, as a later version's, are no difference."""
    ours, theirs = ([x, *x["outputs"]] for x in (first, second))
    if len(ours) == len(theirs) and all(map(_agree, ours, theirs)):
        return None
    item = f"item {first['id']}, seed {first['seed']}"
    if first["prompt_hash"] != second["prompt_hash"]:
        return Difference(0, f"{item}: the prompts' tokens differ", _PROMPTING)
    kind = "sample" if "sampler_seed" in first else "choice"
    pairs = zip(first["outputs"], second["outputs"], strict=False)
    found = [
        difference
        for index, (a, b) in enumerate(pairs)
        if (difference := _in_outputs(a, b, f"{item}, {kind} {index}"))
    ]
    if len(first["outputs"]) != len(second["outputs"]):
        suspects = "task.samples", "task.choices", "data.items"
        found.append(Difference(3, f"{item}: the numbers of {kind}s differ", suspects))
    rest = Difference(4, f"{item}: the same tokens, read or graded otherwise", _GRADING + _DRAWING)
    return min(found, key=lambda difference: difference.rank, default=rest)


def _agree(first: Record, second: Record) -> bool:
    return all(first[name] == second[name] for name in (first.keys() & second.keys()) - {"outputs"})


def _in_outputs(first: Record, second: Record, where: str) -> Difference | None:
    token = _first_unequal(first["tokens"], second["tokens"])
    logprob = _first_unequal(first["logprobs"][:token], second["logprobs"][:token])
    drift = ""
    if logprob is not None:
        values = " against ".join(repr(x["logprobs"][logprob]) for x in (first, second))
        drift = f"the log-probability of token {logprob} is {values}"
    if token is None:
        return Difference(2, f"{where}: {drift}", _ARITHMETIC) if drift else None
    ids = [x["tokens"][token] if token < len(x["tokens"]) else "the end" for x in (first, second)]
    description = f"{where}: token {token} is {ids[0]} against {ids[1]}"
    if (place := _first_unequal(first["text"], second["text"])) is not None:
        texts = [x["text"][max(place - 20, 0) : place + 15] for x in (first, second)]
        description += f", in {texts[0]!r} against {texts[1]!r}"
    if "finish_reason" not in first:  # A choice's tokens are given, not drawn.
        return Difference(1, description, _PROMPTING)
    # Equal log-probabilities up to here clear the arithmetic.
    suspects = (*_DRAWING, *(_ARITHMETIC if drift or token == 0 else ["model.context"]))
    return Difference(1, description + (drift and f"; before that, {drift}"), suspects)


def _paired_records(first: Folder, second: Folder) -> Iterable[tuple[Record, Record]]:
    """Of one item under one seed, or under each run's first seed if they share none."""
    shift = 0
    if not {*first.task.seeds} & {*second.task.seeds}:
        shift = second.task.seeds[0] - first.task.seeds[0]

    def place(record: Record, shift: int = 0) -> tuple[int, int, str]:
        return record["seed"] + shift, len(record["id"]), record["id"]

    others = second.records()  # Both files are in the order of `place`.
    other = next(others, None)
    for record in first.records():
        while other and place(other) < place(record, shift):
            other = next(others, None)
        if other and place(other) == place(record, shift):
            yield record, other | {"seed": record["seed"]}


def _first_unequal(first: Any, second: Any) -> int | None:
    return None if first == second else common_prefix(first, second)


def _mean(values: Iterable[float]) -> float:
    values = list(values)
    return math.fsum(values) / len(values)


def _rounded(value: float) -> float:
    return round(value, DIGITS)
