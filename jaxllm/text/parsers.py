"""llguidance's parsers, which are imported on first use, and kept from blocking other threads."""

import copy
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

DEAD_END = "no token of this model can continue it"
NO_MATCH = "no text matches it"

# Otherwise, where the grammar fixes the text, only one way to tokenize it is allowed.
_HEADER = '%llguidance {"no_forcing": true}\n'
_SLOW = 0.002  # seconds
_STACK_BYTES = 2**28
_stack_size_lock = threading.Lock()


class Parser:
    """The methods of an `LLMatcher`. None holds the GIL for long, so the engine's thread goes on.

    Copies share their lexer, behind a mutex for which llguidance would wait with the GIL held.
    They wait for `_lock` instead.
    """

    def __init__(self, inner: "LLMatcher") -> None:
        self._inner = inner
        self._lock = threading.Lock()
        self._slow = False

    def deep_copy(self) -> "Parser":
        twin = copy.copy(self)
        twin._inner = self._inner.deep_copy()
        return twin

    def compute_bitmask(self) -> bytes:
        with self._lock:
            start = time.thread_time()
            mask = self._inner.compute_bitmask()
            self._slow = time.thread_time() - start > _SLOW
            return mask

    def try_consume(self, token: int) -> bool:
        with self._lock:
            if self._slow and self._consume_without_gil(token):
                return True
            start = time.thread_time()
            taken = self._inner.try_consume_tokens([token])
            self._slow |= time.thread_time() - start > _SLOW
            return bool(taken)

    def is_accepting(self) -> bool:
        with self._lock:
            return self._inner.is_accepting()

    def rollback(self, count: int) -> None:
        with self._lock:
            self._inner.rollback(count)

    def failure(self) -> str | None:
        """The error as one line, without excerpts from Lark that the user never wrote."""
        return _one_line(self._inner.get_error()) if self._inner.is_error() else None

    def _consume_without_gil(self, token: int) -> bool:
        """Only the call for several parsers releases it, and a refused token spoils the parser."""
        import llguidance

        trial, idle = self._inner.deep_copy(), llguidance.LLMatcher(_byte_trie(), "", log_level=0)
        taken, _ = llguidance.LLExecutor(1).consume_token_par([(trial, token), (idle, 0)])
        self._inner = trial if taken else self._inner
        return taken


def start(lark: str, trie: "LLTokenizer") -> Parser:
    """A parser at the start of a grammar, or in its error state. Other threads run meanwhile."""
    import llguidance

    # A grammar matched one character at a time needs far more parser items than the defaults.
    limits = llguidance.LLParserLimits(
        max_items_in_row=20_000, step_max_items=5_000_000, verbose_errors=False
    )
    # llguidance recurses from rule to rule, and a long chain would overflow an ordinary stack.
    with ThreadPoolExecutor(1) as worker:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                job = worker.submit(
                    llguidance.LLMatcher, trie, _HEADER + lark, log_level=0, limits=limits
                )
            finally:
                threading.stack_size(usual)
        return Parser(job.result())


def fault(lark: str) -> str | None:
    """Why a grammar is of no use with any vocabulary, if it is not."""
    probe = start(lark, _byte_trie())
    probe.compute_bitmask()
    cause = probe.failure()
    return cause and cause.replace(DEAD_END, NO_MATCH)


def _one_line(error: str) -> str:
    message = re.split(r"\n +\d+ \| |<non-verbose/>|<backtrace>", error)[0]
    message = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message)
    if syntax_error := re.search(r"(?s)regex parse error:.*\nerror: (.*)", message):
        message = syntax_error[1]
    elif message.startswith("NoExtension"):
        message = DEAD_END
    elif "symbols.len()" in message:
        message = "it is too large: it compiles to more than 65,000 symbols"
    elif message.startswith("oneOf"):
        message = "oneOf can be enforced only when its branches exclude each other; try anyOf"
    return " ".join(message.replace("Unimplemented keys:", "cannot enforce").split())[:300]


@cache
def _byte_trie() -> "LLTokenizer":
    import llguidance

    return llguidance.LLTokenizer("byte")
