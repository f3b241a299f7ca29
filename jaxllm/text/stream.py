"""Tokens to text as they arrive, ending at a stop string."""

import codecs
from collections.abc import Sequence

from jaxllm.errors import InputError
from jaxllm.text.tokenizer import Tokenizer, require_unicode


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
        self._stop = (stop,) if isinstance(stop, str) else tuple(stop)
        for string in self._stop:
            if not isinstance(string, str) or not string:
                raise InputError(f"a stop string must be non-empty text, not {string!r}")
            require_unicode(string, "a stop string")
        self._tokenizer = tokenizer
        self._special = special
        self.held = held
        self.stopped: str | None = None

    def push(self, token: int, may_stop: bool = True) -> str:
        """Add a token, and return the text that is safe to show now."""
        hidden = not self._special and self._tokenizer.is_special(token)
        if hidden or self.stopped is not None:
            return ""
        pending = self.held + self._tokenizer.token_bytes(token)
        return self._release(pending, final=False, may_stop=may_stop)

    def flush(self) -> str:
        """End the text, and return what was held back. A partial character becomes U+FFFD."""
        return self._release(self.held, final=True)

    def _release(self, pending: bytes, *, final: bool, may_stop: bool = True) -> str:
        text, decoded = codecs.utf_8_decode(pending, "replace", final)
        matches = [(text.find(stop), stop) for stop in self._stop if stop in text]
        if matches and may_stop:
            end, self.stopped = min(matches)
            self.held = b""
            return text[:end]
        end = len(text)
        if not final:
            end = min((_partial_match(text, stop) for stop in self._stop), default=end)
        self.held = text[end:].encode() + pending[decoded:]
        return text[:end]


def _partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts, or `len(text)`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
