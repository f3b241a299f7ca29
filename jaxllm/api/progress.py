"""A progress bar for a list of requests."""

import contextlib
import threading
from collections.abc import Iterator, Mapping

from tqdm import tqdm

from jaxllm.engine.output import Output

_PERIOD = 0.5  # seconds


@contextlib.contextmanager
def progress_bar(outputs: Mapping[int, Output], total: int, delay: float) -> Iterator[None]:
    """Watches from a thread of its own, since outputs finish in any order and on any replica."""
    ended = threading.Event()

    def watch() -> None:
        if delay and ended.wait(delay):
            return
        with tqdm(
            total=total, unit="request", leave=False, mininterval=0, miniters=0, smoothing=0
        ) as bar:
            while True:
                last, seen = ended.wait(_PERIOD), list(outputs.values())
                tokens = sum(len(x.chunks) + len(x.scores) for x in seen)
                bar.set_postfix_str(f"{tokens:,} tokens", refresh=False)
                bar.update(sum(x.finished for x in seen) - bar.n)
                if last:
                    return

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
