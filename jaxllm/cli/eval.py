"""jaxllm eval"""

import click


@click.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(arguments: tuple[str, ...]) -> None:
    """Run lm-evaluation-harness, with `--model jaxllm` among its back ends."""
    from jaxllm.evaluation.harness import launch

    launch(arguments)
