"""Runs an engine's steps on a thread, for callers who must not block, while any of them waits."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from jaxllm.engine.output import Output

Advance = Callable[[Output], None]


class Background:
    """Only its thread touches the waiters. Steps take turns there with other calls."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, "jaxllm")  # which starts on first use
        self._waiters: dict[Future[None], tuple[Output, float]] = {}

    def ready(self, advance: Advance, output: Output, chunks: float) -> Future[None]:
        """Done when the output has so many chunks, or has finished. It may be cancelled."""
        future: Future[None] = Future()

        def join() -> None:
            if not self._waiters:
                self.thread.submit(self._step, advance)
            self._waiters[future] = output, chunks

        if _has(output, chunks):
            future.set_result(None)
        else:
            self.thread.submit(join)
        return future

    def _step(self, advance: Advance) -> None:
        future, (output, chunks) = next(iter(self._waiters.items()))
        try:
            if not future.cancelled() and not _has(output, chunks):
                advance(output)
        except BaseException as error:
            del self._waiters[future]
            if future.set_running_or_notify_cancel():
                future.set_exception(error)
        for future in [x for x, own in self._waiters.items() if x.cancelled() or _has(*own)]:
            del self._waiters[future]
            if future.set_running_or_notify_cancel():
                future.set_result(None)
        if self._waiters:
            self.thread.submit(self._step, advance)


def _has(output: Output, chunks: float) -> bool:
    return output.finished or len(output.chunks) >= chunks
