"""One sequence's place in a grammar, and the tokens that may come next."""

import copy
import re
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from jaxllm.errors import InputError, ModelError
from jaxllm.text.parsers import DEAD_END, Parser
from jaxllm.text.tokenizer import Tokenizer

MAX_DIGITS = 16
_SPECIAL_MARK = b"\xff"  # No UTF-8 text holds this byte, so llguidance flags its own with it.


class Vocabulary:
    """A model's tokens as a grammar sees them: those that are not text are empty."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        import llguidance

        self.end_tokens = frozenset(id for id in tokenizer.end_tokens if 0 <= id < size)
        if not self.end_tokens:
            raise ModelError("the model has no end token, so it could never finish a grammar")
        self.pieces = [
            b""
            if tokenizer.is_special(id) or id in self.end_tokens or _SPECIAL_MARK in piece
            else piece
            for id, piece in enumerate(map(tokenizer.token_bytes, range(size)))
        ]
        self.spelling = tokenizer.token_bytes
        self.end_mask = self.mask(self.end_tokens)
        self.text_mask = self.mask(id for id, piece in enumerate(self.pieces) if piece)
        self.digit_mask = self.mask(id for id, p in enumerate(self.pieces) if p[:1].isdigit())
        # Flagged so, a control token matches where a grammar names its id, and nowhere else.
        flagged = [
            _SPECIAL_MARK + self.spelling(id) if tokenizer.is_special(id) else piece
            for id, piece in enumerate(self.pieces)
        ]
        self.trie = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_TrieSource(flagged)))

    @cached_property
    def word_mask(self) -> np.ndarray:
        """Tokens that may follow a digit in text, but never in a number."""
        begins = re.compile(rb"""[a-df-zA-DF-Z"']""").match
        return self.mask(id for id, piece in enumerate(self.pieces) if begins(piece))

    def without_digits(self, mask: np.ndarray) -> np.ndarray:
        """Unless nothing else is legal."""
        others = mask & ~self.digit_mask
        return others if others.any() else mask

    def mask(self, ids: Iterable[int]) -> np.ndarray:
        bits = np.zeros(-(-len(self.pieces) // 32) * 32, bool)
        bits[list(ids)] = True
        return np.packbits(bits, bitorder="little").view("<u4")


class _TrieSource:
    """What llguidance reads from a tokenizer. It gets an end token of its own, past the model's."""

    bos_token_id = None

    def __init__(self, pieces: list[bytes]) -> None:
        self.tokens = [*pieces, _SPECIAL_MARK + b"end"]
        self.eos_token_id = len(pieces)

    def __call__(self, text: bytes) -> list[int]:
        """Only text that the grammar forces is ever tokenized, and forcing is off."""
        return []


class _JsonPlace(NamedTuple):
    """Enough of JSON's syntax to count the digits of a number, which llguidance leaves endless."""

    in_string: bool = False
    escaped: bool = False
    digits: int = 0

    def after(self, piece: bytes) -> "_JsonPlace":
        in_string, escaped, digits = self
        for byte in piece:
            digits = digits + 1 if not in_string and byte in b"0123456789" else 0
            in_string ^= byte == ord('"') and not escaped
            escaped = byte == ord("\\") and not escaped
        return _JsonPlace(in_string, escaped, digits)


class Matcher:
    """Follows one sequence through a grammar. `GrammarCompiler.matcher` makes one."""

    def __init__(
        self,
        start: Parser,
        vocabulary: Vocabulary,
        *,
        is_json: bool,
        controls: Collection[int] = (),  # the control tokens that the grammar names
    ) -> None:
        self._start = start
        self._vocabulary = vocabulary
        self._is_json = is_json
        self._controls = controls
        self._allowed = vocabulary.text_mask | vocabulary.mask(controls)
        self.reset()

    def reset(self) -> None:
        """Go back to the start of the grammar, also after a failure."""
        self._parser = self._start.deep_copy()
        self._places = [_JsonPlace()]  # At the start, and after each token that the parser took.
        self._ends = 0  # End tokens accepted; the parser never sees them.

    def mask(self) -> np.ndarray:
        """The legal next tokens as uint32 words: token `i` is bit `i % 32` of word `i // 32`."""
        vocabulary = self._vocabulary
        if self._ends:
            return vocabulary.end_mask.copy()
        words = np.frombuffer(self._parser.compute_bitmask(), "<u4", len(vocabulary.text_mask))
        mask = words & self._allowed
        if self._parser.is_accepting():
            mask |= vocabulary.end_mask
        self._check()
        if not mask.any():
            raise InputError(f"the grammar failed: {DEAD_END}")
        return vocabulary.without_digits(mask) if self._places[-1].digits >= MAX_DIGITS else mask

    def accept(self, token: int) -> None:
        """Advance by a token. One that the mask forbids is an error, and changes nothing."""
        token = int(token)
        if not self._advance(token):
            self._check()
            raise InputError(f"the grammar does not allow token {token} here")

    def rollback(self, count: int) -> None:
        """Take back the last `count` tokens."""
        accepted = len(self._places) - 1 + self._ends
        if not 0 <= count <= accepted:
            raise InputError(f"cannot take back {count} of {accepted} tokens")
        ends = min(count, self._ends)
        self._ends -= ends
        if count > ends:
            self._parser.rollback(count - ends)
            # llguidance keeps its last mask by depth and lexer state, even across a rollback, and
            # would serve it again on another branch. Replace it with the mask of this place.
            self._parser.compute_bitmask()
            self._check()
            del self._places[ends - count :]

    def fork(self) -> Self:
        """An independent matcher at the same place."""
        twin = copy.copy(self)
        twin._parser = self._parser.deep_copy()
        twin._places = self._places.copy()
        return twin

    def _advance(self, token: int) -> bool:
        pieces, place = self._vocabulary.pieces, self._places[-1]
        if token in self._vocabulary.end_tokens:
            complete = self._parser.is_accepting()
            self._ends += complete
            return complete
        is_text = 0 <= token < len(pieces) and pieces[token]
        if self._ends or not (is_text or token in self._controls):
            return False
        if place.digits >= MAX_DIGITS and not self.mask()[token // 32] >> token % 32 & 1:
            return False
        if not self._parser.try_consume(token):
            return False
        self._places.append(place.after(pieces[token]) if self._counts_digits() else place)
        return True

    def _counts_digits(self) -> bool:
        return self._is_json

    def _check(self) -> None:
        if cause := self._parser.failure():
            raise InputError(f"the grammar failed: {cause}")
