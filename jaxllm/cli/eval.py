"""jaxllm eval"""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import click

from jaxllm.cli import eval_flags, eval_tables, eval_tools, flags, request_flags

place_flags = flags.Flags(
    ("--data", "data", flags.FILE, "The items, as JSON Lines or CSV."),
    ("--examples", "examples", flags.FILE, "Worked examples for --shots, in the same form."),
    ("-o --out", "out", flags.FILE, "The run's folder.  [runs/ and the config's name]"),
    ("--limit", "limit", click.IntRange(min=1), "Take only the file's first items."),
)

task_flags = flags.Flags(
    ("-p --prompt", "prompt", str, "A template, such as 'Q: {question}\\nA:'."),
    ("--id", "id", str, "The field that names an item.  [a hash of its fields]"),
    ("--choices", "choices", list, "A field with a list; or repeat it, a template a choice."),
    ("--chat", "chat", bool, "Use the chat template."),
    ("-sys --system-prompt", "system_prompt", str, "A system prompt; implies --chat."),
    ("--preamble", "preamble", str, "Text before the first example."),
    ("--shots", "shots", int, "Examples before each item.  [0]"),
    ("--seeds", "seeds", eval_flags.numbers, "Run under each of these, as 1,2,3.  [-s, else 0]"),
    ("--samples", "samples", int, "Completions of each item.  [1]"),
)


class _Eval(request_flags.RequestCommand):
    """A command whose first word may name one of its tools."""

    def make_context(
        self, info_name: str | None, args: list[str], *more: Any, **extra: Any
    ) -> click.Context:
        if args and (tool := eval_tools.TOOLS.get(args[0])):
            return tool.make_context(f"{info_name} {args[0]}", args[1:], *more, **extra)
        return super().make_context(info_name, args, *more, **extra)

    def defaults(self) -> flags.Values:
        from jaxllm.evaluation.task import SAMPLING
        from jaxllm.options import LLAMA_CPP_DEFAULTS, OPTIONS

        return {name: OPTIONS[name].default for name in LLAMA_CPP_DEFAULTS} | SAMPLING | {"seed": 0}


@click.command(cls=_Eval)
@click.argument("config", type=flags.FILE, required=False)
@flags.source_flags
@place_flags
@click.option("--split", default="1/1", help="Run one part of several, as 2/4.")
@click.option("--sweep", multiple=True, help="A run for each value, as top_k=1,40 or model=A,B.")
@task_flags
@eval_flags.grading_flags
@eval_flags.scorer_flag
@flags.json_flag
@flags.engine_flags
def command(
    config: str | None, split: str, sweep: tuple[str, ...], as_json: bool, **values: Any
) -> None:
    """Evaluate a model on a data file, in a run that repeats to the bit.

    Flags override the TOML file CONFIG. The same command resumes a run that was stopped, and one
    with more seeds, samples or items extends it. Unless told otherwise, it generates 256 tokens at
    most, at temperature 0, with no filter.

    \b
    jaxllm eval report RUN...        one page of scores, plots and outputs
    jaxllm eval regrade RUN...       grade the stored outputs anew, with no model
    jaxllm eval replay RUN           run items again, and check their records
    jaxllm eval compare RUN RUN      the paired difference, and its cause
    jaxllm eval merge PART... -o RUN join the parts of a split run
    jaxllm eval harness ...          lm-evaluation-harness, with --model jaxllm
    """
    from jaxllm.evaluation.config import read_config
    from jaxllm.evaluation.study import evaluate

    part, parts = _split(split)
    places = (read_config(config)[1] if config else {}) | place_flags.take(values)
    name = Path(config or places.get("data", "")).stem + f"-{part}of{parts}" * (parts > 1)
    load = flags.source_flags.take(values) | flags.engine_flags.take(values)
    result = evaluate(
        load.pop("model", None),
        places.get("data"),
        config=config,
        scorer=values["scorer"],
        examples=places.get("examples"),
        limit=places.get("limit"),
        out=places.get("out", Path("runs", name)),
        sweep=_axes(sweep),
        split=(part, parts),
        load=load,
        loader=eval_flags.load,
        **_settings(values),
    )
    if result:  # Only the first host has one.
        eval_tables.show(result if isinstance(result, list) else [result], as_json)


def _settings(values: flags.Values) -> flags.Values:
    given, as_typed = task_flags.take(values), values["no_escape"]
    for name in given.keys() & {"prompt", "system_prompt", "preamble"}:
        given[name] = request_flags.read_prompt(given[name], None, as_typed)
    if len(given.get("choices", ())) == 1:
        given["choices"] = given["choices"][0]
    return given | eval_flags.grading_flags.take(values) | request_flags.request_options(values)


def _axes(texts: tuple[str, ...]) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    for text in texts:
        key, _, listed = (part.strip() for part in text.partition("="))
        if not (key and listed):
            raise click.UsageError(f"--sweep takes KEY=A,B or KEY=[a JSON list], not {text!r:.60}")
        key = key.lower().replace("-", "_")
        values = (
            _value(listed) if listed.startswith("[") else [x.strip() for x in listed.split(",")]
        )
        if isinstance(values, str):
            raise click.UsageError(f"--sweep {key} starts as a JSON list, and is none")
        as_typed = key == "model" or listed.startswith("[")
        axes.setdefault(key, []).extend(values if as_typed else map(_value, values))
    return axes


def _value(text: str) -> Any:
    """A number, true, false or null, or else the text."""
    for read in json.loads, float:
        with contextlib.suppress(ValueError, RecursionError):
            return read(text)
    return request_flags.unescape(text)


def _split(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.UsageError(f"--split takes a part from 1 and the parts, as 2/4, not {text!r}")
    return int(match[1]), int(match[2])
