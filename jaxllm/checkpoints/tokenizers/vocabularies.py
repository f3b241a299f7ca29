"""Tokenizer back ends built from a bare list of pieces."""

from collections.abc import Container, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from jaxllm.checkpoints.tokenizers.splittings import Splitting

SPACE = "\u2581"


class PieceType(IntEnum):
    """Numbered as in both SentencePiece and GGUF."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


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
    space_prefix: bool = False,
) -> tokenizers.Tokenizer:
    model = models.BPE(_ids(pieces), merges, ignore_merges=splitting.whole_words)
    backend = tokenizers.Tokenizer(model)
    if splitting.composes:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    # Metaspace adds none to a text that starts with one.
    prefix = [pre_tokenizers.Metaspace(" ", split=False)] if space_prefix else []
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*prefix, *splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    _add_whole_pieces(backend, pieces, types, normalized=False)
    return backend


def tiktoken(
    ranked: Iterable[tuple[int, bytes]],
    splitting: Splitting,
    before: Sequence[str] = (),
    after: Sequence[str] = (),
) -> tokenizers.Tokenizer:
    """Tokens that merge in the order of their ranks, between two lists of control tokens."""
    ranked = sorted(ranked)
    if [rank for rank, _ in ranked] != list(range(len(ranked))):
        raise ValueError("its ranks have gaps or repeats")
    # Byte-level BPE spells each invisible byte as a character from U+0100 on.
    invisible = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    spelling = {byte: 0x100 + index for index, byte in enumerate(invisible)}
    pieces = [token.decode("latin-1").translate(spelling) for _, token in ranked]
    scores = {piece: -rank for rank, piece in enumerate(pieces)}
    if len(scores) < len(pieces) or sum(len(piece) == 1 for piece in pieces) < 256:
        raise ValueError("it repeats a token or lacks a byte")
    control, normal = [PieceType.CONTROL], [PieceType.NORMAL]
    types = control * len(before) + normal * len(pieces) + control * len(after)
    merges = implied_merges(scores, scores)
    return byte_level_bpe([*before, *pieces, *after], types, merges, splitting)


def word_piece(pieces: Sequence[str], types: Sequence[int], unknown: str) -> tokenizers.Tokenizer:
    """BERT's, spelled as GGUF does: a mark starts each word, and none goes on with one."""
    model = models.WordPiece(_ids(pieces), unk_token=unknown, continuing_subword_prefix="")
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.BertNormalizer()
    words = [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Metaspace(SPACE, split=False)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(words)
    backend.decoder = decoders.Replace(SPACE, " ")
    _add_whole_pieces(backend, pieces, types, normalized=False)
    return backend


def cleanup_steps(character_map: bytes, collapse_spaces: bool) -> list[Any]:
    """SentencePiece's normalizers."""
    steps: list[Any] = [normalizers.Precompiled(character_map)] if character_map else []
    if collapse_spaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    return steps


def sentencepiece(
    pieces: Sequence[str],
    types: Sequence[int],
    scores: Sequence[float],
    *,
    space_prefix: bool,
    unigram: bool = False,
    cleanup: Sequence[Any] = (),
    merges: list[tuple[str, str]] | None = None,
) -> tokenizers.Tokenizer:
    """`cleanup` are normalizers that run before spaces are marked. Scores imply `merges`."""
    unknown = types.index(PieceType.UNKNOWN) if PieceType.UNKNOWN in types else None
    has_bytes = PieceType.BYTE in types
    model: models.Model
    if unigram:
        model = models.Unigram(list(zip(pieces, scores, strict=True)), unknown, has_bytes)
    else:
        rows = zip(pieces, types, scores, strict=True)
        normal = {piece: score for piece, kind, score in rows if kind == PieceType.NORMAL}
        fallback: dict[str, Any] = {} if unknown is None else {"unk_token": pieces[unknown]}
        merges = merges or implied_merges(normal, normal)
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
