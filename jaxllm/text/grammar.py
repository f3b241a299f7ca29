"""Grammars that constrain output, and their compilation for a vocabulary.

llguidance is imported on first use, so a run without a grammar never loads it.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

from jaxllm.errors import InputError
from jaxllm.text import gbnf, lark, parsers, schema
from jaxllm.text.matcher import Matcher, Vocabulary
from jaxllm.text.reply_matcher import ReplyMatcher
from jaxllm.text.schema import source_of
from jaxllm.text.tokenizer import Tokenizer, require_unicode

MAX_CHARACTERS = 2**18
CACHED_GRAMMARS = 64

_LIMITS = {"regex": schema.MAX_PATTERN, "reply": 16 * MAX_CHARACTERS}
_NOUNS = {
    "gbnf": "grammar",
    "json_schema": "JSON schema",
    "regex": "regular expression",
    "reply": "tools or response format",
}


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
        return cls("json_schema", schema if isinstance(schema, str) else source_of(schema))

    @classmethod
    def regex(cls, pattern: str) -> Self:
        return cls("regex", pattern)

    def __post_init__(self) -> None:
        if not isinstance(self.kind, str) or self.kind not in _NOUNS:
            raise InputError(f"a grammar's kind is one of {', '.join(_NOUNS)}, not {self.kind!r}")
        noun = _NOUNS[self.kind]
        if not isinstance(self.source, str):
            raise InputError(f"bad {noun}: it must be text, not {type(self.source).__name__}")
        limit = _LIMITS.get(self.kind, MAX_CHARACTERS)
        if len(self.source) > limit:
            raise InputError(f"bad {noun}: it is longer than {limit:,} characters")
        require_unicode(self.source, f"the {noun}")
        to_lark(self)


class GrammarCompiler:
    """Makes matchers for a model with `vocab_size` logits, which may exceed the tokenizer's."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._compiled = lru_cache(CACHED_GRAMMARS)(self._compile)

    def matcher(self, grammar: Grammar) -> Matcher:
        """A new matcher at the start of `grammar`."""
        if grammar.kind == "reply":
            return ReplyMatcher(self._compiled(grammar), self._vocabulary, grammar.source)
        is_json = grammar.kind == "json_schema"
        return Matcher(self._compiled(grammar), self._vocabulary, is_json=is_json)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer, self._vocab_size)

    def _compile(self, grammar: Grammar) -> parsers.Parser:
        parser = parsers.start(to_lark(grammar), self._vocabulary.trie)
        _refuse(grammar, parser.failure())
        return parser


@lru_cache(CACHED_GRAMMARS)
def to_lark(grammar: Grammar) -> str:
    """The grammar in llguidance's syntax, once it has compiled for a vocabulary of bytes."""
    if grammar.kind == "reply":  # It names a model's own tokens, and its parts have been checked.
        return json.loads(grammar.source)["lark"]
    if grammar.kind == "gbnf":
        text = lark.to_lark(gbnf.parse(grammar.source))
    elif grammar.kind == "regex":
        text = _regex_to_lark(grammar.source)
    else:
        text = schema.to_lark(grammar.source)
        if "oneOf" in text:  # Closing objects can make branches that overlap look exclusive.
            _refuse(grammar, parsers.fault(schema.to_lark(grammar.source, close=False)))
    _refuse(grammar, parsers.fault(text))
    return text


def _refuse(grammar: Grammar, cause: str | None) -> None:
    if cause:
        raise InputError(f"bad {_NOUNS[grammar.kind]}: {cause}")


def _regex_to_lark(pattern: str) -> str:
    import llguidance

    if re.sub(r"(?s)\\.", "", pattern).endswith("\\"):  # llguidance would drop it.
        raise InputError("bad regular expression: it ends in a lone backslash")
    # ASCII \d and \w, as in a JSON schema's patterns.
    return f"start: /{llguidance.regex_to_lark(pattern, 'dw') or '(?:)'}/"
