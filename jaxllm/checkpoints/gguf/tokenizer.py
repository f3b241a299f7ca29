"""The tokenizer and chat template inside a GGUF file."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from jaxllm.checkpoints.reading import parsing
from jaxllm.checkpoints.tokenizers import TURN_ENDS, vocabularies
from jaxllm.checkpoints.tokenizers.vocabularies import PieceType
from jaxllm.errors import ModelError
from jaxllm.models.families.settings import Settings
from jaxllm.text.tokenizer import Tokenizer

_SPLITTINGS = {
    **dict.fromkeys(("gpt-2", "phi-2"), vocabularies.GPT2),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), vocabularies.LLAMA3),
    **dict.fromkeys(("smaug-bpe", "dbrx"), vocabularies.LLAMA3._replace(whole_words=False)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), vocabularies.QWEN2),
    "smollm": vocabularies.SMOLLM,
    **dict.fromkeys(("tekken", "pixtral"), vocabularies.TEKKEN),
    "gpt-4o": vocabularies.GPT4O,
}
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_DOCUMENT_ENDS = ("<|endoftext|>", "<|end_of_text|>")
# Ends only as control tokens: "</s>" is an HTML tag to Qwen and Gemma.
_CONTROL_ENDS = ("</s>", "<eos>")
_ADVICE = "name the original tokenizer with --tokenizer"


def build_tokenizer(metadata: Mapping[str, Any], path: Path) -> Tokenizer:
    prefix = "tokenizer.ggml."
    given = Settings(
        {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    )
    if "tokens" not in given:
        raise ModelError(f"{path} has no tokenizer; {_ADVICE}")
    with parsing(path, "as a tokenizer"):
        pieces, model = given.items("tokens"), given.text("model")
        ids = {"bos": 1, "eos": 2} if model == "llama" else {}
        for name in (*_SPECIAL.values(), "eot", "eom"):
            # Converters write "none" as -1, in an unsigned field.
            if 0 <= (id := given.values.get(f"{name}_token_id", -1)) < len(pieces):
                ids[name] = id
        ends = {ids[name] for name in ("eos", "eot", "eom") if name in ids}
        ends |= {pieces.index(text) for text in (*TURN_ENDS, *_DOCUMENT_ENDS) if text in pieces}
        types = given.items("token_type") or [PieceType.NORMAL] * len(pieces)
        candidates = (pieces.index(text) for text in _CONTROL_ENDS if text in pieces)
        ends |= {id for id in candidates if types[id] == PieceType.CONTROL}
        for id in ends:  # older converters mark some of them as text
            types[id] = PieceType.CONTROL

        backend, adds_bos = _backend(given, model, pieces, types)
        if model == "llama" and metadata.get("general.architecture") == "phi3":
            _swallow_spaces_after_roles(backend)
        first = ids.get("bos") if given.flag("add_bos_token", adds_bos) else None
        last = ids.get("eos") if given.flag("add_eos_token") else None
        vocabularies.wrap_texts(backend, first, last)
        return Tokenizer(
            backend,
            end_tokens=ends,
            special_tokens={name: pieces[ids[key]] for name, key in _SPECIAL.items() if key in ids},
            chat_template=Settings(metadata).text("tokenizer.chat_template", "") or None,
        )


def _backend(
    given: Settings, model: str, pieces: list[str], types: list[int]
) -> tuple[tokenizers.Tokenizer, bool]:
    """The back end, and whether its kind starts a text with BOS unless told otherwise."""
    if model == "llama":
        scores = given.items("scores") or [0.0] * len(pieces)
        space_prefix = given.flag("add_space_prefix", True)
        return vocabularies.sentencepiece(pieces, types, scores, space_prefix=space_prefix), True
    if model != "gpt2":
        raise ModelError(f"the tokenizer type {model!r} is not supported; {_ADVICE}")
    name = given.text("pre", "default")
    if name == "default":
        logging.getLogger("jaxllm").warning(
            "the GGUF file does not say how to split text, so GPT-2's way is assumed; %s", _ADVICE
        )
        name = "gpt-2"
    if name not in _SPLITTINGS:
        raise ModelError(f"the pre-tokenizer {name!r} is not supported; {_ADVICE}")
    merges = [(a, b) for a, b in (merge.split(" ") for merge in given.items("merges"))]
    splitting = _SPLITTINGS[name]
    adds_bos = splitting in (vocabularies.LLAMA3, vocabularies.TEKKEN)
    splitting = splitting._replace(composes=given.flag("normalizer.nfc", splitting.composes))
    return vocabularies.byte_level_bpe(pieces, types, merges, splitting), adds_bos


def _swallow_spaces_after_roles(backend: tokenizers.Tokenizer) -> None:
    """Phi-3's tokenizer does this, and GGUF has no field to say so."""
    backend.add_tokens(
        [
            tokenizers.AddedToken(t.content, special=t.special, normalized=False, rstrip=True)
            for t in backend.get_added_tokens_decoder().values()
            if t.content not in ("<unk>", "<s>", "<|endoftext|>")
        ]
    )
