"""jaxllm eval regrade, replay, compare, merge and harness"""

from pathlib import Path
from typing import Any

import click

from jaxllm.cli import eval_flags, eval_tables, flags, output
from jaxllm.cli.eval_report import report
from jaxllm.errors import JaxllmError

# What says which model runs, and in what arithmetic. Other flags change the speed alone.
_KERNELS = ("backend", "arithmetic", "inexact")
_REPLAYED = (
    *("model", "tokenizer", "params", "lora", "chat_template", "template"),
    *("quantize", "context", "cache_type", *_KERNELS),
)


@click.command()
@click.argument("folders", metavar="RUN...", nargs=-1, required=True, type=flags.FILE)
@click.option("-o", "--out", type=flags.FILE, help="A new folder for one run.  [in place]")
@eval_flags.grading_flags
@eval_flags.scorer_flag
@flags.json_flag
def regrade(folders: tuple[str, ...], out: str | None, as_json: bool, **values: Any) -> None:
    """Grade the stored outputs of runs or sweeps anew. No model is loaded."""
    from jaxllm.evaluation.sweep import open_runs

    runs, settings = open_runs(folders), eval_flags.grading_flags.take(values)
    if out and len(runs) > 1:
        raise click.UsageError(f"-o takes one run, and there are {len(runs)}")
    eval_tables.show([run.regrade(values["scorer"], out=out, **settings) for run in runs], as_json)


@click.command()
@click.argument("folder", metavar="RUN", type=flags.FILE)
@click.option("--item", "ids", multiple=True, help="An item's id; may be repeated.  [all]")
@click.option("-s", "--seed", type=int, help="One of the run's seeds.  [all]")
@eval_flags.scorer_flag
@flags.source_flags
@flags.engine_flags
def replay(folder: str, ids: tuple[str, ...], seed: int | None, scorer: Any, **values: Any) -> None:
    """Run items again, and check that every bit of their records is the same.

    The model is loaded as the manifest says, unless flags say otherwise. A custom scorer's grades
    are checked only if it is given again.
    """
    from tqdm import tqdm

    from jaxllm.evaluation import replay
    from jaxllm.evaluation.folder import Folder

    run, failures = Folder(folder), 0
    units = replay.chosen_units(run, set(ids), seed)
    llm = flags.load(_as_recorded(run.manifest, values), slots=8)
    checks = replay.replay(run, llm, units, scorer)
    with tqdm(checks, total=len(units), unit="item", leave=False, disable=None) as bar:
        for check in bar:
            lines = [f"corrected grade: {text}" for text in check.corrected]
            if check.difference:
                failures += 1
                lines += [check.difference, f"  {eval_tables.explanation(check.causes)}"]
            with bar.external_write_mode():
                output.write("".join(f"{line}\n" for line in lines))
    if failures:
        raise JaxllmError(f"{failures} of {len(units)} records differ")
    output.write(f"{len(units)} of {len(units)} records are the same, bit for bit\n")
    if run.task.scorer and not scorer:
        output.write("their grades were not checked: that takes the run's scorer, with --scorer\n")


def _as_recorded(manifest: dict[str, Any], values: flags.Values) -> flags.Values:
    """The flags, with the manifest's values for those that were not given."""
    model = manifest["model"]
    settings = {name: model.get(name) for name in ("context", "cache_type")} | manifest["load"]
    # The library takes the text, and the flag a file.
    if "{" in str(settings.get("chat_template")):
        settings["template"] = settings.pop("chat_template")
    if isinstance(settings.get("lora"), dict):  # named adapters, which no one flag holds
        values["lora"] = values["lora"] or settings["lora"]
    if any(values[name] for name in _KERNELS):
        settings |= dict.fromkeys(_KERNELS)
    elif model["backend"] == "cpu":  # whose bits a CPU and a GPU can both give
        settings |= dict.fromkeys(_KERNELS) | {"arithmetic": "portable"}
    for param in replay.params:
        stored = settings.get(param.name or "")
        if param.name in _REPLAYED and stored is not None and values[param.name] is None:
            values[param.name] = param.type.convert(str(stored), param, None)
    return values


@click.command()
@click.argument("first", type=flags.FILE)
@click.argument("second", type=flags.FILE)
@flags.json_flag
def compare(first: str, second: str, as_json: bool) -> None:
    """Show the second run less the first, their first differing token, and its cause."""
    from jaxllm.evaluation.run import Run

    comparison = Run(first).compare(Run(second))
    (output.write_json if as_json else eval_tables.show_comparison)(comparison)


@click.command()
@click.argument("parts", nargs=-1, required=True, type=flags.FILE)
@click.option("-o", "--out", required=True, type=flags.FILE, help="The whole run's folder.")
@flags.json_flag
def merge(parts: tuple[str, ...], out: str, as_json: bool) -> None:
    """Join the parts of a run that was made with --split."""
    from jaxllm.evaluation import revising
    from jaxllm.evaluation.run import Run

    revising.merge(list(map(Run, parts)), Path(out))
    eval_tables.show([Run(out)], as_json)


@click.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def harness(arguments: tuple[str, ...]) -> None:
    """Run lm-evaluation-harness, with jaxllm among its back ends."""
    import importlib.util

    if not importlib.util.find_spec("lm_eval"):
        raise JaxllmError("the harness is not installed: pip install lm-eval")
    from jaxllm.evaluation.harness import launch

    launch(arguments)


TOOLS = {tool.name: tool for tool in (report, regrade, replay, compare, merge, harness)}
