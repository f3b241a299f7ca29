"""The command line. Text goes to stdout, and everything else to stderr."""

import atexit
import gc
import importlib
import io
import logging
import os
import sys
from typing import NoReturn

import click

from jaxllm import pytrees
from jaxllm._version import __version__
from jaxllm.cli import flags, hosts, pasted
from jaxllm.errors import JaxllmError, spelled_by

# Each is the function `command` in the module of its name, imported when it is needed.
COMMANDS = (
    *("generate", "chat", "score", "perplexity", "eval", "serve"),
    *("convert", "cache", "tokenize", "finetune", "bench", "verify"),
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return importlib.import_module(f"jaxllm.cli.{name}").command if name in COMMANDS else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        return name, command, pasted.translate(command.get_params(ctx), rest) if command else rest


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="jaxllm")
@click.option("--coordinator", metavar="HOST:PORT", help="Run on several hosts, which meet here.")
@click.option("--hosts", "count", type=click.IntRange(min=1), help="How many they are.")
@click.option("--host-index", "index", type=click.IntRange(min=0), help="Which this is, from 0.")
@click.pass_context
def cli(
    context: click.Context, coordinator: str | None, count: int | None, index: int | None
) -> None:
    """Exact, fast inference for open language models in JAX."""
    if (coordinator, count, index) != (None, None, None):
        hosts.join(context.invoked_subcommand, coordinator, count, index)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(f"jaxllm: {record.getMessage()}", err=True)


def run(arguments: list[str]) -> int:
    """Runs one command, and returns its exit status."""
    log, notices = logging.getLogger("jaxllm"), _Notices()
    level = log.level
    log.addHandler(notices)
    log.setLevel(logging.INFO)
    try:
        with spelled_by(flags.spelling), cli.make_context("jaxllm", list(arguments)) as context:
            cli.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.ClickException as error:
        return _fail(error.format_message(), error.exit_code)
    except KeyboardInterrupt:
        click.echo(err=True)
        return 130
    except BrokenPipeError:
        return 141
    except MemoryError:
        return _fail("out of memory")
    except (JaxllmError, OSError) as error:
        return _fail(str(error))
    finally:
        log.removeHandler(notices)
        log.setLevel(level)
    return 0


def main() -> NoReturn:
    gc.set_threshold(500_000)  # importing and tracing make many objects and little garbage
    pytrees.with_flax = False
    finished: list[int] = []
    atexit.register(_leave, finished)  # first, so it is run after the threads and all other hooks
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    status = run(sys.argv[1:])
    if status:  # Python's last flush would complain again of a closed pipe or a full disk.
        try:
            sys.stdout.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        hosts.leave_at_once(status)
    finished.append(status)
    sys.exit(status)


def _leave(finished: list[int]) -> None:
    """Spares a finished command the freeing of every object and compiled program, one by one."""
    for status in finished:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _fail(message: str, status: int = 1) -> int:
    click.echo(f"jaxllm: error: {' '.join(message.splitlines())}", err=True)
    return status
