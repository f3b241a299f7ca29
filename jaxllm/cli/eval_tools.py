"""jaxllm eval replay, compare, merge and harness"""

import json
from pathlib import Path
from typing import Any

import click

from jaxllm.cli import eval_tables, flags, output
from jaxllm.errors import InputError, JaxllmError

# What says which model runs, and in what arithmetic. Other flags change the speed alone.
_KERNELS = ("backend", "arithmetic", "inexact")
_REPLAYED = (
    *("model", "tokenizer", "params", "lora", "chat_template", "template"),
    *("quantize", "context", "cache_type", *_KERNELS),
)


def load_settings(values: flags.Values) -> flags.Values:
    """The flags that load the model, as they were given."""
    return flags.source_flags.take(dict(values)) | flags.engine_flags.take(dict(values))


@click.command()
@click.argument("folder", metavar="RUN", type=flags.FILE)
@click.option("--item", "ids", multiple=True, help="An item's id; may be repeated.  [all]")
@click.option("-s", "--seed", type=int, help="One of the run's seeds.  [all]")
@flags.source_flags
@flags.engine_flags
def replay(folder: str, ids: tuple[str, ...], seed: int | None, **values: Any) -> None:
    """Run items again, and check that every bit of their records is the same.

    The model is loaded as the manifest says, unless flags say otherwise.
    """
    from tqdm import tqdm

    from jaxllm.evaluation import manifest
    from jaxllm.evaluation.analysis import first_difference
    from jaxllm.evaluation.folder import Run
    from jaxllm.evaluation.runner import Evaluator

    run, wanted = Run(folder), set(ids)
    units = [
        unit
        for unit, _ in zip(run.units, run.records(), strict=False)
        if seed in (None, unit.seed) and (not wanted or unit.item.id in wanted)
    ]
    if (missing := wanted - {unit.item.id for unit in units}) or not units:
        which = f" of item {min(missing)!r}" if missing else ""
        raise InputError(
            f"{folder} has no record{which}{f' under seed {seed}' * (seed is not None)}"
        )
    settings = dict(run.manifest["load"])
    if any(values[name] for name in _KERNELS):
        settings |= dict.fromkeys(_KERNELS)
    elif run.manifest["model"]["backend"] == "cpu":  # whose bits a CPU and a GPU can both give
        settings |= dict.fromkeys(_KERNELS) | {"arithmetic": "portable"}
    for param in replay.params:
        stored = settings.get(param.name)
        if param.name in _REPLAYED and stored is not None and values[param.name] is None:
            values[param.name] = param.type.convert(str(stored), param, None)
    llm = flags.load(values, slots=8)
    now = manifest.describe_model(llm, run.task, {})
    changed = manifest.differences(run.manifest, now, ["model"])

    keys, failures = {unit.key for unit in units}, 0
    saved = (record for record in run.records() if (record["seed"], record["id"]) in keys)
    again = Evaluator(llm, run.task, run.examples).records(units)
    with tqdm(again, total=len(units), unit="item", leave=False, disable=None) as bar:
        for old, new in zip(saved, bar, strict=True):
            if difference := first_difference(old, json.loads(json.dumps(new))):
                failures += 1
                cause = eval_tables.explanation(difference.causes(changed))
                with bar.external_write_mode():
                    output.write(f"{difference.description}\n  {cause}\n")
    if failures:
        raise JaxllmError(f"{failures} of {len(units)} records differ")
    output.write(f"{len(units)} of {len(units)} records are the same, bit for bit\n")


@click.command()
@click.argument("first", type=flags.FILE)
@click.argument("second", type=flags.FILE)
@flags.json_flag
def compare(first: str, second: str, as_json: bool) -> None:
    """Show the second run less the first, their first differing token, and its cause."""
    from jaxllm.evaluation import analysis
    from jaxllm.evaluation.folder import Run

    comparison = analysis.compare(Run(first), Run(second))
    (output.write_json if as_json else eval_tables.show_comparison)(comparison)


@click.command()
@click.argument("parts", nargs=-1, required=True, type=flags.FILE)
@click.option("-o", "--out", required=True, type=flags.FILE, help="The whole run's folder.")
@flags.json_flag
def merge(parts: tuple[str, ...], out: str, as_json: bool) -> None:
    """Join the parts of a run that was made with --split."""
    from jaxllm.evaluation import folder

    eval_tables.show_summary(folder.merge(list(map(folder.Run, parts)), Path(out)), as_json)


@click.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def harness(arguments: tuple[str, ...]) -> None:
    """Run lm-evaluation-harness, with jaxllm among its back ends."""
    import importlib.util

    if not importlib.util.find_spec("lm_eval"):
        raise JaxllmError("the harness is not installed: pip install lm-eval")
    from jaxllm.evaluation.harness import launch

    launch(arguments)


TOOLS = {"replay": replay, "compare": compare, "merge": merge, "harness": harness}
