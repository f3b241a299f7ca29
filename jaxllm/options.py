"""The settings of one request, checked once, on the host."""

import dataclasses
import difflib
import math
import numbers
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxllm.errors import InputError
from jaxllm.sampling.chain import Transform
from jaxllm.sampling.params import SCALARS, STAGES, stage_names
from jaxllm.text.grammar import Grammar
from jaxllm.text.tokenizer import require_unicode

MAX_ALTERNATIVES = 20
MAX_STRINGS, MAX_STRING_LENGTH = 256, 4096
LLAMA_CPP_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}

_INT = 2**30
_RANGES: dict[str, tuple[float, float]] = {
    "max_tokens": (0, _INT),
    "seed": (0, 2**64 - 1),
    "sample": (0, _INT),
    "top_logprobs": (0, MAX_ALTERNATIVES),
    "keep": (-1, _INT),
    "discard": (0.0, 1.0),
    "group_factor": (1, _INT),
    "group_width": (1, _INT),
    "temperature": (0.0, 1e6),
    "top_k": (-1, _INT),
    "top_p": (0.0, 1.0),
    "min_p": (0.0, 1.0),
    "typical_p": (0.0, 1.0),
    "top_n_sigma": (-1.0, 1e6),
    "min_keep": (0, _INT),
    "repeat_last_n": (-1, _INT),
    "repeat_penalty": (1e-3, 1e3),
    "frequency_penalty": (-1e6, 1e6),
    "presence_penalty": (-1e6, 1e6),
    "dry_multiplier": (0.0, 1e6),
    "dry_base": (1.0, 1e6),
    "dry_allowed_length": (0, 2**20),
    "dry_penalty_last_n": (-1, _INT),
    "xtc_probability": (0.0, 1.0),
    "xtc_threshold": (0.0, 1.0),
    "dynatemp_range": (0.0, 1e6),
    "dynatemp_exponent": (0.0, 1e6),
    "mirostat": (0, 2),
    "mirostat_tau": (0.0, 1e3),
    "mirostat_eta": (0.0, 1e3),
}
GRAMMAR_KINDS = {"grammar": "gbnf", "json_schema": "json_schema", "regex": "regex"}
_ALIASES = {"n_predict": "max_tokens", "n_keep": "keep", "temp": "temperature"}


@dataclass(frozen=True)
class Options:
    """Build one with `parse`. `numbers` holds the scalar fields of `SamplerParams`."""

    seed: int
    sample: int = 0
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    special: bool = False
    top_logprobs: int = 0
    numbers: Mapping[str, float] = field(default_factory=lambda: SCALARS)
    samplers: tuple[str, ...] = tuple(STAGES)
    logit_bias: tuple[tuple[int | str, float], ...] = ()
    ignore_eos: bool = False
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    transform: Transform | None = None
    grammar: Grammar | None = None
    context_shift: bool = False
    keep: int = 0
    discard: float = 0.5
    group_factor: int = 1
    group_width: int = 512

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> "Options":
        """Checks the keyword arguments of `LLM.generate`. None stands for the default."""
        settings = merge(settings)
        if sum(name in settings for name in GRAMMAR_KINDS) > 1:
            raise InputError("give only one of grammar, json_schema and regex")
        values = {name: _checked(name, value) for name, value in settings.items()}
        for name in values.keys() & GRAMMAR_KINDS:
            values["grammar"] = values.pop(name)
        if values.get("seed") is None:
            values["seed"] = draw_seed()
        scalars = {name: values.pop(name, default) for name, default in SCALARS.items()}
        return cls(**values, numbers=scalars)

    def sampler_settings(self) -> dict[str, Any]:
        """The sampler's settings in force, as JSON that `parse` reads back."""
        return {
            **self.numbers,
            "samplers": list(self.samplers),
            "logit_bias": [[token, x > -math.inf and x] for token, x in self.logit_bias],
            "ignore_eos": self.ignore_eos,
            "dry_sequence_breakers": list(self.dry_sequence_breakers),
        }

    def stored_settings(self) -> dict[str, Any]:
        """What a continuation inherits: all but `max_tokens` and `transform`."""
        skipped = ("max_tokens", "transform", "numbers", "grammar")
        settings = {name: value for name, value in vars(self).items() if name not in skipped}
        for name, kind in GRAMMAR_KINDS.items():
            if self.grammar and self.grammar.kind == kind:
                settings[name] = self.grammar.source
        return settings | self.sampler_settings()


NAMES = ({field.name for field in dataclasses.fields(Options)} - {"numbers"}).union(
    SCALARS, GRAMMAR_KINDS
)


def draw_seed() -> int:
    return secrets.randbits(31)


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, and a grammar of one kind replaces one of another."""
    merged: dict[str, Any] = {}
    for layer in layers:
        given = {_ALIASES.get(name, name): x for name, x in layer.items() if x is not None}
        if given.keys() & GRAMMAR_KINDS:
            merged = {name: x for name, x in merged.items() if name not in GRAMMAR_KINDS}
        merged |= given
    return merged


def number(name: str, value: Any, low: float, high: float) -> Any:
    """Checks a value against its range. It must be whole if `low` is."""
    whole = isinstance(low, int)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        given: Any = value
        if low <= given <= high and (not whole or given == int(given)):
            return int(given) if whole else float(given)
    kind = "a whole number" if whole else "a number"
    raise InputError(f"{name} must be {kind} from {low} to {high}, not {value!r:.40}")


def _checked(name: str, value: Any) -> Any:
    if name not in NAMES:
        close = difflib.get_close_matches(str(name), NAMES, n=1)
        raise InputError(
            f"unknown option {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")
        )
    if name in ("seed", "max_tokens") and value == -1:
        return None
    if name in _RANGES:
        return number(name, value, *_RANGES[name])
    match name, value:
        case "stop" | "dry_sequence_breakers", _:
            return _strings(name, value)
        case "samplers", str() | list() | tuple():
            return stage_names(value)
        case "logit_bias", Mapping() | list() | tuple():
            return tuple(map(_bias, value.items() if isinstance(value, Mapping) else value))
        case "grammar", Grammar():
            return value
        case "json_schema", Mapping():
            return Grammar.json_schema(value)
        case "grammar" | "json_schema" | "regex", str():
            return Grammar(GRAMMAR_KINDS[name], value)
        case "transform", _ if callable(value):
            return value
        case "special" | "ignore_eos" | "context_shift", bool():
            return value
    raise InputError(f"{name} cannot be {value!r:.40}")


def _strings(name: str, value: Any) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or not all(isinstance(x, str) and x for x in strings):
        raise InputError(f"{name} must be non-empty text or a list of it, not {value!r:.40}")
    if len(strings) > MAX_STRINGS or any(len(x) > MAX_STRING_LENGTH for x in strings):
        raise InputError(
            f"{name} takes {MAX_STRINGS} strings of {MAX_STRING_LENGTH} characters at most"
        )
    return tuple(require_unicode(string, name) for string in strings)


def _bias(pair: Any) -> tuple[int | str, float]:
    """A token id or text, and a number to add; False or -inf bans it."""
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise InputError(f"logit_bias takes pairs of a token and a bias, not {pair!r:.40}")
    token, bias = pair
    if isinstance(token, str) and token.isascii() and token.isdigit():  # a key in a JSON object
        token = int(token[:20])
    if not isinstance(token, str):
        token = number("a token id in logit_bias", token, 0, _INT)
    if bias is False or bias == -math.inf:
        return token, -math.inf
    return token, number("a bias in logit_bias", bias, -1e6, 1e6)
