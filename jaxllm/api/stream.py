"""A request's output, read as it is made."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from jaxllm.api.async_stream import AsyncStream
from jaxllm.display import brief
from jaxllm.engine.engine import Engine
from jaxllm.engine.output import Output
from jaxllm.engine.request import Request
from jaxllm.engine.results import Chunk, Completion
from jaxllm.files.prompt_cache import SavedState

OnSaved = Callable[[SavedState], None] | None
OnEnd = Callable[[Completion], None] | None


class Stream:
    """An iterator of chunks, one for each token. Dropping or closing it cancels the request.

    It runs only while it is read. If it is not, other requests may take its slot meanwhile.
    """

    def __init__(
        self, engine: Engine, request: Request, on_saved: OnSaved = None, on_end: OnEnd = None
    ) -> None:
        self._engine = engine
        request = replace(request, interactive=True, on_demand=True)
        self._chunks = _follow(engine, request, on_saved, on_end)
        self._output: Output = next(self._chunks)  # from here on, closing runs its clean-up
        self._shown = 0

    def __repr__(self) -> str:
        text = "".join(chunk.text for chunk in self._output.chunks[: self._shown])
        return brief(self, text=text, read=self._shown, finish_reason=self._output.finish_reason)

    def __aiter__(self) -> AsyncStream:
        return AsyncStream(self._engine, lambda: self)

    def __iter__(self) -> Iterator[Chunk]:
        return self

    def __next__(self) -> Chunk:
        chunk = next(self._chunks)
        self._shown += 1
        return chunk

    def close(self) -> None:
        self._chunks.close()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def prompt_text(self) -> str:
        """The text before the first chunk, without what that chunk will bring of it."""
        request = self._output.request
        text = self._engine.inputs.tokenizer.decode(request.tokens, special=request.options.special)
        return text.removesuffix(request.held.decode(errors="replace"))

    def completion(self) -> Completion:
        """Runs to the end, unless the stream was closed, and returns all that has been read."""
        for _ in self:
            pass
        return self._output.completion(self._shown)

    def _ready(self) -> Future[None]:
        """Done when `next` has no step to run."""
        return self._engine.ready(self._output, self._shown + 1)


def _follow(
    engine: Engine, request: Request, on_saved: OnSaved, on_end: OnEnd
) -> Generator[Any, None, None]:
    """Yields the output itself, and then each of its chunks."""

    def hand_over(output: Output) -> None:
        if on_saved and (state := engine.save(output)):
            on_saved(state)

    output, shown = None, 0
    try:
        with engine.submitted([request]) as [output]:
            yield output
            while not output.finished or shown < len(output.chunks):
                if shown == len(output.chunks):
                    engine.advance(output)
                    continue
                if not output.finished:
                    hand_over(output)
                output.read = shown = shown + 1
                yield output.chunks[shown - 1]
        output.check()
    finally:
        # It is unfinished only if the garbage collector closed it in mid-step: nobody is reading.
        if output and output.finished:
            hand_over(output)
            if on_end:
                on_end(output.completion(shown))
