"""A lower bound on the tokens of a text, so that one that cannot fit need not be tokenized.

Tokenizing megabytes takes seconds, and memory that the allocator keeps. The bound uses only this:
a token is no longer than the longest in the vocabulary that begins as the text does there.
"""

import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import UInt8, UInt32

from jaxllm.text.tokenizer import META_SPACE, Tokenizer

_BLOCK = 1 << 16  # bytes that are looked up at a time
_WIDTHS = (2, 4, 8, 16, 32, 64)  # of the beginnings that are compared
_TABLE_BITS = 22
_MULTIPLIER = 0x9E3779B1
_NORMAL_FORMS = ("NFC", "NFD", "NFKC", "NFKD")
_CATCH_ALL = r"[^\s\p{L}\p{N}]+"  # what the usual splitting patterns match if nothing else does


class SizeBound:
    """Bytes that the tokenizer may drop are left out, of the text and of the vocabulary alike."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        steps = tokenizer.steps("normalizer", "pre_tokenizer")
        self._forms = [step["type"] for step in steps if step["type"] in _NORMAL_FORMS]
        self._space = b" " if tokenizer.is_byte_level else META_SPACE.encode()
        pieces = {*map(tokenizer.token_bytes, range(tokenizer.vocab_size))}
        dropped = {byte for byte in range(256) if bytes([byte]) not in pieces}
        if " " not in tokenizer.decode(tokenizer.encode("a a")):
            dropped.add(ord(" "))
        dropped.update(*map(_dropped_by, steps))
        if any(x.lstrip or x.rstrip for x in tokenizer.backend.get_added_tokens_decoder().values()):
            dropped |= _white_space()
        self._dropped = bytes(dropped)

        # A tokenizer may put a space before a text, and after each special token.
        plain = [*map(self._plain, pieces)]
        plain += [piece[1:] for piece in plain if piece.startswith(b" ")]
        lengths = np.fromiter(map(len, plain), np.int64)
        starts = lengths.cumsum() - lengths
        self._longest = np.zeros(1 << _TABLE_BITS, np.min_scalar_type(lengths.max()))
        for width, keys in _beginnings(np.frombuffer(b"".join(plain), np.uint8)):
            long = lengths >= width
            values = lengths[long].astype(self._longest.dtype)
            np.maximum.at(self._longest, keys[starts[long]], values)

    def fewest(self, text: str, limit: int) -> int:
        """The text has at least so many tokens. Counting ends soon after it has passed `limit`."""
        for form in self._forms:
            text = unicodedata.normalize(form, text)
        data = np.frombuffer(self._plain(text.encode(errors="ignore")), np.uint8)
        count = end = furthest = 0  # `count` tokens cannot reach beyond `end`
        for start in range(0, len(data), _BLOCK):
            lengths = self._lengths(data[start : start + _BLOCK + _WIDTHS[-1]])[:_BLOCK]
            stop = start + len(lengths)
            ends = np.maximum.accumulate(np.maximum(np.arange(start, stop) + lengths, furthest))
            reach, furthest = ends.data, ends[-1]
            while end < stop:
                count, end = count + 1, reach[end - start]
            if count > limit:
                break
        return count

    def _plain(self, data: bytes) -> bytes:
        return data.replace(self._space, b" ").translate(None, self._dropped)

    def _lengths(self, data: UInt8[np.ndarray, " bytes"]) -> np.ndarray:
        """For each byte, the most that a token that starts there could take."""
        each = (
            np.maximum(self._longest.take(keys), width - 1) for width, keys in _beginnings(data)
        )
        return np.minimum.reduce([*each])


def _beginnings(
    data: UInt8[np.ndarray, " bytes"],
) -> Iterator[tuple[int, UInt32[np.ndarray, " bytes"]]]:
    """For each width, a hash of so many bytes from each place. Collisions only loosen the bound."""
    hashes = np.pad(data, (0, _WIDTHS[-1])).astype(np.uint32) + 1
    for width in _WIDTHS:
        half = width // 2
        hashes = hashes[:-half] * np.uint32(pow(_MULTIPLIER, half, 2**32)) + hashes[half:]
        yield width, hashes[: len(data)] * np.uint32(_MULTIPLIER) >> 32 - _TABLE_BITS


def _dropped_by(step: dict[str, Any]) -> set[int]:
    """The bytes that a step of the tokenizer may remove or change; all, if it is not known."""
    match step:
        case {"behavior": "Removed", "invert": True, "pattern": {"Regex": str(pattern)}}:
            return set() if _CATCH_ALL in pattern else set(range(256))
        case {"behavior": "Removed"}:
            return set(range(256))
        case {"type": "Sequence" | "ByteLevel" | "Metaspace" | "Split" | "Digits" | "Punctuation"}:
            return set()
        case {"type": "Prepend", "prepend": "\u2581" | " "}:
            return set()
        case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
            return set()
        case {"type": "Strip" | "WhitespaceSplit"}:
            return _white_space()
    return set() if step["type"] in _NORMAL_FORMS else set(range(256))


def _white_space() -> set[int]:
    return set("".join(filter(str.isspace, map(chr, range(0x3001)))).encode())
