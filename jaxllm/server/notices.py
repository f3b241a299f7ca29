"""Telling the operator, once, of what clients send and the server passes over."""

import logging
import threading

MAX_NOTICES = 1000

log = logging.getLogger("jaxllm")


class Notices:
    """Clients choose the names in these, so only so many are ever kept or logged."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self._lock = threading.Lock()

    def give(self, notice: str) -> None:
        with self._lock:
            if notice in self._given or len(self._given) == MAX_NOTICES:
                return
            self._given.add(notice)
            log.warning(notice)
            if len(self._given) == MAX_NOTICES:
                log.warning(f"that makes {MAX_NOTICES} ignored fields; no more will be logged")
