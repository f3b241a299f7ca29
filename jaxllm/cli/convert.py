"""jaxllm convert"""

import logging
from typing import Any

import click

from jaxllm.cli import flags


@click.command()
@flags.source_flags
@click.option("-o", "--output", required=True, type=flags.FILE, help="The new folder.")
def command(output: str, **values: Any) -> None:
    """Write a model as an Orbax checkpoint, which -m opens."""
    from jaxllm.checkpoints import convert, open_checkpoint

    model, source = flags.take_source(values)
    checkpoint = open_checkpoint(model, **source)
    convert(checkpoint, output)
    logging.getLogger("jaxllm").info(
        f"wrote {checkpoint.nbytes / 1e6:,.1f} MB of weights to {output}"
    )
