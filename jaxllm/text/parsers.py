"""Compiling Lark for llguidance, which is imported on first use."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TYPE_CHECKING

from jaxllm.text.matcher import DEAD_END, failure_cause

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

NO_MATCH = "no text matches it"

# Otherwise, where the grammar fixes the text, only one way to tokenize it is allowed.
_HEADER = '%llguidance {"no_forcing": true}\n'
_STACK_BYTES = 2**28
_stack_size_lock = threading.Lock()


def start(lark: str, trie: "LLTokenizer") -> "LLMatcher":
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
        return job.result()


def fault(lark: str) -> str | None:
    """Why a grammar is of no use with any vocabulary, if it is not."""
    probe = start(lark, _byte_trie())
    probe.compute_bitmask()
    return failure_cause(probe).replace(DEAD_END, NO_MATCH) if probe.is_error() else None


@cache
def _byte_trie() -> "LLTokenizer":
    import llguidance

    return llguidance.LLTokenizer("byte")
