"""DRY's sequence breakers, from text to tokens."""

import functools

import numpy as np

from jaxllm.errors import InputError
from jaxllm.sampling import Breakers
from jaxllm.text.tokenizer import Tokenizer

TAILS, TAIL_LENGTH = 32, 20


def check_breakers(strings: tuple[str, ...]) -> None:
    if sum(len(string.encode()) - 1 for string in strings) >= TAILS:
        raise InputError(
            f"dry_sequence_breakers may hold {TAILS - 1} bytes in all, after each one's first",
            "dry_sequence_breakers",
        )


@functools.lru_cache(16)
def find_breakers(tokenizer: Tokenizer, vocab_size: int, strings: tuple[str, ...]) -> Breakers:
    """A token is a breaker if it holds one, or the head of one if it ends in a breaker's start."""
    heads, tails = np.zeros(vocab_size, np.uint32), np.full((TAILS, TAIL_LENGTH), -1, np.int32)
    pieces = [tokenizer.token_bytes(id) for id in range(vocab_size)] if strings else []
    used = 1
    for string in strings:
        heads |= np.array([string.encode() in piece for piece in pieces])
        for cut in range(1, len(string)):
            if tail := _continuation(tokenizer, string[cut:])[:TAIL_LENGTH]:
                starts = np.array([piece.endswith(string[:cut].encode()) for piece in pieces])
                heads |= starts.astype(np.uint32) << used
                tails[used, : len(tail)] = tail
                used += 1
    return Breakers(heads, tails)  # type: ignore[arg-type]


def _continuation(tokenizer: Tokenizer, text: str) -> list[int]:
    """The tokens of text in the middle of a line, without the space that SentencePiece adds."""
    tokens = tokenizer.encode(text, add_special=False)
    if tokenizer.decode(tokens, special=True) == text:
        return tokens
    newline = tokenizer.encode("\n", add_special=False)
    return tokenizer.encode("\n" + text, add_special=False)[len(newline) :]
