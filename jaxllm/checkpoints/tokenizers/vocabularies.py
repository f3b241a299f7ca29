"""Tokenizer back ends built from a bare list of pieces."""

from collections.abc import Container, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

SPACE = "\u2581"


class PieceType(IntEnum):
    """Numbered as in both SentencePiece and GGUF."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Splitting(NamedTuple):
    """How byte-level BPE cuts text into the words inside which it merges."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary skips merging
    composes: bool = False  # text is first normalized to NFC


def _modern_pattern(digits: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _cased_pattern(suffix: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return words + "|" + digits + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


GPT2 = Splitting((_GPT2_PATTERN,))
SMOLLM = Splitting((r"\p{N}", _GPT2_PATTERN))
LLAMA3 = Splitting((_modern_pattern(r"\p{N}{1,3}"),), whole_words=True)
QWEN2 = Splitting((_modern_pattern(r"\p{N}"),), composes=True)
TEKKEN = Splitting((_cased_pattern("", r"\p{N}"),), whole_words=True)
GPT4O = Splitting((_cased_pattern("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"),))


def implied_merges(scores: Mapping[str, float], parts: Container[str]) -> list[tuple[str, str]]:
    """The merges of a BPE that joins whichever two neighbours make the best-scoring piece.

    Ties go to the leftmost pair there. Where that matters, in runs of one character, the leftmost
    pair is the one whose left part has grown longest.
    """
    ranked = sorted(
        (-score, -cut, piece)
        for piece, score in scores.items()
        for cut in range(1, len(piece))
        if piece[:cut] in parts and piece[cut:] in parts
    )
    return [(piece[:-minus_cut], piece[-minus_cut:]) for _, minus_cut, piece in ranked]


def byte_level_bpe(
    pieces: Sequence[str],
    types: Sequence[int],
    merges: list[tuple[str, str]],
    splitting: Splitting,
) -> tokenizers.Tokenizer:
    model = models.BPE(_ids(pieces), merges, ignore_merges=splitting.whole_words)
    backend = tokenizers.Tokenizer(model)
    if splitting.composes:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    _add_whole_pieces(backend, pieces, types, normalized=False)
    return backend


def sentencepiece(
    pieces: Sequence[str],
    types: Sequence[int],
    scores: Sequence[float],
    *,
    space_prefix: bool,
    unigram: bool = False,
    cleanup: Sequence[Any] = (),
) -> tokenizers.Tokenizer:
    """`cleanup` are normalizers that run before spaces are marked."""
    unknown = types.index(PieceType.UNKNOWN) if PieceType.UNKNOWN in types else None
    has_bytes = PieceType.BYTE in types
    model: models.Model
    if unigram:
        model = models.Unigram(list(zip(pieces, scores, strict=True)), unknown, has_bytes)
    else:
        rows = zip(pieces, types, scores, strict=True)
        normal = {piece: score for piece, kind, score in rows if kind == PieceType.NORMAL}
        fallback: dict[str, Any] = {} if unknown is None else {"unk_token": pieces[unknown]}
        merges = implied_merges(normal, normal)
        model = models.BPE(_ids(pieces), merges, fuse_unk=True, byte_fallback=has_bytes, **fallback)
    backend = tokenizers.Tokenizer(model)
    prefix = [normalizers.Prepend(SPACE)] if space_prefix else []
    backend.normalizer = normalizers.Sequence([*cleanup, *prefix, normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps)
    # Normalizing a user's piece would put the prefix before it too, and it would rarely match.
    _add_whole_pieces(backend, pieces, types, normalized=not space_prefix)
    return backend


def wrap_texts(backend: tokenizers.Tokenizer, first: int | None, last: int | None = None) -> None:
    """Makes encoding put the token `first` before each text, and `last` after it."""
    added = {name: id for name, id in (("first", first), ("last", last)) if id is not None}
    template = [name for name in ("first", "$A", "last") if name in added or name == "$A"]
    tokens = [{"id": n, "ids": [i], "tokens": [backend.id_to_token(i)]} for n, i in added.items()]
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=tokens)


def _ids(pieces: Sequence[str]) -> dict[str, int]:
    """A repeated piece is renamed, since a vocabulary with a gap would number added tokens anew."""
    ids: dict[str, int] = {}
    for id, piece in enumerate(pieces):
        ids[f"[PAD{id}]" if piece in ids else piece] = id
    return ids


def _add_whole_pieces(
    backend: tokenizers.Tokenizer, pieces: Sequence[str], types: Sequence[int], *, normalized: bool
) -> None:
    special = (PieceType.CONTROL, PieceType.UNKNOWN)
    whole = {*special, PieceType.USER_DEFINED}
    backend.add_tokens(
        [
            AddedToken(
                piece, special=kind in special, normalized=normalized and kind not in special
            )
            for piece, kind in zip(pieces, types, strict=True)
            if kind in whole
        ]
    )
