"""What jaxllm eval prints."""

from typing import TYPE_CHECKING, Any

from jaxllm.cli import output

if TYPE_CHECKING:
    from jaxllm.evaluation.run import Run


def show(runs: list["Run"], as_json: bool) -> None:
    """One run's summary, or a line for each of several."""
    if as_json:
        for run in runs:
            named = {"run": str(run.path), "varied": run.varied}
            output.write_json((named if len(runs) > 1 else {}) | run.summary)
    elif len(runs) == 1:
        _show_summary(runs[0])
    else:
        rows = [["run", "metric", "%", "error", "95% interval", "% cut off"]]
        for run in runs:
            x = run.summary["metrics"][run.metric]
            rows.append([run.name, _named(run.metric, x), *_estimate(x), _cut_off(run)])
        output.write(_table(rows))


def _cut_off(run: "Run") -> str:
    """The share of completions that ran out of tokens, which can explain a low score."""
    if run.task.choices:
        return "-"
    return f"{100 * run.summary['cut_short'] / len(run.units) / run.task.samples:.1f}"


def _show_summary(run: "Run") -> None:
    summary = run.summary
    several = len(summary["seeds"]) > 1
    rows = [["metric", "%", "error", "95% interval", *["by seed"] * several]]
    for name, x in summary["metrics"].items():
        by_seed = " ".join(_figure(x, value) for value in x["by_seed"].values())
        rows.append([_named(name, x), *_estimate(x), *[by_seed] * several])
    facts = [f"{summary['items']} items", f"seed{'s' * several} {str(summary['seeds'])[1:-1]}"]
    if "samples" in summary:
        facts[0] += f" with {summary['samples']} samples each" * (summary["samples"] > 1)
        facts.append(
            "{unanswered} completions gave no answer, {cut_short} ran out of tokens".format(
                **summary
            )
        )
    if run.manifest["split"] != [1, 1]:
        facts.append("part {} of {}".format(*run.manifest["split"]))
    output.write(f"{_table(rows)}\n{'; '.join(facts)}\n")


def show_comparison(comparison: dict[str, Any]) -> None:
    rows = [["metric", "first", "second", "difference", "error", "95% interval", "better", "worse"]]
    for name, x in comparison["metrics"].items():
        both = _figure(x, x["first"]), _figure(x, x["second"])
        rows.append([_named(name, x), *both, *_estimate(x, "+"), str(x["better"]), str(x["worse"])])
    lines = ["{items} items in common; {differing_records} of {records} records differ"]
    if comparison["first_difference"]:
        lines.append("first difference: {first_difference}")
    lines = [line.format(**comparison) for line in lines]
    if comparison["first_difference"]:
        lines.append(explanation(comparison["explained_by"]))
    others = [x for x in comparison["manifest_differences"] if x not in comparison["explained_by"]]
    lines += [f"also changed: {text}" for text in others]
    output.write("\n".join([_table(rows), *lines, ""]))


def explanation(causes: list[str]) -> str:
    if causes:
        return f"explained by: {', '.join(causes)}"
    return "no field of the manifest explains it: a file was edited, or a back end is inexact"


def _named(name: str, estimate: dict[str, Any]) -> str:
    return f"{name} (not in %)" if "unbounded" in estimate else name


def _estimate(estimate: dict[str, Any], sign: str = "") -> list[str]:
    interval = " to ".join(_figure(estimate, end, sign) for end in estimate["interval"])
    return [
        _figure(estimate, estimate["mean"], sign),
        _figure(estimate, estimate["error"]),
        interval,
    ]


def _figure(estimate: dict[str, Any], value: float | None, sign: str = "") -> str:
    """A share in percent, and any other score as it is."""
    if value is None:
        return "-"
    return f"{value:{sign}.4g}" if "unbounded" in estimate else f"{100 * value:{sign}.2f}"


def _table(rows: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "".join(
        "   ".join([name.ljust(first), *map(str.rjust, cells, widths)]) + "\n"
        for name, *cells in rows
    )
