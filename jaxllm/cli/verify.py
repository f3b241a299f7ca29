"""jaxllm verify"""

import click


@click.command()
def command() -> None:
    """Check the exactness contract on this device."""
