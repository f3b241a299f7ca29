"""Grammars that constrain output, and their compilation for a vocabulary.

llguidance is imported on first use, so a run without a grammar never loads it.
"""

import json
import re
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Self

from jaxllm.errors import InputError
from jaxllm.text import gbnf, lark, schema, tool_calls
from jaxllm.text.matcher import DEAD_END, Matcher, Vocabulary, failure_cause
from jaxllm.text.tokenizer import Tokenizer, require_unicode

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_CHARACTERS = 2**18
CACHED_GRAMMARS = 64

_NOUNS = {
    "gbnf": "grammar",
    "json_schema": "JSON schema",
    "regex": "regular expression",
    "tool_calls": "tools",
}
# Otherwise, where the grammar fixes the text, only one way to tokenize it is allowed.
_HEADER = '%llguidance {"no_forcing": true}\n'
_STACK_BYTES = 2**28
_stack_size_lock = threading.Lock()


@dataclass(frozen=True)
class Grammar:
    """A checked description of the allowed output. `Grammar(kind, source)` restores one."""

    kind: str
    source: str

    @classmethod
    def gbnf(cls, text: str) -> Self:
        return cls("gbnf", text)

    @classmethod
    def json_schema(cls, schema: Mapping[str, Any] | str) -> Self:
        try:
            text = schema if isinstance(schema, str) else json.dumps(schema)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"bad JSON schema: {error}") from None
        return cls("json_schema", text)

    @classmethod
    def regex(cls, pattern: str) -> Self:
        return cls("regex", pattern)

    def __post_init__(self) -> None:
        if not isinstance(self.kind, str) or self.kind not in _NOUNS:
            raise InputError(f"a grammar's kind is one of {', '.join(_NOUNS)}, not {self.kind!r}")
        noun = _NOUNS[self.kind]
        if not isinstance(self.source, str):
            raise InputError(f"bad {noun}: it must be text, not {type(self.source).__name__}")
        limit = schema.MAX_PATTERN if self.kind == "regex" else MAX_CHARACTERS
        if len(self.source) > limit:
            raise InputError(f"bad {noun}: it is longer than {limit:,} characters")
        require_unicode(self.source, f"the {noun}")
        _checked_lark(self)


class GrammarCompiler:
    """Makes matchers for a model with `vocab_size` logits, which may exceed the tokenizer's."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._compiled = lru_cache(CACHED_GRAMMARS)(self._compile)

    def matcher(self, grammar: Grammar) -> Matcher:
        """A new matcher at the start of `grammar`."""
        is_json = grammar.kind == "json_schema" or (
            grammar.kind == "tool_calls" and json.loads(grammar.source)["required"]
        )
        return Matcher(self._compiled(grammar), self._vocabulary, is_json=is_json)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer, self._vocab_size)

    def _compile(self, grammar: Grammar) -> "LLMatcher":
        return _start(grammar, _checked_lark(grammar), self._vocabulary.trie)


@lru_cache(CACHED_GRAMMARS)
def _checked_lark(grammar: Grammar) -> str:
    """The grammar in llguidance's syntax, once it has compiled for a vocabulary of bytes."""
    if grammar.kind == "gbnf":
        text = lark.to_lark(gbnf.parse(grammar.source))
    elif grammar.kind == "regex":
        text = _regex_to_lark(grammar.source)
    else:
        to_lark = tool_calls.to_lark if grammar.kind == "tool_calls" else schema.to_lark
        text = to_lark(grammar.source)
        if "oneOf" in text:  # Closing objects can make branches that overlap look exclusive.
            _start(grammar, to_lark(grammar.source, close=False), _byte_trie())
    probe = _start(grammar, text, _byte_trie())
    probe.compute_bitmask()
    if probe.is_error():
        cause = failure_cause(probe).replace(DEAD_END, "no text matches it")
        raise InputError(f"bad {_NOUNS[grammar.kind]}: {cause}")
    return text


def _regex_to_lark(pattern: str) -> str:
    import llguidance

    if re.sub(r"(?s)\\.", "", pattern).endswith("\\"):  # llguidance would drop it.
        raise InputError("bad regular expression: it ends in a lone backslash")
    # ASCII \d and \w, as in a JSON schema's patterns.
    return f"start: /{llguidance.regex_to_lark(pattern, 'dw') or '(?:)'}/"


def _start(grammar: Grammar, text: str, trie: "LLTokenizer") -> "LLMatcher":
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
                    llguidance.LLMatcher, trie, _HEADER + text, log_level=0, limits=limits
                )
            finally:
                threading.stack_size(usual)
        matcher = job.result()
    if matcher.is_error():
        raise InputError(f"bad {_NOUNS[grammar.kind]}: {failure_cause(matcher)}")
    return matcher


@cache
def _byte_trie() -> "LLTokenizer":
    import llguidance

    return llguidance.LLTokenizer("byte")
