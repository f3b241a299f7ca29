"""`vocab.json` with `merges.txt`: a byte-level BPE in the two files of GPT-2."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from jaxllm.checkpoints.reading import read_json, read_text
from jaxllm.checkpoints.tokenizers import splittings, vocabularies
from jaxllm.checkpoints.tokenizers.vocabularies import PieceType
from jaxllm.errors import ModelError, argument

VOCAB, MERGES = "vocab.json", "merges.txt"

# The two files do not say how text is split. The tokenizer's class does or, without one, the model.
_SPLITTINGS = {
    **dict.fromkeys(("GPT2Tokenizer", "CodeGenTokenizer", "gpt2"), splittings.GPT2),
    **dict.fromkeys(("GPTNeoXTokenizer", "gpt_neox"), splittings.GPT_NEOX),
    **dict.fromkeys(("Qwen2Tokenizer", "qwen2", "qwen3", "qwen3_moe"), splittings.QWEN2),
    "Qwen3_5Tokenizer": splittings.QWEN35,
}


def read_vocab_json(
    folder: Path, settings: Mapping[str, Any], model_type: str | None
) -> tokenizers.Tokenizer:
    kind = (settings.get("tokenizer_class") or model_type or "gpt2").removesuffix("Fast")
    if kind not in _SPLITTINGS:
        raise ModelError(
            f"{folder / VOCAB} does not say how {kind!r:.40} splits text; "
            f"name a tokenizer.json with {argument('tokenizer', flag_too=True)}"
        )
    ids = read_json(folder / VOCAB)
    if odd := [piece for piece, id in ids.items() if type(id) is not int]:
        raise ModelError(f"{folder / VOCAB}: the id of {odd[0]!r:.40} is not a whole number")
    if sorted(ids.values()) != list(range(len(ids))):
        raise ModelError(f"{folder / VOCAB}: its ids have gaps or repeats")
    pieces, merges = sorted(ids, key=ids.__getitem__), _read_merges(folder / MERGES, ids)
    types, prefix = [PieceType.NORMAL] * len(pieces), bool(settings.get("add_prefix_space"))
    return vocabularies.byte_level_bpe(pieces, types, merges, _SPLITTINGS[kind], prefix)


def _read_merges(path: Path, ids: Mapping[str, int]) -> list[tuple[str, str]]:
    merges = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        match line.split():
            case [] | ["#version:", *_]:
                pass
            case [left, right] if left in ids and right in ids and left + right in ids:
                merges.append((left, right))
            case _:
                raise ModelError(f"{path}, line {number}: not two pieces of {VOCAB} that make one")
    if not merges:
        raise ModelError(f"{path} has no merges")
    return merges
