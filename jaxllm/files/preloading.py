"""Loading executables on other threads while a model's weights are still being read."""

import json
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from jaxllm.files.store import Store

_MOST = 8  # enough for a first reply


class Preloader:
    """Guesses that a process will begin with the executables that the last one like it did.

    A wrong guess only wastes some time, as an executable is still asked for by its full name.
    """

    def __init__(self, read: Callable[[str], Any]) -> None:
        self._read = read
        self._record: tuple[Store, str] | None = None
        self._guessed: list[str] = []
        self._used: list[str] = []
        self._loading: dict[str, Future] = {}

    def begin(self, store: Store, label: str) -> None:
        """Only once, since later models of a process often find their programs in memory."""
        if self._record:
            return
        self._record = store, f"preload {label}"
        self._guessed = json.loads(store.get(self._record[1]) or "[]")
        threads = ThreadPoolExecutor(2)
        self._loading = {name: threads.submit(self._read, name) for name in self._guessed}
        threads.shutdown(wait=False)

    def take(self, name: str) -> Any:
        loading = self._loading.pop(name, None)
        return loading.result() if loading else self._read(name)

    def note_use(self, name: str) -> None:
        if self._record and len(self._used) < _MOST:
            self._used.append(name)
            if name not in self._guessed:
                self._guessed = []  # From here on, the record holds only what this process uses.
                store, key = self._record
                store.put(key, json.dumps(self._used).encode())
