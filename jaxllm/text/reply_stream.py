"""A reply's tokens to its text and its parts, as they arrive."""

import codecs
import contextlib
import itertools
from collections.abc import Iterable, Sequence

import xxhash

from jaxllm.text import markup
from jaxllm.text.calls.reader import ArgumentReader
from jaxllm.text.calls.syntax import CallSyntax
from jaxllm.text.reply import Delta, Place, ReplyFormat
from jaxllm.text.scanner import Ended, Found, Parsing, Scanner
from jaxllm.text.stream import StopFilter
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.text.tools import enforced_schema


class ReplyStream:
    """A `TextStream` that also sorts its text into `Delta`s. Only content can hold a stop string.

    With `formatted`, a grammar holds the content, so calls come in its place and never after it.
    The calls' ids follow from `seed`, so they are as repeatable as the tokens.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        reply: ReplyFormat,
        stop: Sequence[str] = (),
        *,
        special: bool = False,
        formatted: bool = False,
        seed: object = None,
    ) -> None:
        self._tokenizer, self._reply, self._seed = tokenizer, reply, seed
        self._special, self._formatted = special, formatted
        self._controls = reply.controls
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._scanner, self._stops = Scanner(), StopFilter(stop)
        self._may_stop = True
        self._text = ""  # to be shown
        self._deltas: list[Delta] = []
        self._ids: list[str] = []
        self._arguments: ArgumentReader | None = None  # of the last call
        self._awaits_id = False
        self.place: Place = reply.place
        self._parser = self._read()

    @property
    def stopped(self) -> str | None:
        return self._stops.stopped

    @property
    def held(self) -> bytes:
        text = self._stops.held + markup.plain(self._scanner.pending)
        return text.encode() + self._decoder.getstate()[0]

    @property
    def made_calls(self) -> bool:
        """Whether there was a call, and none was cut short."""
        return bool(self._arguments and self._arguments.finished)

    def push(self, token: int, may_stop: bool = True) -> str:
        """Adds a token, and returns the text that is safe to show now."""
        piece, self._may_stop = self._tokenizer.token_bytes(token), may_stop
        if not self._tokenizer.is_special(token):
            return self._advance(self._decoder.decode(piece))
        if (spelling := piece.decode()) in self._controls:
            return self._advance(self._decoder.decode(b"", True) + markup.control(spelling))
        return self._advance(self._decoder.decode(piece) if self._special else "")

    def flush(self) -> str:
        """Ends the reply, and returns the text that was held back."""
        self._scanner.ended = True
        text = self._advance(self._decoder.decode(b"", True))
        self._awaits_id = False
        self._scanner.take(len(self._scanner.pending))
        self._emit(None)
        return text + self._advance("")

    def take_deltas(self) -> tuple[Delta, ...]:
        """Those that have come since the last call."""
        if self._awaits_id:
            return ()
        deltas, self._deltas = self._deltas, []
        runs = (list(run) for _, run in itertools.groupby(deltas, lambda x: (x.kind, x.call)))
        return tuple(run[0]._replace(text="".join(x.text for x in run)) for run in runs)

    def replay(self, tokens: Iterable[int]) -> None:
        """Goes to where a saved reply left off. A call that is under way will be given whole."""
        for token in tokens:
            self.push(token, may_stop=False)
        unfinished = -1 if self.made_calls and not self._awaits_id else len(self._ids) - 1
        self._deltas = [delta for delta in self._deltas if delta.call == unfinished]

    def _advance(self, text: str) -> str:
        if self.stopped is None:
            self._scanner.pending += text
            with contextlib.suppress(Ended):
                next(self._parser, None)
            if self._scanner.taken:
                self._emit(None)
        text, self._text = self._text, ""
        return text

    def _read(self) -> Parsing[None]:
        reply, scanner, thought = self._reply, self._scanner, self._reply.thought
        if thought and self.place == "after":  # A prompt may stop short of the mark's white space.
            yield from scanner.starts_with(markup.edges(thought.close)[2])
        if thought and self.place == "start":
            opening = yield from scanner.starts_with(f"\n{thought.open}")
            self.place = "thought" if opening else "after"
            self._thought_mark(opening)
        if thought and self.place == "thought":
            self._thought_mark((yield from scanner.until(thought.close, each=self._reasoning)))
            self.place = "after"

        starts = {x.lead + x.start: x for x in reply.spellings if reply.tools}
        answers = thought.answers if thought and self.place == "after" else ()
        found = yield from scanner.starts_with(*starts, *answers)
        if found and found.mark in answers:
            self._thought_mark(found)
            found = yield from scanner.starts_with(*starts)
        self.place = "content"
        if not found:
            triggers = [x.lead + x.trigger for x in starts.values() if x.trigger]
            marks = [] if self._formatted else triggers
            yield from scanner.until(*marks, each=self._content, keep=True)
            found = yield from scanner.until(*starts)
        yield from self._calls(starts[found.mark], found)
        yield from scanner.until(each=self._content)

    def _calls(self, syntax: CallSyntax, opening: Found) -> Parsing[None]:
        tools = {tool["function"]["name"]: tool for tool in self._reply.tools}
        empty = [syntax.pairs.empty + mark for mark in syntax.onward] if syntax.pairs else []
        while True:
            index, self._arguments = len(self._ids), None
            named = yield from self._scanner.until(syntax.middle, *empty)
            # One syntax has the id after the arguments, and a call cannot begin without it.
            self._awaits_id = markup.ID in syntax.end
            self._ids.append(self._id(named.id or (None if self._awaits_id else opening.id)))
            self._emit(Delta("call", named.before, index, self._ids[-1]))
            self._arguments = ArgumentReader(
                self._scanner,
                syntax,
                enforced_schema(tools[named.before]) if named.before in tools else {},
                lambda text: self._emit(Delta("arguments", text, len(self._ids) - 1)),
            )
            opening = yield from self._arguments.read(named)
            if self._awaits_id:
                self._ids[-1], self._awaits_id = self._id(opening.id), False
                self._deltas = [
                    x._replace(id=x.id and self._ids[x.call or 0]) for x in self._deltas
                ]
            if opening.mark != syntax.between:
                return

    def _id(self, written: str | None) -> str:
        """The model's own if it wrote one, so that its turn renders as it was written."""
        if written and written not in self._ids:
            return written
        return xxhash.xxh3_64_hexdigest(f"{self._seed} {len(self._ids)}".encode())[:9]

    def _thought_mark(self, found: Found | None) -> None:
        if found and not self._reply.splits_thought:
            self._reasoning(found.text)

    def _reasoning(self, text: str) -> None:
        kind = "reasoning" if self._reply.splits_thought else "content"
        self._emit(Delta(kind, markup.plain(text)))  # type: ignore[arg-type]

    def _content(self, text: str) -> None:
        self._scanner.taken = self._scanner.taken.removesuffix(text)
        if self._scanner.taken:
            self._emit(None)
        self._show(self._stops.push(markup.plain(text), self._may_stop))

    def _emit(self, delta: Delta | None) -> None:
        """Shows what the scanner has taken, which is not content, and adds what it stood for."""
        if self.stopped is None:
            self._show(self._stops.flush())
            self._text += markup.plain(self._scanner.taken)
            self._deltas += [delta] if delta else []
        self._scanner.taken = ""

    def _show(self, content: str) -> None:
        if content:
            self._text += content
            self._deltas.append(Delta("content", content))
