"""The flags that commands share. They are spelled as llama.cpp's, and named as the library's."""

import functools
import logging
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from jaxllm.cli import output
from jaxllm.errors import InputError

if TYPE_CHECKING:
    from jaxllm.api import LLM

Values = dict[str, Any]

# These know all their work at the start.
LIST_COMMANDS = ("generate", "score", "perplexity", "eval")


class Flags:
    """A set of options: a decorator that adds them, and a way to take their values back out."""

    def __init__(self, *rows: tuple[str, str, Any, str]) -> None:
        self._rows = rows

    def __call__(self, function: Callable) -> Any:
        for spellings, name, kind, text in reversed(self._rows):
            details = {"is_flag": True, "default": None} if kind is bool else {"type": kind}
            if kind is list:
                details = {"multiple": True}
            function = click.option(*spellings.split(), name, help=text, **details)(function)
        return function

    def take(self, values: Values) -> Values:
        """Removes this set's values, and returns those that the user gave."""
        taken = {name: values.pop(name) for _, name, _, _ in self._rows}
        return {name: value for name, value in taken.items() if value not in (None, ())}


FILE = click.Path()
_CACHE_TYPES = ("f32", "f16", "bf16", "q8_0")
_BACKEND = click.Choice(["auto", "cpu", "gpu", "tpu", "xla"], False)
_ARITHMETIC = click.Choice(["portable", "fast"], False)

source_flags = Flags(
    ("-m --model", "model", str, "A hub name, a folder or a file.  [required]"),
    ("--tokenizer", "tokenizer", FILE, "A tokenizer that is kept elsewhere."),
    ("--params", "params", FILE, "Meta's params.json, if it is kept elsewhere."),
    ("--quantize", "quantize", click.Choice(["q8_0", "q4_0"], False), "Quantize the weights."),
)

engine_flags = Flags(
    ("-c --ctx-size", "context", int, "Each sequence's context; 0 is the model's.  [up to 8192]"),
    ("-b --batch-size", "batch_size", int, "The most tokens in one step.  [256 on a CPU]"),
    ("-t --threads", "threads", int, "Threads of the cpu back end.  [one a core]"),
    ("-np --parallel", "slots", int, "Sequences that run at once."),
    ("--cells", "cells", int, "The size of the pool of cells that sequences share."),
    ("--tensor-parallel", "tensor_parallel", int, "Split the model over this many devices.  [1]"),
    ("--data-parallel", "data_parallel", int, "Copies of the model that share the prompts.  [1]"),
    ("--backend", "backend", _BACKEND, "The kernels.  [auto]"),
    (
        "--arithmetic",
        "arithmetic",
        _ARITHMETIC,
        "portable has the CPU's bits on a GPU too.  [portable on a CPU, else fast]",
    ),
    ("--inexact", "inexact", bool, "Let XLA sum in any order; results then depend on the batch."),
    ("--lora", "lora", FILE, "A LoRA adapter's folder, as PEFT saves it."),
    ("--cache-type", "cache_type", click.Choice(_CACHE_TYPES, False), "[16 bits]"),
    ("-md --model-draft", "draft", str, "A small model that guesses ahead."),
    ("--draft-ngram", "draft_ngram", bool, "Guess ahead from the text so far."),
    ("--draft-min", "draft_min", int, "Draft this many tokens even if it does not pay.  [0]"),
    ("--draft-max", "draft_max", int, "The longest draft.  [16]"),
    ("--chat-template-file", "chat_template", FILE, "A Jinja template in place of the model's."),
)

request_flags = Flags(
    ("-n --n-predict --max-tokens", "max_tokens", int, "The most tokens to make.  [-1: no limit]"),
    ("-s --seed", "seed", int, "[drawn and reported]"),
    ("--sample", "sample", int, "The sample number under that seed.  [0]"),
    ("-r --stop --reverse-prompt", "stop", list, "Stop at this text; may be repeated."),
    ("-sp --special", "special", bool, "Show control tokens."),
    ("--no-escape", "no_escape", bool, "Leave \\n, \\t and the like in arguments as typed."),
    ("--top-logprobs", "top_logprobs", int, "With --json, list this many alternatives a token."),
    (
        "--context-shift",
        "context_shift",
        bool,
        "When the context fills, drop old tokens and go on.",
    ),
    ("--keep", "keep", int, "Tokens that a shift keeps at the start; -1 is the prompt.  [0]"),
    ("--discard", "discard", float, "The share of the rest that a shift drops.  [0.5]"),
    ("-gan --grp-attn-n", "group_factor", int, "Self-extend by this factor.  [1]"),
    ("-gaw --grp-attn-w", "group_width", int, "Self-extend in groups this wide.  [512]"),
    ("--grammar", "grammar", str, "Hold the output to a GBNF grammar."),
    ("--grammar-file", "grammar_file", FILE, "The same, from a file."),
    ("-j --json-schema", "json_schema", str, "Hold the output to a JSON Schema."),
    ("-jf --json-schema-file", "json_schema_file", FILE, "The same, from a file."),
    ("--regex", "regex", str, "Hold the output to a regular expression."),
    ("--preset", "preset", FILE, "A TOML file of settings, which flags override."),
    ("--temp --temperature", "temperature", float, "0 is greedy.  [the model's, else 0.8]"),
    ("--top-k", "top_k", int, "0 is off.  [the model's, else 40]"),
    ("--top-p", "top_p", float, "1 is off.  [the model's, else 0.95]"),
    ("--min-p", "min_p", float, "0 is off.  [the model's, else 0.05]"),
    ("--typical", "typical_p", float, "[1: off]"),
    ("--top-nsigma --top-n-sigma", "top_n_sigma", float, "[-1: off]"),
    ("--min-keep", "min_keep", int, "The fewest tokens that a filter leaves.  [0]"),
    ("--repeat-last-n", "repeat_last_n", int, "The penalties' window; -1 is the context.  [64]"),
    ("--repeat-penalty", "repeat_penalty", float, "[1: off]"),
    ("--presence-penalty", "presence_penalty", float, "[0: off]"),
    ("--frequency-penalty", "frequency_penalty", float, "[0: off]"),
    ("--dry-multiplier", "dry_multiplier", float, "[0: off]"),
    ("--dry-base", "dry_base", float, "[1.75]"),
    ("--dry-allowed-length", "dry_allowed_length", int, "[2]"),
    ("--dry-penalty-last-n", "dry_penalty_last_n", int, "[-1: the context]"),
    ("--dry-sequence-breaker", "dry_sequence_breakers", list, "Replaces the defaults; or 'none'."),
    ("--xtc-probability", "xtc_probability", float, "[0: off]"),
    ("--xtc-threshold", "xtc_threshold", float, "[0.1]"),
    ("--dynatemp-range", "dynatemp_range", float, "[0: off]"),
    ("--dynatemp-exp", "dynatemp_exponent", float, "[1]"),
    ("--mirostat", "mirostat", int, "Version 1 or 2.  [0: off]"),
    ("--mirostat-lr", "mirostat_eta", float, "Eta.  [0.1]"),
    ("--mirostat-ent", "mirostat_tau", float, "Tau.  [5]"),
    ("--samplers --sampling-seq", "samplers", str, "The order, as 'top_k;temperature' or 'kt'."),
    ("-l --logit-bias", "logit_bias", list, "As 15043+1.5 or 15043-inf; may be repeated."),
    ("--ignore-eos", "ignore_eos", bool, "Never draw an end token."),
)

json_flag = click.option("--json", "as_json", is_flag=True, help="Print a line of JSON a result.")


def take_source(values: Values) -> tuple[str, Values]:
    source = source_flags.take(values)
    if "model" not in source:
        raise click.UsageError("name a model with -m")
    return source.pop("model"), source


def load(values: Values, slots: int = 1) -> "LLM":
    """Loads what `source_flags` and `engine_flags` ask for."""
    from jaxllm import loading
    from jaxllm.files.disk import read_text

    model, source = take_source(values)
    settings: Values = {"slots": slots} | engine_flags.take(values)
    _check_parallelism(settings)
    if "chat_template" in settings:
        settings["chat_template"] = read_text(settings["chat_template"])
    llm = loading.load(model, **source, **settings)
    logging.getLogger("jaxllm").info(f"context {llm.context}, fingerprint {llm.fingerprint}")
    _announce_compilation()
    return llm


def _check_parallelism(settings: Values) -> None:
    import jax

    context = click.get_current_context(silent=True)
    replicas = settings.get("data_parallel", 1)
    if replicas > 1 and context and str(context.info_name).split()[0] not in LIST_COMMANDS:
        raise click.UsageError(
            f"--data-parallel shares out a list of prompts, so {context.info_name} cannot use it"
        )
    if jax.process_count() > 1 and replicas == settings.get("tensor_parallel", 1) == 1:
        raise click.UsageError(
            f"say how to use the hosts' {jax.device_count()} devices, "
            "with --tensor-parallel or --data-parallel"
        )


@functools.cache
def _announce_compilation() -> None:
    """Explains, once, the pauses of a first run."""
    import jax.monitoring

    @functools.cache
    def listen(event: str, **_: Any) -> None:
        if event == "/jax/compilation_cache/cache_misses" and not output.in_mid_line():
            logging.getLogger("jaxllm").info("compiling, which slows this run only")

    jax.monitoring.register_event_listener(listen)


def request_options(values: Values) -> Values:
    """The library's options for `request_flags`, checked before any model is loaded."""
    from jaxllm.files.disk import read_text, read_toml
    from jaxllm.options import Options, merge

    options = request_flags.take(values)
    as_typed = options.pop("no_escape", False)
    for name in ("stop", "dry_sequence_breakers"):
        if name in options:
            options[name] = [text if as_typed else unescape(text) for text in options[name]]
    if options.get("dry_sequence_breakers") == ["none"]:
        options["dry_sequence_breakers"] = []
    for name in ("grammar", "json_schema"):
        if path := options.pop(f"{name}_file", None):
            if name in options:
                raise InputError(f"give the {name} either as text or as a file")
            options[name] = read_text(path)
    if "logit_bias" in options:
        options["logit_bias"] = [_bias(text) for text in options["logit_bias"]]
    if options.get("max_tokens") == -2:  # until the context fills
        options |= {"max_tokens": -1, "context_shift": False}
    if path := options.pop("preset", None):
        preset = read_toml(path)
        try:
            Options.parse(preset)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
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
