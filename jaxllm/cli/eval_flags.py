"""The flags that jaxllm eval shares with its tools."""

import re
import sys
import types
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxllm.cli import flags

if TYPE_CHECKING:
    from jaxllm.api import LLM


def numbers(text: str) -> list[int]:
    if not re.fullmatch(r" *[0-9]{1,20}( *, *[0-9]{1,20})* *", text):
        raise ValueError(f"it takes numbers such as 1,2,3, not {text!r:.40}")
    return [int(word) for word in text.split(",")]


def function(text: str) -> Any:
    """Runs the Python file of `file.py:name`, which may import the files beside it."""
    file, _, name = text.rpartition(":")
    path = Path(file)
    if not path.is_file():
        cause = f"there is no file {file}" if file else f"not {text!r:.60}"
        raise ValueError(f"it takes a function as file.py:name, and {cause}")
    module = sys.modules["jaxllm_scorer"] = types.ModuleType("jaxllm_scorer")
    module.__file__ = str(path.resolve())
    sys.path.append(str(path.resolve().parent))
    try:
        exec(compile(path.read_bytes(), file, "exec"), vars(module))
    except Exception as error:
        raise ValueError(f"{file} raised {type(error).__name__}: {error!s:.300}") from None
    if not callable(found := getattr(module, name, None)):
        raise ValueError(f"{file} has no function {name!r:.60}")
    return found


def load(model: str, **settings: Any) -> "LLM":
    """As `jaxllm.load`, but from the values of flags."""
    unset = {x.name: None for x in (*flags.source_flags.params, *flags.engine_flags.params)}
    if unknown := settings.keys() - unset.keys():
        raise click.UsageError(f"{min(unknown)} cannot be swept")
    return flags.load(unset | settings | {"model": model}, slots=8)


scorer_flag = flags.Flags(
    ("--scorer", "scorer", function, "Grade with name(text, row), given as file.py:name.")
)

grading_flags = flags.Flags(
    ("--answer", "answer", str, "The field with the right answer, or a list of them."),
    ("--answer-format", "answer_format", str, "index (from 0), number, letter or text.  [index]"),
    ("--extract", "extract", str, "A regular expression for the answer in a completion."),
    ("--answer-extract", "answer_extract", str, "The same, for the answer's field."),
    ("--match", "match", str, "Compare answers as exact text, as a number or as math.  [exact]"),
    ("--pass-at", "pass_at", numbers, "Report pass@k for these, as 2,8.  [the samples]"),
)
