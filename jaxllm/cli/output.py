"""Printing completions."""

import json
import logging
import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from jaxllm.engine.results import Chunk, Completion


_last_written = "\n"


def write(text: str) -> None:
    global _last_written
    _last_written = text[-1:] or _last_written
    sys.stdout.write(text)
    sys.stdout.flush()


def write_reply(chunks: Iterable["Chunk"]) -> None:
    """A file gets the whole text. A terminal gets the thought dimmed, and a line for each call."""
    last = None
    for chunk in chunks:
        if not sys.stdout.isatty():
            write(chunk.text)
            continue
        for kind, text, *_ in chunk.deltas:
            if last and kind != "arguments" and (kind != last or kind == "call"):
                write("\n\n" if last == "reasoning" else "\n")
            dims, last = kind == "reasoning" and not os.environ.get("NO_COLOR"), kind
            write(click.style(text, dim=True) if dims else text + " " * (kind == "call"))


def in_mid_line() -> bool:
    """Whether a notice would now break into the text on a terminal."""
    return sys.stdout.isatty() and _last_written != "\n"


def write_json(record: Any) -> None:
    write(json.dumps(record) + "\n")


def report(completion: "Completion") -> None:
    """The timing line."""
    t = completion.timings
    parts = [
        f"prompt {t['cache_n']} cached + {t['prompt_n']} tokens at {t['prompt_per_second']:.1f}/s",
        f"{t['predicted_n']} generated at {t['predicted_per_second']:.1f}/s",
        *acceptance(t.get("draft_n", 0), t.get("draft_n_accepted", 0)),
        f"seed {completion.seed}" + (f" sample {completion.sample}" if completion.sample else ""),
        completion.finish_reason,
    ]
    logging.getLogger("jaxllm").info(", ".join(parts))


def acceptance(drafted: float, accepted: float) -> list[str]:
    return [f"{accepted} of {drafted} drafted kept ({accepted / drafted:.0%})"] if drafted else []
