"""The flags that choose and load a model, spelled as llama.cpp's and named as the library's."""

import functools
import logging
import re
from typing import TYPE_CHECKING, Any

import click

from jaxllm.cli import output

if TYPE_CHECKING:
    from jaxllm.api import LLM

Values = dict[str, Any]

# These know all their work at the start.
LIST_COMMANDS = ("generate", "score", "perplexity", "eval")


class Flags:
    """A set of options: a decorator that adds them, and a way to take their values back out."""

    def __init__(self, *rows: tuple[str, str, Any, str]) -> None:
        self.params = []
        for spellings, name, kind, text in rows:
            details = {"is_flag": True, "default": None} if kind is bool else {"type": kind}
            if kind is list:
                details = {"multiple": True}
            self.params.append(click.Option([*spellings.split(), name], help=text, **details))

    def __call__(self, function: Any) -> Any:
        # As `click.option` does it: the decorator nearest the function is listed last.
        vars(function).setdefault("__click_params__", []).extend(reversed(self.params))
        return function

    def take(self, values: Values) -> Values:
        """Removes this set's values, and returns those that the user gave."""
        taken = {x.name: values.pop(x.name) for x in self.params if x.name}
        return {name: value for name, value in taken.items() if value not in (None, ())}


FILE = click.Path()
_CACHE_TYPES = ("f32", "f16", "bf16", "q8_0")
_BACKEND = click.Choice(["auto", "cpu", "gpu", "tpu", "xla"], False)
_ARITHMETIC = click.Choice(["portable", "fast"], False)

source_flags = Flags(
    ("-m --model", "model", str, "A hub name (also as -hf), a folder or a file.  [required]"),
    ("--tokenizer", "tokenizer", FILE, "A tokenizer that is kept elsewhere."),
    ("--params", "params", FILE, "Meta's params.json, if it is kept elsewhere."),
    (
        "--quantize",
        "quantize",
        click.Choice(["q8_0", "q4_0", "q4_k_m"], False),
        "Quantize the weights; q4_k_m is only for random ones.",
    ),
)

engine_flags = Flags(
    (
        "-c --ctx-size",
        "context",
        int,
        "Each sequence's context; 0 is the model's.  [up to 32768; 8192 in older families]",
    ),
    ("-b --batch-size", "batch_size", int, "The most tokens in one step.  [256 on a CPU]"),
    ("-t --threads", "threads", int, "Threads of the cpu back end.  [one a core]"),
    ("-np --parallel", "slots", int, "Sequences that run at once."),
    ("--cells", "cells", int, "The size of the pool of cells that sequences share."),
    ("--snapshot-memory", "snapshot_memory", int, "MB for snapshots of recurrent state.  [1000]"),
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
    ("--lora", "lora", FILE, "A LoRA adapter as PEFT saves it: a folder or a hub name."),
    ("--cache-type", "cache_type", click.Choice(_CACHE_TYPES, False), "[16 bits]"),
    ("-md --model-draft", "draft", str, "A small model that guesses ahead."),
    ("--draft-ngram", "draft_ngram", bool, "Guess ahead from the text so far."),
    ("--draft-mtp", "draft_mtp", bool, "Guess ahead with the model's multi-token head."),
    ("--draft-min", "draft_min", int, "Draft this many tokens even if it does not pay.  [0]"),
    ("--draft-max", "draft_max", int, "The longest draft.  [16]"),
    ("--chat-template", "template", str, "Jinja text, or chatml, llama2 or llama3."),
    ("--chat-template-file", "chat_template", FILE, "A Jinja template in place of the model's."),
)

adapter_flags = Flags(
    ("--lora-modules", "modules", list, "NAME=PATH of an adapter to choose from; may be repeated."),
)

json_flag = click.option("--json", "as_json", is_flag=True, help="Print a line of JSON a result.")


def spelling(name: str) -> str:
    """The flag for an argument of `load`, or for an option."""
    known = {x.name: x.opts[-1] for x in (*source_flags.params, *engine_flags.params)}
    return known.get(name, f"--{name.replace('_', '-')}")


def take_source(values: Values) -> tuple[str, Values]:
    source = source_flags.take(values)
    if "model" not in source:
        raise click.UsageError("name a model with -m")
    return source.pop("model"), source


def load(values: Values, slots: int = 1) -> "LLM":
    """Loads what `source_flags` and `engine_flags` ask for."""
    from jaxllm import loading

    model, source = take_source(values)
    settings: Values = {"slots": slots} | engine_flags.take(values)
    if "modules" in values and (modules := adapter_flags.take(values)):
        if "lora" in settings:
            raise click.UsageError("give either --lora, for every request, or --lora-modules")
        settings["lora"] = _named_paths(modules["modules"])
    _check_parallelism(settings)
    settings["chat_template"] = _template(
        settings.pop("template", None), settings.get("chat_template")
    )
    llm = loading.load(model, **source, **settings)
    logging.getLogger("jaxllm").info(f"context {llm.context}, fingerprint {llm.fingerprint}")
    _announce_compilation()
    return llm


def _named_paths(pairs: tuple[str, ...]) -> dict[str, str]:
    paths: dict[str, str] = {}
    for pair in pairs:
        name, _, path = pair.partition("=")
        if not (name and path) or name in paths:
            raise click.UsageError(f"--lora-modules takes NAME=PATH, each name once, not {pair!r}")
        paths[name] = path
    return paths


def _template(given: str | None, path: str | None) -> str | None:
    """--chat-template takes Jinja or a name, as llama.cpp's does, or a file, as vLLM's does."""
    from jaxllm.files.disk import read_text
    from jaxllm.text.named_templates import NAMED_TEMPLATES

    if given is None:
        return None if path is None else read_text(path)
    if path is not None:
        raise click.UsageError("give either --chat-template or --chat-template-file")
    if "{" in given:
        return given
    if not re.fullmatch(r"[a-z0-9-]+", given):
        return read_text(given)
    if given not in NAMED_TEMPLATES:
        logging.getLogger("jaxllm").warning(
            f"the chat template {given} is not built in, so the model's own is used"
        )
    return NAMED_TEMPLATES.get(given)


def _check_parallelism(settings: Values) -> None:
    import jax

    context = click.get_current_context(silent=True)
    replicas, sharing = settings.get("data_parallel", 1), (*LIST_COMMANDS, "serve")
    if replicas > 1 and context and str(context.info_name).split()[0] not in sharing:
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
