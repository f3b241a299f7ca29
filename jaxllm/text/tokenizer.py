"""Text to token ids, and token ids to the bytes they stand for."""

import json
import operator
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import zip_longest
from typing import Any

import tokenizers
import xxhash

from jaxllm.display import brief
from jaxllm.errors import InputError, ModelError

_LONG_TEXT = 4096  # characters
META_SPACE = "\u2581"
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes a visible Latin-1 byte as itself, and numbers the others from U+0100.
_VISIBLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_OF = {chr(byte): bytes([byte]) for byte in _VISIBLE} | {
    chr(0x100 + rank): bytes([byte]) for rank, byte in enumerate(sorted({*range(256)} - _VISIBLE))
}


class Tokenizer:
    """A model's vocabulary, end tokens and chat template. Safe to share between threads.

    Takes over `backend` and turns off its truncation and padding. `special_tokens` holds the
    variables that chat templates read, such as `bos_token`. `former_identity` is what earlier
    releases made of the same files, if they left something out.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        *,
        end_tokens: Iterable[int],
        special_tokens: Mapping[str, str] = {},
        chat_template: str | None = None,
        tool_template: str | None = None,
        former_identity: str | None = None,
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.end_tokens = frozenset(end_tokens)
        self.special_tokens = dict(special_tokens)
        self.chat_template = chat_template
        self.tool_template = tool_template  # the one named `tool_use`, for chats that offer tools
        self.former_identity = former_identity
        self._added: dict[int, tokenizers.AddedToken] = backend.get_added_tokens_decoder()
        self._piece_bytes = _piece_reader(self.steps("decoder", "pre_tokenizer", "normalizer"))
        self.vocab_size: int = max(
            backend.get_vocab_size(with_added_tokens=False), max(self._added, default=-1) + 1
        )

    def __repr__(self) -> str:
        return brief(self, vocab_size=self.vocab_size, end_tokens=sorted(self.end_tokens))

    @cached_property
    def identity(self) -> str:
        """A digest of everything that decides ids and bytes."""
        return xxhash.xxh3_128_hexdigest(self.backend.to_str().encode())

    @cached_property
    def special_ids(self) -> dict[str, int]:
        """The id of each special token, by its text."""
        return {added.content: id for id, added in self._added.items() if self.is_special(id)}

    @property
    def is_byte_level(self) -> bool:
        return self._piece_bytes is _byte_level_bytes

    def steps(self, *stages: str) -> list[dict[str, Any]]:
        """The settings of each step of these stages, such as "normalizer"."""
        present = filter(None, (getattr(self.backend, stage) for stage in stages))
        return [step for stage in present for step in _steps(json.loads(stage.__getstate__()))]

    def is_special(self, id: int) -> bool:
        """Whether a token is a control token rather than text."""
        id = operator.index(id)
        return id in self._added and (self._added[id].special or id in self.end_tokens)

    def encode(
        self, text: str, *, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        """Tokenize `text`.

        `add_special` adds what the model expects around a text, such as BOS. Without
        `parse_special`, the text of a special token is spelled with ordinary tokens.
        """
        require_unicode(text)
        if not parse_special and any(special in text for special in self.special_ids):
            return self._encode_literally(text, add_special)
        encoding = _encoded(self.backend, text, add_special)
        ids: list[int] = encoding.ids
        first_was_added = encoding.special_tokens_mask[:2] == [1, 0]
        return ids[1:] if first_was_added and ids[0] == ids[1] else ids

    def encode_parts(self, parts: Iterable[str | int]) -> list[int]:
        """Tokenize texts and the special tokens (ids) between them. Text always stays text."""
        backend, separator = self._literal_backend
        text, controls, strip_next = "", [], False
        for part in parts:
            if isinstance(part, str):
                text += part.lstrip() if strip_next else part
            else:
                added = self._added[part]
                text = (text.rstrip() if added.lstrip else text) + separator
                controls.append(part)
                strip_next = added.rstrip
        # One call for the whole text: SentencePiece treats only its very start as a word's start.
        separator_id, pending = backend.token_to_id(separator), iter(controls)
        return [
            next(pending) if id == separator_id else id
            for id in self._encode_literally(require_unicode(text), add_special=False)
        ]

    def token_bytes(self, id: int) -> bytes:
        """The bytes of a token, which may be part of a character. Padding ids have none."""
        if (id := operator.index(id)) < 0:
            raise InputError(f"token id {id} is negative: cut the padding off first")
        if id >= self.vocab_size:
            return b""
        added = self._added.get(id)
        if added is None:
            return self._piece_bytes(self.backend.id_to_token(id) or "")
        if self.is_special(id) or self.is_byte_level:
            return added.content.encode()
        return self._piece_bytes(added.content)

    def decode(self, ids: Iterable[int], *, special: bool = False) -> str:
        """The tokens' bytes as text, leading space included; special tokens only if asked."""
        shown = (id for id in _listed(ids) if special or not self.is_special(id))
        return b"".join(map(self.token_bytes, shown)).decode(errors="replace")

    def same_vocabulary(self, other: "Tokenizer") -> bool:
        """Whether each id means the same to both. One may end in extra special tokens."""
        return self.identity == other.identity or all(
            self.token_bytes(mine) == other.token_bytes(theirs)
            if mine == theirs
            else self.is_special(mine) or other.is_special(theirs)
            for mine, theirs in zip_longest(
                range(self.vocab_size), range(other.vocab_size), fillvalue=-1
            )
        )

    @cached_property
    def _literal_backend(self) -> tuple[tokenizers.Tokenizer, str]:
        """A copy that matches no special token, and an unguessable token added to it.

        A copy, because the switch is state that other threads would see.
        """
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.encode_special_tokens = True
        separator = f"\0{secrets.token_hex(16)}\0"
        backend.add_tokens([tokenizers.AddedToken(separator, normalized=False)])
        return backend, separator

    def _encode_literally(self, text: str, add_special: bool) -> list[int]:
        backend, _ = self._literal_backend
        encoding = _encoded(backend, text, add_special)
        ids: list[int] = []
        for id, was_added in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
            if self.is_special(id) and not was_added and id not in self._unknown_ids:
                # A Unigram model holds special tokens as pieces, and finds them by itself.
                spelling = map(backend.model.tokenize, self._added[id].content)
                ids += [token.id for tokens in spelling for token in tokens]
            else:
                ids.append(id)
        return ids

    @cached_property
    def _unknown_ids(self) -> frozenset[int]:
        """What the model makes of a character that it does not know."""
        return frozenset(token.id for token in self.backend.model.tokenize("\U0010ffff"))


def require_unicode(text: str, what: str = "the text") -> str:
    """Refuse lone surrogates, which JSON escapes and undecodable arguments leave in a `str`."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{what} is not valid Unicode: "
            f"lone surrogate U+{ord(text[error.start]):04X} at character {error.start}"
        ) from None
    return text


def _listed(ids: Any) -> Iterable[int]:
    """An array of NumPy, JAX or PyTorch comes over in one transfer."""
    if getattr(ids, "ndim", 0) > 1:
        raise InputError(f"decode takes one row of token ids, not shape {tuple(ids.shape)}")
    return ids.reshape(-1).tolist() if hasattr(ids, "ndim") else ids


def _encoded(backend: tokenizers.Tokenizer, text: str, add_special: bool) -> tokenizers.Encoding:
    if len(text) < _LONG_TEXT:
        return backend.encode(text, add_special_tokens=add_special)
    # Only the calls for batches release the GIL, which an engine on another thread needs.
    return backend.encode_batch_fast([text], add_special_tokens=add_special)[0]


def _piece_reader(steps: list[dict[str, Any]]) -> Callable[[str], bytes]:
    """The function from a vocabulary entry to its bytes."""
    kinds = {step["type"] for step in steps}
    if "ByteLevel" in kinds:
        return _byte_level_bytes
    if unsupported := kinds & {"WordPiece", "BPEDecoder", "CTC"}:
        raise ModelError(
            f"the tokenizer decodes with {min(unsupported)}; "
            "only byte-level BPE and SentencePiece are supported"
        )
    return _sentencepiece_bytes


def _steps(stage: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield stage
    for key in ("decoders", "pretokenizers", "normalizers"):
        for inner in stage.get(key, ()):
            yield from _steps(inner)


def _byte_level_bytes(piece: str) -> bytes:
    try:
        return b"".join([_BYTE_OF[character] for character in piece])
    except KeyError:
        return piece.encode()


def _sentencepiece_bytes(piece: str) -> bytes:
    if byte := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return piece.replace(META_SPACE, " ").encode()
