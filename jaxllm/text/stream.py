"""Tokens to text as they arrive, ending at a stop string."""

import codecs
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache

from jaxllm.errors import InputError
from jaxllm.text.tokenizer import Tokenizer, require_unicode


class StopFilter:
    """Releases text once nothing that follows can make it part of a stop string.

    Each character costs about two binary searches, however many and long the strings are.
    """

    def __init__(self, stop: Sequence[str] = (), held: str = "") -> None:
        strings = (stop,) if isinstance(stop, str) else tuple(stop)
        for string in strings:
            if not isinstance(string, str) or not string:
                raise InputError(f"a stop string must be non-empty text, not {string!r}")
        self._forwards, self._backwards = _sorted_both_ways(strings)
        self.held = held
        self.stopped: str | None = None

    def push(self, text: str, may_stop: bool = True) -> str:
        """Add text, and return what is safe to show now."""
        if self.stopped is not None:
            return ""
        added, text = len(text), self.held + text
        backwards = text[::-1]
        if may_stop and any(self._ends_in_stop(backwards[x:]) for x in range(added)):
            end, self.stopped = min((text.find(x), x) for x in self._forwards if x in text)
            self.held = ""
        else:
            end = next((x for x in range(len(text)) if self._begins_stop(text[x:])), len(text))
            self.held = text[end:]
        return text[:end]

    def flush(self) -> str:
        """End the text, and return what was held back."""
        text, self.held = self.held, ""
        return text

    def _ends_in_stop(self, backwards: str) -> bool:
        index = bisect_right(self._backwards, backwards)
        return index > 0 and backwards.startswith(self._backwards[index - 1])

    def _begins_stop(self, text: str) -> bool:
        index = bisect_right(self._forwards, text)
        return index < len(self._forwards) and self._forwards[index].startswith(text)


@lru_cache(8)  # The samples of one prompt share their strings.
def _sorted_both_ways(strings: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Of the reversed strings none begins another, so a match is next to the text in order."""
    backwards: list[str] = []
    for string in sorted(require_unicode(x, "a stop string")[::-1] for x in strings):
        if not backwards or not string.startswith(backwards[-1]):
            backwards.append(string)
    return sorted(strings), backwards


class TextStream:
    """Releases text once no later token can change it or make it part of a stop string.

    `held` is the whole state: a new stream built with it continues exactly. `stopped` is the
    stop string that ended the text, after which the stream releases nothing more.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        *,
        special: bool = False,
        held: bytes = b"",
    ) -> None:
        self._tokenizer = tokenizer
        self._special = special
        self._stops = StopFilter(stop)
        self._unread = held  # bytes that the filter has yet to see

    @property
    def held(self) -> bytes:
        return b"" if self.stopped is not None else self._stops.held.encode() + self._unread

    @property
    def stopped(self) -> str | None:
        return self._stops.stopped

    def push(self, token: int, may_stop: bool = True) -> str:
        """Add a token, and return the text that is safe to show now."""
        if not self._special and self._tokenizer.is_special(token):
            return ""
        return self._stops.push(self._decode(self._tokenizer.token_bytes(token)), may_stop)

    def flush(self) -> str:
        """End the text, and return what was held back. A partial character becomes U+FFFD."""
        return self._stops.push(self._decode(b"", final=True)) + self._stops.flush()

    def _decode(self, piece: bytes, final: bool = False) -> str:
        pending = self._unread + piece
        text, decoded = codecs.utf_8_decode(pending, "replace", final)
        self._unread = pending[decoded:]
        return text
