"""jaxllm eval"""

import logging
import re
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxllm.cli import eval_tables, eval_tools, flags
from jaxllm.errors import InputError

if TYPE_CHECKING:
    from jaxllm.evaluation.task import Task

log = logging.getLogger("jaxllm")

place_flags = flags.Flags(
    ("--data", "data", flags.FILE, "The items, as JSON Lines or CSV."),
    ("--examples", "examples", flags.FILE, "Worked examples for --shots, in the same form."),
    ("-o --out", "out", flags.FILE, "The run's folder.  [runs/ and the config's name]"),
    ("--limit", "limit", click.IntRange(min=1), "Take only the file's first items."),
)

task_flags = flags.Flags(
    ("-p --prompt", "prompt", str, "A template, such as 'Q: {question}\\nA:'."),
    ("--answer", "answer", str, "The field with the right answer."),
    ("--id", "id", str, "The field that names an item.  [a hash of its fields]"),
    ("--choices", "choices", list, "A field with a list; or repeat it, a template a choice."),
    ("--answer-format", "answer_format", str, "index (from 0), number, letter or text.  [index]"),
    ("--chat", "chat", bool, "Use the chat template."),
    ("-sys --system-prompt", "system_prompt", str, "A system prompt; implies --chat."),
    ("--preamble", "preamble", str, "Text before the first example."),
    ("--shots", "shots", int, "Examples before each item.  [0]"),
    ("--seeds", "seeds", str, "Run under each of these, as 1,2,3.  [-s, else 0]"),
    ("--extract", "extract", str, "A regular expression for the answer in a completion."),
    ("--answer-extract", "answer_extract", str, "The same, for the answer's field."),
    ("--match", "match", str, "Compare answers as exact text, or by their last number.  [exact]"),
    ("--samples", "samples", int, "Completions of each item.  [1]"),
    ("--pass-at", "pass_at", str, "Report pass@k for these, as 2,8.  [the samples]"),
)


class _Eval(flags.RequestCommand):
    """A command whose first word may name one of its tools."""

    def make_context(
        self, info_name: str | None, args: list[str], *more: Any, **extra: Any
    ) -> click.Context:
        if args and (tool := eval_tools.TOOLS.get(args[0])):
            return tool.make_context(f"{info_name} {args[0]}", args[1:], *more, **extra)
        return super().make_context(info_name, args, *more, **extra)


@click.command(cls=_Eval)
@click.argument("config", type=flags.FILE, required=False)
@flags.source_flags
@place_flags
@click.option("--split", default="1/1", help="Run one part of several, as 2/4.")
@task_flags
@flags.json_flag
@flags.engine_flags
def command(config: str | None, split: str, as_json: bool, **values: Any) -> None:
    """Evaluate a model on a data file, in a run that repeats to the bit.

    Flags override the TOML file CONFIG. The same command resumes a run that was stopped. Unless
    told otherwise, it generates 256 tokens at most, at temperature 0, with no filter.

    \b
    jaxllm eval replay RUN           run items again, and check their records
    jaxllm eval compare RUN RUN      the paired difference, and its cause
    jaxllm eval merge PART... -o RUN join the parts of a split run
    jaxllm eval harness ...          lm-evaluation-harness, with --model jaxllm
    """
    import jax
    from tqdm import tqdm

    from jaxllm.evaluation import folder, manifest
    from jaxllm.evaluation.items import read_examples, read_items
    from jaxllm.evaluation.runner import Evaluator, units_of
    from jaxllm.files.locks import lock

    task, places = _settings(config, values)
    part, parts = _split(split)
    items = read_items(places["data"], task, places.get("limit"))
    examples = read_examples(places["examples"], task) if task.shots else []
    if not (units := units_of(task, items, (part, parts))):
        raise InputError(f"part {split} has no items; split the run into fewer parts")
    name = Path(config or places["data"]).stem + (f"-{part}of{parts}" if parts > 1 else "")
    out = Path(places.get("out", Path("runs", name)))
    description = manifest.describe_job(task, items, examples, (part, parts))
    writes = jax.process_index() == 0  # Hosts that run one command together only help the first.
    if writes:
        folder.refuse_other_run(out, description)  # before the wait for a model

    values["model"] = values["model"] or places.get("model")
    load_settings = eval_tools.load_settings(values)
    llm = flags.load(values, slots=8)
    description |= manifest.describe_model(llm, task, load_settings)
    runner = Evaluator(llm, task, examples)
    runner.check(units)
    if not writes:
        deque(runner.records(units[_from_first_host(0) :]), maxlen=0)
        return
    with lock(out):
        run = folder.Run.start(out, description, items, examples)
        done = _from_first_host(sum(1 for _ in run.records()))
        log.info(f"{out} has {done} of {len(units)} records" if done else f"writing {out}")
        records = runner.records(units[done:])
        progress = {"total": len(units), "initial": done, "leave": False, "disable": None}
        with tqdm(records, unit="item", **progress) as bar:
            run.finish(bar)
    eval_tables.show_summary(run, as_json)


def _settings(config: str | None, values: flags.Values) -> tuple["Task", flags.Values]:
    """The task, and where its model, data and folder are."""
    from jaxllm.evaluation.config import read_config
    from jaxllm.evaluation.task import Task
    from jaxllm.options import merge

    settings, places = read_config(config) if config else ({}, {})
    places |= place_flags.take(values)
    given, as_typed = task_flags.take(values), values["no_escape"]
    for name in given.keys() & {"prompt", "system_prompt", "preamble"}:
        given[name] = flags.read_prompt(given[name], None, as_typed)
    for name in given.keys() & {"seeds", "pass_at"}:
        if not re.fullmatch(r" *[0-9]{1,20}( *, *[0-9]{1,20})* *", given[name]):
            raise click.UsageError(f"{name} takes numbers such as 1,2,3, not {given[name]!r:.40}")
        given[name] = [int(word) for word in given[name].split(",")]
    if len(given.get("choices", ())) == 1:
        given["choices"] = given["choices"][0]
    sampling = flags.request_options(values)
    if "seed" in sampling:
        if "seeds" in given:
            raise click.UsageError("give --seed or --seeds, not both")
        given["seeds"] = sampling.pop("seed")
    if "data" not in places:
        raise click.UsageError("name a data file with --data")
    task = Task.parse(
        settings | given | {"sampling": merge(settings.get("sampling", {}), sampling)}
    )
    if task.shots and "examples" not in places:
        raise click.UsageError(
            f"name a file of examples for the {task.shots} shots with --examples, or give --shots 0"
        )
    return task, places


def _from_first_host(count: int) -> int:
    from jax.experimental.multihost_utils import broadcast_one_to_all

    return int(broadcast_one_to_all(count))


def _split(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.UsageError(f"--split takes a part from 1 and the parts, as 2/4, not {text!r}")
    return int(match[1]), int(match[2])
