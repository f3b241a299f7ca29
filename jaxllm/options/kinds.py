"""The kinds of value that options take. Each checks a caller's value and gives its plain form."""

import json
import math
import numbers
from collections.abc import Callable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from jaxllm.errors import InputError
from jaxllm.options.steering import Steering
from jaxllm.sampling.params import stage_names
from jaxllm.sampling.stage import MOST, Setting
from jaxllm.text.grammar import Grammar
from jaxllm.text.tokenizer import require_unicode
from jaxllm.text.tools import checked_tools

MAX_STRINGS, MAX_STRING_LENGTH = 256, 4096
MAX_STOP_TOKENS = 256


class Kind(NamedTuple):
    flag_type: type | None  # `list` for a flag that may be repeated, None for no flag
    accepts: Any  # for `isinstance`
    read: Callable[[str, Any], Any] = lambda name, value: value

    def checked(self, name: str, value: Any) -> Any:
        if not isinstance(value, self.accepts):
            raise InputError(f"{name} cannot be {value!r:.40}")
        return self.read(name, value)


def number(name: str, value: Any, low: float, high: float) -> Any:
    """Checks a value against its range. It must be whole if `low` is."""
    whole = isinstance(low, int)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        given: Any = value
        if low <= given <= high and (not whole or given == int(given)):
            return int(given) if whole else float(given)
    kind = "a whole number" if whole else "a number"
    raise InputError(f"{name} must be {kind} from {low} to {high}, not {value!r:.40}")


def between(low: float, high: float, unset: int | None = None) -> Kind:
    """A number. `unset`, such as llama.cpp's -1 for no limit, is read as None."""

    def read(name: str, value: Any) -> Any:
        return None if unset is not None and value == unset else number(name, value, low, high)

    return Kind(type(low), object, read)


def one_of(*words: str) -> Kind:
    def read(name: str, value: Any) -> Any:
        if value not in words:
            raise InputError(f"{name} must be one of {', '.join(words)}, not {value!r:.40}")
        return value

    return Kind(str, str, read)


def of_setting(setting: Setting) -> Kind:
    return SWITCH if isinstance(setting.default, bool) else between(setting.low, setting.high)


def _strings(name: str, value: Any) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or not all(isinstance(x, str) and x for x in strings):
        raise InputError(f"{name} must be non-empty text or a list of it, not {value!r:.40}")
    if len(strings) > MAX_STRINGS or any(len(x) > MAX_STRING_LENGTH for x in strings):
        raise InputError(
            f"{name} takes {MAX_STRINGS} strings of {MAX_STRING_LENGTH} characters at most"
        )
    return tuple(require_unicode(string, name) for string in strings)


def _token_ids(name: str, ids: Any) -> tuple[int, ...]:
    if len(ids := list(ids)) > MAX_STOP_TOKENS:
        raise InputError(f"{name} takes {MAX_STOP_TOKENS} token ids at most")
    return tuple(number(f"a token id in {name}", x, 0, MOST) for x in ids)


def _biases(name: str, pairs: Any) -> tuple[tuple[int | str, float], ...]:
    return tuple(map(_bias, pairs.items() if isinstance(pairs, Mapping) else pairs))


def _bias(pair: Any) -> tuple[int | str, float]:
    """A token id or text, and a number to add; False or -inf bans it."""
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise InputError(f"logit_bias takes pairs of a token and a bias, not {pair!r:.40}")
    token, bias = pair
    if isinstance(token, str) and token.isascii() and token.isdigit():  # a key in a JSON object
        token = int(token[:20])
    if not isinstance(token, str):
        token = number("a token id in logit_bias", token, 0, MOST)
    if bias is False or bias == -math.inf:
        return token, -math.inf
    return token, number("a bias in logit_bias", bias, -1e6, 1e6)


def _json(name: str, value: Any) -> Any:
    """On the command line, an object or a list is given as its text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {error}") from None


def _tools(name: str, value: Any) -> list[Any]:
    return checked_tools(Kind(None, list | tuple).checked(name, _json(name, value)))


def _variables(name: str, value: Any) -> dict[str, Any]:
    return dict(Kind(None, Mapping).checked(name, _json(name, value)))


SWITCH = Kind(bool, bool)
FIELD_SWITCH = Kind(None, bool)
FUNCTION = Kind(None, Callable)
NAME = Kind(None, str, lambda _, name: name or None)
STEERING = Kind(None, Mapping, lambda _, vectors: Steering(vectors) or None)
STRINGS = Kind(list, object, _strings)
TOKEN_IDS = Kind(list, list | tuple | Set | range | np.ndarray, _token_ids)
BIASES = Kind(list, Mapping | list | tuple, _biases)
STAGE_ORDER = Kind(str, str | list | tuple, lambda _, stages: stage_names(stages))
TOOLS = Kind(str, object, _tools)
TOOL_CHOICE = Kind(str, str | Mapping)
VARIABLES = Kind(str, object, _variables)
GBNF = Kind(str, str | Grammar, lambda _, x: Grammar.gbnf(x) if isinstance(x, str) else x)
JSON_SCHEMA = Kind(str, str | Mapping, lambda _, schema: Grammar.json_schema(schema))
REGEX = Kind(str, str, lambda _, pattern: Grammar.regex(pattern))
