"""Parsing text as it arrives. A parser is a generator, which yields whenever it needs more."""

import functools
import re
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

from jaxllm.text import markup

T = TypeVar("T")
Parsing = Generator[None, None, T]

# One of these follows the text that has arrived. The first matches the rest of any mark.
_MORE, _NO_MORE = "\udc10", "\udc11"
_HOLES = {markup.ID: "([A-Za-z0-9]+)", markup.INDEX: "[0-9]+"}


class Ended(Exception):
    """The text ended where a parser needed more."""


class Found(NamedTuple):
    mark: str
    before: str  # the text in front of it, unless that was handed over as it came
    text: str  # the mark as it was written
    id: str | None  # in the mark's place for one


class Scanner:
    """Finds marks, which are marked text. White space at either end of one may be missing."""

    def __init__(self) -> None:
        self.pending = ""
        self.ended = False
        self.taken = ""  # since its owner last emptied this

    def take(self, count: int) -> str:
        text, self.pending = self.pending[:count], self.pending[count:]
        self.taken += text
        return text

    def peek(self) -> Parsing[str]:
        while not self.pending:
            yield from self._wait()
        return self.pending[0]

    def word(self, pattern: str) -> Parsing[str]:
        """Takes characters for as long as they match."""
        while (end := re.match(f"{pattern}*", self.pending).end()) == len(self.pending):  # type: ignore[union-attr]
            yield from self._wait()
        return self.take(end)

    def starts_with(self, *marks: str) -> Parsing[Found | None]:
        """Takes the longest of the marks that comes next, if one does."""
        while (best := self._best(marks, re.Pattern.match)) and best[1].end() > len(self.pending):
            yield
        return best and self._found(*best, "")

    def until(
        self, *marks: str, each: Callable[[str], None] | None = None, keep: bool = False
    ) -> Parsing[Found]:
        """Takes all up to the first mark, and unless `keep`, that. `each` gets it as it comes."""
        before: list[str] = []
        while True:
            best = self._best(marks, re.Pattern.search)
            whole = best and best[1].end() <= len(self.pending)
            if text := self.take(best[1].start() if best else len(self.pending)):
                (each or before.append)(text)
            if best and whole:
                return self._found(*best, "".join(before), keep)
            yield from self._wait()

    def _best(
        self, marks: tuple[str, ...], find: Callable[..., re.Match[str] | None]
    ) -> tuple[str, re.Match[str]] | None:
        text = self.pending + (_NO_MORE if self.ended else _MORE)
        found = [(mark, match) for mark in marks if (match := find(_pattern(mark), text))]
        return min(found, key=lambda x: (x[1].start(), -x[1].end()), default=None)

    def _found(self, mark: str, match: re.Match[str], before: str, keep: bool = False) -> Found:
        self.take(0 if keep else len(match[0]))
        return Found(mark, before, match[0], match[1] if match.lastindex else None)

    def _wait(self) -> Parsing[None]:
        if self.ended:
            raise Ended
        yield


@functools.lru_cache(1024)
def _pattern(mark: str) -> re.Pattern[str]:
    def atoms(text: str, optional: str = "") -> str:
        return "".join(rf"(?:{_HOLES.get(c) or re.escape(c)}|{_MORE}|\Z{optional})" for c in text)

    lead, core, trail = markup.edges(mark)
    # It never begins at the very end, where every part of it would match.
    return re.compile(rf"(?!\Z){atoms(lead, '|')}{atoms(core)}{atoms(trail, '|')}")
