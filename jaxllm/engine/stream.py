"""A generation, read as it is made."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

from jaxllm.engine.engine import Engine
from jaxllm.engine.generation import Generation
from jaxllm.engine.results import Chunk, Completion
from jaxllm.files.prompt_cache import SavedState


class Stream:
    """An iterator of chunks, one for each token. Dropping or closing it cancels the request."""

    def __init__(
        self,
        engine: Engine,
        generation: Generation,
        on_saved: Callable[[SavedState], None] | None = None,
        on_end: Callable[[Generation], None] | None = None,
    ) -> None:
        self._generation = generation
        self._tokenizer = engine.requests.tokenizer
        self._held = generation.stream.held
        self._chunks = _follow(engine, generation, on_saved, on_end)
        next(self._chunks)  # from here on, closing runs its clean-up

    def __iter__(self) -> Iterator[Chunk]:
        return self

    def __next__(self) -> Chunk:
        return next(self._chunks)

    def close(self) -> None:
        self._chunks.close()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def prompt_text(self) -> str:
        """The text before the first chunk, without what that chunk will bring of it."""
        generation = self._generation
        prompt = generation.tokens[: generation.prompt_tokens]
        text = self._tokenizer.decode(prompt, special=generation.options.special)
        return text.removesuffix(self._held.decode(errors="replace"))

    def completion(self) -> Completion:
        """Runs to the end, unless the stream was closed, and returns the whole result."""
        for _ in self:
            pass
        return self._generation.completion()


def _follow(
    engine: Engine,
    generation: Generation,
    on_saved: Callable[[SavedState], None] | None,
    on_end: Callable[[Generation], None] | None,
) -> Generator[Any, None, None]:
    def hand_over() -> None:
        if on_saved and generation.saved:
            with engine.locked():
                saved, generation.saved = generation.saved, None
            on_saved(saved)

    shown = 0
    try:
        engine.submit([generation])
        yield
        while not generation.finished or shown < len(generation.chunks):
            if shown == len(generation.chunks):
                engine.advance(generation)
                continue
            if not generation.finished:
                hand_over()
            shown += 1
            yield generation.chunks[shown - 1]
        if generation.error:
            raise generation.error
    finally:
        engine.cancel([generation])
        # It is unfinished only if the garbage collector closed it in mid-step: nobody is reading.
        if generation.finished:
            if shown < len(generation.chunks):  # the result is what the reader saw
                del generation.chunks[shown:]
                generation.finish_reason = "cancelled"
            hand_over()
            if on_end:
                on_end(generation)
