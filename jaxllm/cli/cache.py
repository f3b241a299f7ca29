"""jaxllm cache"""

import click

from jaxllm.cli import flags, output


@click.group()
def command() -> None:
    """Look into prompt caches and saved conversations."""


@command.command()
@click.argument("file", type=flags.FILE)
@flags.json_flag
def show(file: str, as_json: bool) -> None:
    """Print a file's model, token count, size and text."""
    from jaxllm.api.cache_file import PromptCache

    facts = PromptCache(file).describe()
    if as_json:
        output.write_json(facts)
        return
    text = facts.pop("text")
    output.write(
        "".join(f"{name + ':':13}{value}\n" for name, value in facts.items()) + f"\n{text}\n"
    )
