"""A stream for `async for`."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from jaxllm.api.awaiting import require_one_host
from jaxllm.display import brief
from jaxllm.engine.engine import Engine
from jaxllm.engine.results import Chunk, Completion

if TYPE_CHECKING:
    from jaxllm.api.stream import Stream


class AsyncStream:
    """An async iterator of chunks. Dropping or closing it cancels the request.

    So does cancelling a task that is waiting for its next chunk.
    """

    def __init__(self, engine: Engine, start: Callable[[], "Stream"]) -> None:
        require_one_host()
        self._reader = _Reader(engine, start)
        self._chunks = self._reader.chunks()  # If this is dropped, asyncio closes it.

    def __repr__(self) -> str:
        return brief(self, stream=self._reader.stream)

    def __aiter__(self) -> "AsyncStream":
        return self

    async def __anext__(self) -> Chunk:
        return await anext(self._chunks)

    async def aclose(self) -> None:
        await self._chunks.aclose()
        await asyncio.wrap_future(self._reader.close())

    async def __aenter__(self) -> "AsyncStream":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def completion(self) -> Completion:
        """Runs to the end, unless the stream was closed, and returns all that has been read."""
        async for _ in self:
            pass
        return await asyncio.to_thread(self._reader.completion)


class _Reader:
    """Starting, reading and closing a `Stream` may wait for a lock or a file, so threads do it."""

    def __init__(self, engine: Engine, start: Callable[[], "Stream"]) -> None:
        self.stream: Stream | None = None
        self._engine, self._start = engine, start
        self._lock = threading.RLock()  # A cancelled task leaves its call running.
        self._closed = False

    async def chunks(self) -> AsyncGenerator[Chunk, None]:
        try:
            stream = await asyncio.to_thread(self._started)
            while True:
                await asyncio.wrap_future(stream._ready())
                if (chunk := await asyncio.to_thread(self._next)) is None:
                    return
                yield chunk
        finally:
            self.close()

    def close(self) -> Future[None]:
        self._closed = True
        return self._engine.background.thread.submit(self._close)

    def completion(self) -> Completion:
        with self._lock:
            return self._started().completion()

    def _started(self) -> "Stream":
        with self._lock:
            self.stream = self.stream or self._start()
            if self._closed:
                self.stream.close()
            return self.stream

    def _next(self) -> Chunk | None:
        with self._lock:
            return next(self._started(), None)

    def _close(self) -> None:
        with self._lock:
            if self.stream:
                self.stream.close()
