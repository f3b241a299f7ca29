"""jaxllm serve"""

import re
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxllm.cli import flags, request_flags

if TYPE_CHECKING:
    from jaxllm.api import LLM

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

server_flags = flags.Flags(
    ("--host", "host", str, "The address to listen on.  [127.0.0.1]"),
    ("--port", "port", click.IntRange(0, 65535), "0 takes any free one.  [8080]"),
    ("-a --alias", "alias", str, "The model's name in replies."),
    ("--allow-origin", "origins", list, "A site whose pages may call, or *; may be repeated."),
    ("--allow-host", "hosts", list, "A name that clients know this machine by; may be repeated."),
    (
        "--slot-save-path",
        "slot_folder",
        click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
        "The folder for saved slots.",
    ),
    ("--max-queue", "max_queue", click.IntRange(0), "Completions that may wait.  [256]"),
    (
        "--drain-timeout",
        "drain_seconds",
        click.IntRange(0, 86400),
        "Seconds that requests get to finish after SIGTERM.  [30]",
    ),
)


class _Serve(request_flags.RequestCommand):
    def defaults(self) -> flags.Values:
        from jaxllm.options import LLAMA_CPP_DEFAULTS, OPTIONS

        return {name: OPTIONS[name].default for name in LLAMA_CPP_DEFAULTS}


@click.command(cls=_Serve)
@flags.source_flags
@server_flags
@click.option("--api-key", envvar="JAXLLM_API_KEY", help="Require this key.  [$JAXLLM_API_KEY]")
@click.option("--metrics", "--slots", "--jinja", is_flag=True, hidden=True, expose_value=False)
@flags.engine_flags
@flags.adapter_flags
def command(api_key: str | None, **values: Any) -> None:
    """Serve a model over HTTP, to OpenAI's, Anthropic's and llama.cpp's clients.

    The flags for sampling set the defaults of requests, and -n their limit. Where they are not
    given, /completion alone takes the model's recommended settings, or else llama.cpp's.
    """
    from jaxllm.server.running import Server
    from jaxllm.server.settings import ServerSettings

    flags.take_source(dict(values))
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise click.UsageError("the API key must be ASCII, without spaces, and not empty")
    given = server_flags.take(values)
    given["origins"] = tuple(map(_origin, given.get("origins", ())))
    server = Server(
        ServerSettings(**given, api_key=api_key, defaults=request_flags.request_options(values))
    )
    usual = {number: signal.getsignal(number) for number in _STOP_SIGNALS}

    def drain(*_: object) -> None:
        for number in _STOP_SIGNALS:  # a second signal ends the process at once
            signal.signal(number, signal.SIG_DFL)
        server.drain()

    def load() -> "LLM":
        llm = flags.load(values, slots=8)
        for number in _STOP_SIGNALS:
            signal.signal(number, drain)
        return llm

    try:
        server.run(load)
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


def _origin(text: str) -> str:
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+", origin):
        raise click.UsageError(f"an origin looks like http://localhost:3000, not {text!r}")
    return origin
