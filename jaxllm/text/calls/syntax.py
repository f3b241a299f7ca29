"""One description of how calls are spelled. Their grammar and their reader both follow from it."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from jaxllm.text import markup


class Pairs(NamedTuple):
    """Arguments as a key, `assign`, a value and `close`, with `comma` before each further key."""

    assign: str
    close: str
    comma: str
    empty: str  # in place of the syntax's `middle`, if there are no arguments
    quote: str = ""  # around a string; without one, `close` ends it
    assign_string: str = ""  # if a string has an `assign` of its own
    # Of lists and objects. "bare" has keys without quotes, and `quote` around every string.
    notation: Literal["json", "python", "bare"] = "json"

    def write(self, key: str, value: Any) -> str:
        if not isinstance(value, str):
            return f"{key}{self.assign}{json.dumps(value, ensure_ascii=False)}{self.close}"
        value = json.dumps(value, ensure_ascii=False)[1:-1] if self.quote == '"' else value
        return (
            f"{key}{self.assign_string or self.assign}{self.quote}{value}{self.quote}{self.close}"
        )


class CallSyntax(NamedTuple):
    """In marked text: `start` name `middle` arguments, `between` that and the next name, `end`."""

    start: str
    middle: str
    between: str | None  # None if a turn holds one call at most
    end: str
    pairs: Pairs | None = None  # None if the arguments are a JSON object
    lead: str = "\n"  # white space between content and the calls

    @property
    def trigger(self) -> str | None:
        """What opens a call after other text. Without one, the calls are the whole answer."""
        found = re.match(f'{markup.TAG}|<[^<>"{markup.ID}{markup.INDEX}]+', self.start)
        return found[0] if found else None

    @property
    def onward(self) -> list[str]:
        """What may follow a call's arguments."""
        return [self.end] if self.between is None else [self.between, self.end]

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Calls as messages hold them."""
        text = ""
        for index, call in enumerate(calls):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            after = self.end if index == len(calls) - 1 else self.between or self.end + self.start
            text += name + self._arguments(arguments) + after
        return self.start + text

    def _arguments(self, arguments: Mapping[str, Any]) -> str:
        if not (pairs := self.pairs):
            return self.middle + json.dumps(arguments, ensure_ascii=False)
        written = pairs.comma.join(pairs.write(*pair) for pair in arguments.items())
        return self.middle + written if arguments else pairs.empty
