"""A page about finished runs, with its figures and tables also as files for a paper."""

import base64
import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path

import jinja2

from jaxllm.evaluation.report import sections
from jaxllm.evaluation.report.browsing import browsable
from jaxllm.evaluation.report.groups import groupings
from jaxllm.evaluation.report.results import Results
from jaxllm.evaluation.run import Run
from jaxllm.files.disk import replacing

Runs = Run | str | os.PathLike[str]

_OWN_FILE = r"(scores|differences|pass-at-k|by-[\w-]*)\.(svg|md|tex)"


def report(
    runs: Runs | Iterable[Runs],
    out: str | os.PathLike[str] = "report.html",
    *,
    title: str = "Evaluation report",
    labels: Sequence[str] = (),
    metric: str | None = None,
    by: str | Sequence[str] = (),
) -> Path:
    """Writes one HTML page about runs or sweeps, and returns its path. It loads no model.

    The figures and tables of `report.html` also go to `report_files/`, as SVG, Markdown and LaTeX.
    An `out` that does not end in `.html` is the folder for both.

    Args:
        runs: What `evaluate` returned, or folders. Differences are drawn against the first run.
        labels: A name for each run.
        metric: The score that is compared in detail. By default, the first run's main one.
        by: Columns of the data to split the score by. By default, those with few values.
    """
    results = Results([runs] if isinstance(runs, Run | str | os.PathLike) else runs, labels, metric)
    parts = [
        sections.scores(results),
        *sections.differences(results),
        *sections.pass_at_k(results),
        *sections.by_columns(results, groupings(results, [by] if isinstance(by, str) else by)),
    ]
    page = Path(out)
    page = page if page.suffix.lower() in (".html", ".htm") else page / "report.html"
    folder = page.with_name(f"{page.stem}_files")
    files = {folder / name: text for part in parts for name, text in part.files.items()}
    files[page] = _html(title, results, parts)

    folder.mkdir(parents=True, exist_ok=True)
    for path, text in files.items():
        with replacing(path) as partial:
            partial.write_bytes(_encoded(text))
    for stale in {*folder.iterdir()} - {*files}:  # an earlier report's figures
        if re.fullmatch(_OWN_FILE, stale.name):
            stale.unlink()
    return page


def _html(title: str, results: Results, parts: list[sections.Section]) -> str:
    template, style, script = (
        resources.files(__package__).joinpath(f"page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["base64"] = lambda text: base64.b64encode(_encoded(text)).decode()
    return environment.from_string(template).render(
        title=title,
        results=results,
        sections=parts,
        settings=sections.settings(results),
        data=browsable(results),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # data may hold a lone surrogate
