"""Every option of a request, declared once, and checked once, on the host.

A field of `Options`, or a `Setting` of a sampler stage, becomes a keyword of `LLM.generate`, a key
in presets, a flag and a field of the server's requests.
"""

# ruff: noqa: RUF009

import dataclasses
import difflib
import math
import secrets
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field
from typing import Any, NamedTuple

from jaxllm.errors import InputError, concerning
from jaxllm.options import kinds
from jaxllm.options.kinds import STRINGS, SWITCH, Kind, between
from jaxllm.options.kinds import number as number
from jaxllm.options.steering import Steering
from jaxllm.sampling.params import SCALARS, SETTINGS, STAGE_NAMES
from jaxllm.sampling.stage import MOST
from jaxllm.sampling.transforms import Transform
from jaxllm.text.chat import ChatOptions
from jaxllm.text.grammar import Grammar

MAX_ALTERNATIVES = 100
LLAMA_CPP_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
GRAMMAR_KINDS = {"grammar": "gbnf", "json_schema": "json_schema", "regex": "regex"}
CHAT_OPTIONS = ChatOptions._fields
VARIANT_OPTIONS = ("lora", "steer")  # they change the forward pass, and so what a cache may reuse
# Left out of records while at their defaults, so that older records and stored runs still match.
_SPARSE: tuple[str, ...] = (
    "stop_token_ids",
    "min_tokens",
    "penalize_generated_only",
    *CHAT_OPTIONS,
    *VARIANT_OPTIONS,
)


class Option(NamedTuple):
    default: Any
    kind: Kind
    help: str
    flags: str = ""  # if not the name with hyphens
    aliases: tuple[str, ...] = ()  # in a server request, a later one wins
    served: bool = True  # whether it is a field of the server's requests
    flag_help: str = ""  # more help, which holds only on the command line


def _option(default: Any, *rest: Any, **named: Any) -> Any:
    return field(default=default, metadata={"option": Option(default, *rest, **named)})


@dataclass(frozen=True)
class Options:
    """Build one with `parse`. `numbers` holds the stages' settings."""

    seed: int = _option(
        MISSING,
        between(0, 2**64 - 1, unset=-1),
        "The random seed.  [drawn and reported]",
        "-s --seed",
    )
    sample: int = _option(0, between(0, MOST), "The sample number under that seed.")
    max_tokens: int | None = _option(
        None,
        between(0, MOST, unset=-1),
        "The most tokens to make.  [-1: no limit]",
        "-n --n-predict --max-tokens",
        aliases=("n_predict", "max_completion_tokens"),
    )
    stop: tuple[str, ...] = _option((), STRINGS, "Stop at this text.", "-r --stop --reverse-prompt")
    stop_token_ids: tuple[int, ...] = _option(
        (), kinds.TOKEN_IDS, "Stop at this token, as at an end token.", "--stop-token-id"
    )
    special: bool = _option(False, SWITCH, "Show control tokens.", "-sp --special")
    top_logprobs: int = _option(  # each route has its own field for it
        0,
        between(0, MAX_ALTERNATIVES),
        "Alternatives to report for each token.",
        served=False,
        flag_help="Needs --json.",
    )
    sampled_logprobs: bool = _option(
        False,
        SWITCH,
        "Report log-probabilities after the samplers too.",
        served=False,
        flag_help="Needs --json.",
    )
    numbers: Mapping[str, float] = field(default_factory=lambda: SCALARS)
    samplers: tuple[str, ...] = _option(
        STAGE_NAMES, kinds.STAGE_ORDER, "Order: 'top_k;min_p' or 'km'.", "--samplers --sampling-seq"
    )
    logit_bias: tuple[tuple[int | str, float], ...] = _option(
        (),
        kinds.BIASES,
        "Amounts to add to some tokens' logits.",
        "-l --logit-bias",
        flag_help="As 15043+1.5 or 15043-inf.",
    )
    ignore_eos: bool = _option(False, SWITCH, "Never draw an end token.")
    dry_sequence_breakers: tuple[str, ...] = _option(
        ("\n", ":", '"', "*"),
        STRINGS,
        "Texts that end a repetition for DRY.",
        "--dry-sequence-breaker",
        flag_help="Or 'none'.",
    )
    transform: Transform | None = _option(None, kinds.FUNCTION, "Edits the logits.", served=False)
    grammar: Grammar | None = _option(None, kinds.GBNF, "A GBNF grammar to follow.")
    tools: list[dict[str, Any]] | None = _option(  # each protocol has its own shape for these three
        None, kinds.TOOLS, "Functions that the model may call, as JSON.", served=False
    )
    tool_choice: str | Mapping[str, Any] | None = _option(
        None, kinds.TOOL_CHOICE, "none, auto or required.", served=False
    )
    parallel_tool_calls: bool | None = _option(
        None,
        SWITCH,
        "Allow several calls in a reply.",
        "--parallel-tool-calls/--no-parallel-tool-calls",
        served=False,
    )
    enable_thinking: bool | None = _option(
        None, SWITCH, "Think before answering.  [as the template has it]", "--think/--no-think"
    )
    reasoning_effort: str | None = _option(
        None,
        kinds.one_of("none", "minimal", "low", "medium", "high", "xhigh", "max"),
        "How long to think: none, minimal, low, medium, high, xhigh or max.",
    )
    reasoning_budget: int | None = _option(
        None,
        between(0, MOST, unset=-1),
        "Close the thought after so many tokens.  [-1: no limit]",
        aliases=("reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"),
    )
    reasoning_format: str | None = _option(
        None, kinds.one_of("auto", "deepseek", "none"), "none leaves the thought in the content."
    )
    continue_final_message: bool | None = _option(
        None, kinds.FIELD_SWITCH, "Go on with the last message.  [if it is the assistant's]"
    )
    add_generation_prompt: bool | None = _option(
        None, kinds.FIELD_SWITCH, "Open a new turn for the assistant.  [unless continuing]"
    )
    chat_template_kwargs: dict[str, Any] | None = _option(
        None, kinds.VARIABLES, "More variables for the chat template, as JSON."
    )
    lora: str | None = _option(None, kinds.NAME, "The name of a loaded adapter.", served=False)
    steer: Steering | None = _option(None, kinds.STEERING, "A vector to add at each named point.")
    context_shift: bool = _option(False, SWITCH, "When the context fills, drop old tokens.")
    keep: int = _option(
        0, between(-1, MOST), "Tokens that a shift keeps; -1 is the prompt.", aliases=("n_keep",)
    )
    discard: float = _option(0.5, between(0.0, 1.0), "The share of the rest that a shift drops.")
    group_factor: int = _option(1, between(1, MOST), "Self-extend's factor.", "-gan --grp-attn-n")
    group_width: int = _option(512, between(1, MOST), "Self-extend's width.", "-gaw --grp-attn-w")

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> "Options":
        """Checks the keyword arguments of `LLM.generate`. None stands for the default."""
        settings = merge(settings)
        grammars = [name for name in GRAMMAR_KINDS if name in settings]
        if len(grammars) > 1:
            raise InputError("give only one of grammar, json_schema and regex", grammars[-1])
        values = {name: _checked(name, value) for name, value in settings.items()}
        if grammars:
            values["grammar"] = values.pop(grammars[0])
        if values.get("seed") is None:
            values["seed"] = secrets.randbits(31)
        scalars = {name: values.pop(name, default) for name, default in SCALARS.items()}
        return cls(**values, numbers=scalars)

    @property
    def chat(self) -> ChatOptions:
        return ChatOptions(*(getattr(self, name) for name in CHAT_OPTIONS))

    @property
    def stops_late(self) -> bool:
        """Whether the host may find the text's end only after a burst has run past it."""
        return bool(self.stop or self.stop_token_ids)

    def sampler_settings(self) -> dict[str, Any]:
        """The sampler's settings in force, as JSON that `parse` reads back."""
        return {
            **_recorded(self.numbers),
            "samplers": list(self.samplers),
            "logit_bias": [[token, x > -math.inf and x] for token, x in self.logit_bias],
            "ignore_eos": self.ignore_eos,
            "dry_sequence_breakers": list(self.dry_sequence_breakers),
        }

    def stored_settings(self) -> dict[str, Any]:
        """What a continuation inherits."""
        skipped = ("max_tokens", "transform", "sampled_logprobs", "numbers", "grammar")
        settings = {name: value for name, value in vars(self).items() if name not in skipped}
        settings["steer"] = self.steer and self.steer.to_json()
        for name, kind in GRAMMAR_KINDS.items():
            if self.grammar and self.grammar.kind == kind:
                settings[name] = self.grammar.source
        return _recorded(settings) | self.sampler_settings()


OPTIONS: dict[str, Option] = {
    **{x.name: x.metadata["option"] for x in dataclasses.fields(Options) if x.metadata},
    "json_schema": Option(None, kinds.JSON_SCHEMA, "A JSON Schema to follow.", "-j --json-schema"),
    "regex": Option(None, kinds.REGEX, "A regular expression to follow."),
    **{
        x.name: Option(x.default, kinds.of_setting(x), x.help, x.flags, x.aliases) for x in SETTINGS
    },
}
_ALIASES = {alias: name for name, option in OPTIONS.items() for alias in option.aliases}


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, and a grammar of one kind replaces one of another."""
    merged: dict[str, Any] = {}
    for layer in layers:
        given = {_ALIASES.get(name, name): x for name, x in layer.items() if x is not None}
        if given.keys() & GRAMMAR_KINDS:
            merged = {name: x for name, x in merged.items() if name not in GRAMMAR_KINDS}
        merged |= given
    return merged


def variant_settings(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """The adapter and steering among them: all that matters to a request which draws nothing."""
    return {name: x for name, x in merge(*layers).items() if name in VARIANT_OPTIONS}


def _recorded(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {n: x for n, x in settings.items() if n not in _SPARSE or x != OPTIONS[n].default}


def _checked(name: str, value: Any) -> Any:
    if name not in OPTIONS:
        close = difflib.get_close_matches(str(name), OPTIONS, n=1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise InputError(f"unknown option {name!r}{hint}", name)
    with concerning(name):
        return OPTIONS[name].kind.checked(name, value)
