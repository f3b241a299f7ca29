"""The flags of a request: one for each of the library's options, and the text of a prompt."""

import functools
import re

import click

from jaxllm.cli.flags import FILE, Flags, Values
from jaxllm.errors import InputError, located


@functools.cache
def _flags(**defaults: float) -> Flags:
    """A flag for each of the library's options, and four that only a command line needs.

    `defaults` are shown in the help, in place of the usual ones.
    """
    from jaxllm.options import LLAMA_CPP_DEFAULTS, OPTIONS

    rows = []
    for name, (default, kind, text, spellings, *_) in OPTIONS.items():
        text = f"{text} {OPTIONS[name].flag_help}".rstrip()
        if name in defaults:
            text = f"{text.partition('  [')[0]}  [{defaults[name]:g}]"
        elif name in LLAMA_CPP_DEFAULTS:
            text += f"  [the model's, else {LLAMA_CPP_DEFAULTS[name]}]"
        elif type(default) in (int, float):
            text += f"  [{default:g}]"
        elif kind.flag_type is list:
            text += " May be repeated."
        if kind.flag_type:
            rows.append((spellings or f"--{name.replace('_', '-')}", name, kind.flag_type, text))
    return Flags(
        *rows,
        ("--preset", "preset", FILE, "A TOML file of settings, which flags override."),
        ("--grammar-file", "grammar_file", FILE, "--grammar, from a file."),
        ("-jf --json-schema-file", "json_schema_file", FILE, "--json-schema, from a file."),
        ("--no-escape", "no_escape", bool, "Leave \\n, \\t and the like in arguments as typed."),
    )


class RequestCommand(click.Command):
    """Takes a request's flags. They need JAX, so they are added only when the command is used."""

    def defaults(self) -> Values:
        """Those that differ from the other commands'."""
        return {}

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        help_flag = super().get_params(ctx)[len(self.params) :]
        return [*self.params, *_flags(**self.defaults()).params, *help_flag]


def request_options(values: Values) -> Values:
    """The library's options for a `RequestCommand`, checked before any model is loaded."""
    from jaxllm.files.disk import read_text, read_toml
    from jaxllm.options import OPTIONS, Options, kinds, merge

    options = _flags().take(values)
    as_typed = options.pop("no_escape", False)
    for name in options.keys() & OPTIONS:
        if OPTIONS[name].kind is kinds.STRINGS:
            options[name] = [text if as_typed else unescape(text) for text in options[name]]
    if options.get("dry_sequence_breakers") == ["none"]:
        options["dry_sequence_breakers"] = []
    for name in ("grammar", "json_schema"):
        if path := options.pop(f"{name}_file", None):
            if name in options:
                raise InputError(f"give the {name} either as text or as a file")
            options[name] = read_text(path)
    if ids := options.get("stop_token_ids"):
        options["stop_token_ids"] = [click.INT(text) for text in ids]
    if "logit_bias" in options:
        options["logit_bias"] = [_bias(text) for text in options["logit_bias"]]
    if options.get("max_tokens") == -2:  # until the context fills
        options |= {"max_tokens": -1, "context_shift": False}
    if path := options.pop("preset", None):
        preset = read_toml(path)
        with located(path):
            Options.parse(preset)
        options = merge(preset, options)
    Options.parse(options)
    return options


def read_prompt(text: str | None, path: str | None, as_typed: bool | None = True) -> str | None:
    """The text of -p, or that of -f without its last newline."""
    from jaxllm.files.disk import read_text

    if path is None:
        return text if text is None or as_typed else unescape(text)
    if text is not None:
        raise click.UsageError("give the prompt with -p or with -f, not both")
    return read_text("/dev/stdin" if path == "-" else path).removesuffix("\n")


def unescape(text: str) -> str:
    controls = {"n": "\n", "r": "\r", "t": "\t"}
    return re.sub(r"""\\([nrt\\'"])""", lambda match: controls.get(match[1], match[1]), text)


def _bias(text: str) -> tuple[int, float]:
    match = re.fullmatch(r"(\d{1,18})([+-](?:inf|(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?))", text.lower())
    if not match:
        raise InputError(f"a logit bias looks like 15043+1.5 or 15043-inf, not {text!r}")
    return int(match[1]), float(match[2])
