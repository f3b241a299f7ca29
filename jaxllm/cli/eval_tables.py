"""What jaxllm eval prints."""

from typing import TYPE_CHECKING, Any

from jaxllm.cli import output

if TYPE_CHECKING:
    from jaxllm.evaluation.folder import Run


def show_summary(run: "Run", as_json: bool) -> None:
    """Of a finished run, whose folder gets it too."""
    from jaxllm.evaluation.analysis import summarize

    run.save_summary(summary := summarize(run))
    if as_json:
        output.write_json(summary)
        return
    several = len(summary["seeds"]) > 1
    rows = [["metric", "%", "error", "95% interval", *["by seed"] * several]]
    for name, x in summary["metrics"].items():
        by_seed = " ".join(map(_percent, x["by_seed"].values()))
        rows.append([name, *_estimate(x), *[by_seed] * several])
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
        both = _percent(x["first"]), _percent(x["second"])
        rows.append([name, *both, *_estimate(x, "+"), str(x["better"]), str(x["worse"])])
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


def _estimate(estimate: dict[str, Any], sign: str = "") -> list[str]:
    interval = " to ".join(_percent(end, sign) for end in estimate["interval"])
    return [_percent(estimate["mean"], sign), _percent(estimate["error"]), interval]


def _percent(share: float | None, sign: str = "") -> str:
    return "-" if share is None else f"{100 * share:{sign}.2f}"


def _table(rows: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "".join(
        "   ".join([name.ljust(first), *map(str.rjust, cells, widths)]) + "\n"
        for name, *cells in rows
    )
