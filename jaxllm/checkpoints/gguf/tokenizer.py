"""The tokenizer and chat template inside a GGUF file."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers

from jaxllm.checkpoints.reading import parsing
from jaxllm.checkpoints.tokenizers import splittings, vocabularies
from jaxllm.checkpoints.tokenizers.end_tokens import CONTROL_ENDS, DOCUMENT_ENDS, turn_ends
from jaxllm.checkpoints.tokenizers.vocabularies import PieceType
from jaxllm.errors import ModelError, argument
from jaxllm.models.families.settings import Settings
from jaxllm.text.tokenizer import Tokenizer

# llama.cpp's names for pre-tokenizers. Those of the first table start a text with BOS by default.
_WITH_BOS = {
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0 lfm2": splittings.LLAMA3,
    "tekken pixtral": splittings.TEKKEN,
}
_WITHOUT_BOS = {
    "gpt-2 phi-2 gigachat a.x-4.0 mellum trillion granite-docling": splittings.GPT2,
    "olmo mpt": splittings.GPT_NEOX,
    "smollm starcoder refact minerva-7b": splittings.STARCODER,
    "command-r": splittings.STARCODER._replace(composes=True),
    "falcon": splittings.FALCON,
    "glm4 glm5": splittings.LLAMA3,
    "dbrx smaug-bpe chatglm-bpe": splittings.LLAMA3._replace(whole_words=False),
    "qwen2 deepseek-r1-qwen": splittings.QWEN2,
    "megrez kormo": splittings.QWEN2._replace(composes=False),
    "qwen35": splittings.QWEN35._replace(composes=False),
    "gpt-4o llama4 kanana2": splittings.GPT4O,
    "deepseek-llm": splittings.DEEPSEEK_LLM,
    "deepseek-coder": splittings.DEEPSEEK_CODER,
    "deepseek-v3 joyai-llm": splittings.DEEPSEEK_V3,
}
PRE_TOKENIZERS = {
    name: (splitting, names in _WITH_BOS)
    for names, splitting in (_WITH_BOS | _WITHOUT_BOS).items()
    for name in names.split()
}
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_DEFAULT_IDS = {"llama": {"bos": 1, "eos": 2}, "bert": {"bos": 101, "eos": 102}, "t5": {"eos": 1}}


def build_tokenizer(metadata: Mapping[str, Any], path: Path, rows: int | None = None) -> Tokenizer:
    """`rows` are those of the model's embedding."""
    prefix = "tokenizer.ggml."
    given = Settings(
        {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    )
    if "tokens" not in given:
        raise ModelError(f"{path} has no tokenizer; {_advice()}")
    with parsing(path, "as a tokenizer"):
        given = given if rows is None else _without_spare_markers(given, rows)
        # Ollama's files of Gemma 4 name another model, though they have its merges.
        model = "gemma4" if given.text("pre", "") == "gemma4" else given.text("model")
        pieces = given.items("tokens")
        ids = dict(_DEFAULT_IDS.get(model, {}))
        for name in (*_SPECIAL.values(), "eot", "eom"):
            # Converters write "none" as -1, in an unsigned field.
            if 0 <= (id := given.values.get(f"{name}_token_id", -1)) < len(pieces):
                ids[name] = id
        ends = {ids[name] for name in ("eos", "eot", "eom") if name in ids}
        known = set(pieces)
        ends |= {pieces.index(x) for x in (*turn_ends(known), *DOCUMENT_ENDS) if x in known}
        types = given.items("token_type") or [PieceType.NORMAL] * len(pieces)
        candidates = (pieces.index(text) for text in CONTROL_ENDS if text in known)
        ends |= {id for id in candidates if types[id] == PieceType.CONTROL}
        for id in ends:  # older converters mark some of them as text
            types[id] = PieceType.CONTROL

        backend, adds_bos = _backend(given, model, pieces, types)
        if model == "llama" and metadata.get("general.architecture") == "phi3":
            _swallow_spaces_after_roles(backend)
        # The first files of Gemma 4 say no, although the model cannot do without.
        adds_bos = given.flag("add_bos_token", adds_bos) or model == "gemma4"
        first = ids.get("bos") if adds_bos else None
        last = ids.get("eos") if given.flag("add_eos_token", model in ("bert", "t5")) else None
        vocabularies.wrap_texts(backend, first, last)
        return Tokenizer(
            backend,
            end_tokens=ends,
            special_tokens={name: pieces[ids[key]] for name, key in _SPECIAL.items() if key in ids},
            chat_template=Settings(metadata).text("tokenizer.chat_template", "") or None,
            tool_template=Settings(metadata).text("tokenizer.chat_template.tool_use", "") or None,
        )


def _without_spare_markers(given: Settings, rows: int) -> Settings:
    """Ollama's files of Gemma 3 list a marker for images, past the end of the embedding."""
    if not set(given.items("token_type")[rows:]) <= {PieceType.CONTROL, PieceType.USER_DEFINED}:
        return given
    lists = ("tokens", "scores", "token_type") if "token_type" in given else ()
    return Settings(given.values | {name: given.items(name)[:rows] for name in lists})


def _backend(
    given: Settings, model: str, pieces: list[str], types: list[int]
) -> tuple[tokenizers.Tokenizer, bool]:
    """The back end, and whether its kind starts a text with BOS unless told otherwise."""
    scores = given.items("scores") or [0.0] * len(pieces)
    prefix = given.flag("add_space_prefix", model != "gemma4")
    sentencepiece = partial(vocabularies.sentencepiece, pieces, types, scores, space_prefix=prefix)
    match model:
        case "gpt2":
            splitting, adds_bos = _splitting(given)
            return vocabularies.byte_level_bpe(pieces, types, _merges(given), splitting), adds_bos
        case "llama":
            return sentencepiece(), True
        case "gemma4":
            return sentencepiece(merges=_merges(given)), True
        case "t5":
            characters = bytes(x % 256 for x in given.items("precompiled_charsmap"))
            cleanup = vocabularies.cleanup_steps(characters, given.flag("remove_extra_whitespaces"))
            return sentencepiece(unigram=True, cleanup=cleanup), False
        case "bert":
            return vocabularies.word_piece(pieces, types, "[UNK]"), True
    raise ModelError(f"the tokenizer type {model!r} is not supported; {_advice()}")


def _merges(given: Settings) -> list[tuple[str, str]]:
    return [(a, b) for a, b in (merge.split(" ") for merge in given.items("merges"))]


def _splitting(given: Settings) -> tuple[splittings.Splitting, bool]:
    name = given.text("pre", "default")
    if name == "default":
        logging.getLogger("jaxllm").warning(
            "the GGUF file does not say how to split text, so GPT-2's way is assumed; %s", _advice()
        )
        name = "gpt-2"
    if name not in PRE_TOKENIZERS:
        raise ModelError(f"the pre-tokenizer {name!r} is not supported; {_advice()}")
    splitting, adds_bos = PRE_TOKENIZERS[name]
    return splitting._replace(composes=given.flag("normalizer.nfc", splitting.composes)), adds_bos


def _swallow_spaces_after_roles(backend: tokenizers.Tokenizer) -> None:
    """Phi-3's tokenizer does this, and GGUF has no field to say so."""
    backend.add_tokens(
        [
            tokenizers.AddedToken(t.content, special=t.special, normalized=False, rstrip=True)
            for t in backend.get_added_tokens_decoder().values()
            if t.content not in ("<unk>", "<s>", "<|endoftext|>")
        ]
    )


def _advice() -> str:
    return f"name the original tokenizer with {argument('tokenizer', flag_too=True)}"
