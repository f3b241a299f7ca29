"""What programs may rely on. `python -m tests.test_public_surface` prints it."""

import dataclasses
import inspect
from pathlib import Path

import click

import jaxllm
from jaxllm.cli import cli
from jaxllm.cli.eval_tools import TOOLS
from jaxllm.engine.prompts import PROMPT_OPTIONS
from jaxllm.options import OPTIONS

RECORD = Path(__file__).with_name("public_surface.txt")


def describe(name, thing):
    if inspect.isclass(thing):
        fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
        names = [field.name for field in fields] or getattr(thing, "_fields", ())
        yield f"{name}: {' '.join(names) or 'class'}"
        owners = thing.__mro__[:-1] if thing is jaxllm.LLM else [thing]
        for member, value in (each for owner in owners for each in vars(owner).items()):
            if not member.startswith("_") and member not in names:
                yield from describe(f"{name}.{member}", value)
    elif inspect.isfunction(thing := inspect.unwrap(thing)):
        signature = inspect.signature(thing)
        listed = {*OPTIONS, *PROMPT_OPTIONS} - {*thing.__code__.co_varnames}
        own = [x for x in signature.parameters.values() if x.name not in listed]
        bare = [x.replace(annotation=x.empty) for x in own]
        yield f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"
    else:
        yield name


def flags(name, command):
    params = command.get_params(click.Context(command, help_option_names=[]))
    yield f"{name}: " + " ".join(flag for param in params for flag in param.opts)
    for tool in TOOLS if name == "jaxllm eval" else ():
        yield from flags(f"{name} {tool}", TOOLS[tool])
    if isinstance(command, click.Group):
        context = click.Context(command)
        for child in command.list_commands(context):
            yield from flags(f"{name} {child}", command.get_command(context, child))


def surface():
    lines = [f"options: {' '.join(sorted(OPTIONS))}", *flags("jaxllm", cli)]
    for module in (jaxllm, jaxllm.kv, jaxllm.sampling):
        for name in module.__all__:
            lines += describe(f"{module.__name__}.{name}", getattr(module, name))
    return lines


def test_the_public_surface_is_as_recorded():
    assert surface() == RECORD.read_text().splitlines()


if __name__ == "__main__":
    print(*surface(), sep="\n")
