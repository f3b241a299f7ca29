"""jaxllm eval report"""

from typing import Any

import click

from jaxllm.cli import flags, output


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=flags.FILE)
@click.option(
    "-o", "--out", default="report.html", type=flags.FILE, help="The page.  [report.html]"
)
@click.option("--title", default="Evaluation report", help="The page's heading.")
@click.option("--label", "labels", multiple=True, help="A run's name; repeat it for each run.")
@click.option("--metric", help="The score to compare in detail.  [the first run's main one]")
@click.option(
    "--by", multiple=True, help="Split by this column; may be repeated.  [any with few values]"
)
def report(**values: Any) -> None:
    """Write a page about runs or sweeps, and its figures and tables as SVG, Markdown and LaTeX.

    Differences are drawn against the first run. No model is loaded.
    """
    from jaxllm.evaluation.report import report as write

    output.write(f"{write(**values)}\n")
