"""Checks the CUDA back end with no GPU. Start it through `scripts/check_cuda`.

\b
host    the kernels, built for the host, against the CPU's
cubins  for each card: within its shared memory, and with no spills
steps   whole decode steps of an 8B, through XLA's compiler for an H100
"""

import subprocess
import sys
from collections.abc import Iterator

import click

from jaxllm import loading
from scripts.checks.cuda import cubins, host, steps

PARTS = ("host", "cubins", "steps")


def faults(parts: tuple[str, ...], cards: tuple[str, ...], layers: int | None) -> Iterator[str]:
    if "host" in parts and subprocess.call(
        [sys.executable, "-m", "pytest", "-q", "--all", "tests/cuda"]
    ):
        yield "the tests on the host failed"
    if "cubins" in parts:
        for card in cards or host.CARDS:
            yield from cubins.faults(int(card))
    if "steps" in parts:
        yield from steps.faults(layers)


@click.command("scripts/check_cuda", help=__doc__)
@click.argument("parts", type=click.Choice(PARTS), nargs=-1)
@click.option("--sm", "cards", type=click.Choice(list(map(str, host.CARDS))), multiple=True)
@click.option("--layers", type=click.IntRange(min=1), help="Cut the 8B to this many.")
def main(parts: tuple[str, ...], cards: tuple[str, ...], layers: int | None) -> None:
    loading.use_compilation_cache()
    count = 0
    for fault in faults(parts or PARTS, cards, layers):
        click.echo(f"FAILED: {fault}")
        count += 1
    sys.exit(f"{count} checks failed" if count else 0)


main()
