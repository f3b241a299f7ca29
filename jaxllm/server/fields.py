"""A request's JSON, read with its types checked."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NoReturn

from starlette.requests import ClientDisconnect, Request

from jaxllm.options import number
from jaxllm.server.refusal import Refusal, blaming
from jaxllm.server.settings import MAX_BODY_BYTES, MAX_NESTING

REQUIRED: Any = object()
_NESTING = (dict, list)
_NOUNS = {bool: "true or false", str: "text", list: "a list", dict: "an object"}
# These label or bill a request, or come back from our own replies. None changes an answer.
_BOOKKEEPING = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "cache_control", "id", "index", "status", "type", "signature"),
    *("annotations", "parsed", "parsed_arguments"),
}


class _Record:
    """Of one body. Keys are kept by their place, such as `messages[].` for those of any message."""

    def __init__(self) -> None:
        self.sent = defaultdict[str, set[str]](set)
        self.read = defaultdict[str, set[str]](set)
        self.passed_over: set[str] = set()


class Fields:
    """A JSON object. Null counts as absent, and a refusal names the field by its whole path.

    A body and the objects inside it keep one record of what was read, which `ignored` reports.
    """

    def __init__(
        self, values: Any, path: str = "", place: str = "", record: _Record | None = None
    ) -> None:
        if not isinstance(values, dict):
            raise Refusal(f"{path or 'the body'} must be a JSON object", path or None)
        self.values = {name: value for name, value in values.items() if value is not None}
        self.path = path
        self._place, self._record = place, record or _Record()
        self._record.sent[place].update(self.values)

    @classmethod
    def parse(cls, body: bytes) -> "Fields":
        too_deep = Refusal(f"the body is nested more than {MAX_NESTING} deep")
        try:
            values = json.loads(body, parse_constant=_refuse_constant)
        except ValueError as error:
            raise Refusal(f"the body is not JSON: {error}") from None
        except RecursionError:
            raise too_deep from None
        level = [values] if type(values) in _NESTING else []
        for _ in range(MAX_NESTING + 1):
            inner = (x.values() if isinstance(x, dict) else x for x in level)
            level = [x for items in inner for x in items if type(x) in _NESTING]
        if level:
            raise too_deep
        return cls(values)

    def name(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def refuse(self, key: str, complaint: str) -> NoReturn:
        raise Refusal(f"{self.name(key)} {complaint}", self.name(key))

    def get(self, key: str, kinds: type | tuple[type, ...], default: Any = None) -> Any:
        if key not in self.values:
            return self.refuse(key, "is missing") if default is REQUIRED else default
        self._record.read[self._place].add(key)
        if not isinstance(value := self.values[key], kinds):
            nouns = map(_NOUNS.__getitem__, kinds if isinstance(kinds, tuple) else [kinds])
            self.refuse(key, f"must be {' or '.join(nouns)}, not {value!r:.40}")
        return value

    def whole(self, key: str, low: int, high: int, default: Any = None) -> Any:
        if key not in self.values:
            return default
        with blaming(self.name(key)):
            return number(self.name(key), self.get(key, object), low, high)

    def one_of(self, key: str, choices: tuple[str, ...], default: Any = REQUIRED) -> str:
        if (value := self.get(key, str, default)) not in choices:
            self.refuse(key, f"must be {' or '.join(map(repr, choices))}, not {value!r:.40}")
        return value

    def inner(self, key: str, default: Any = REQUIRED) -> "Fields":
        place = f"{self._place}{key}."
        return Fields(self.get(key, dict, default), self.name(key), place, self._record)

    def each(self, key: str) -> Iterator["Fields"]:
        name, place = self.name(key), f"{self._place}{key}[]."
        items = enumerate(self.get(key, list, []))
        return (Fields(item, f"{name}[{index}]", place, self._record) for index, item in items)

    def refuse_any(self, *keys: str) -> None:
        """Unknown fields are only logged, but not those that ask for another kind of answer."""
        for key in keys:
            if self.get(key, object):
                self.refuse(key, "is not supported")

    def all(self) -> dict[str, Any]:
        return {key: self.get(key, object) for key in self.values}

    def pass_over(self, what: str) -> None:
        self._record.passed_over.add(what)

    def ignored(self) -> list[str]:
        """The fields that nothing has read, and all else that was passed over."""
        unread = {
            f"the field {place + key!r:.80}"
            for place, keys in self._record.sent.items()
            for key in keys - self._record.read[place] - _BOOKKEEPING
        }
        return sorted(unread | self._record.passed_over)


async def read_body(request: Request) -> bytes:
    too_large = Refusal(f"the body is larger than {MAX_BODY_BYTES >> 20} MiB", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise Refusal("the body was cut short") from None
    return bytes(body)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
