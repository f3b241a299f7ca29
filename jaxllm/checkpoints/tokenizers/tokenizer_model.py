"""`tokenizer.model`: a SentencePiece protobuf up to Llama 2, and tiktoken's text from Llama 3."""

import base64
import re
from pathlib import Path

from jaxllm.checkpoints.reading import leading_bytes, parsing, read_text
from jaxllm.checkpoints.tokenizers import splittings, vocabularies
from jaxllm.text.named_templates import NAMED_TEMPLATES
from jaxllm.text.tokenizer import Tokenizer

# The 256 tokens that follow the file's own, named as in Llama 3.1 and later.
_LLAMA3_SPECIAL = [
    f"<|{name}|>"
    for name in (
        *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
        *("finetune_right_pad_id", "reserved_special_token_2", "start_header_id", "end_header_id"),
        *("eom_id", "eot_id", "python_tag"),
        *(f"reserved_special_token_{number}" for number in range(3, 248)),
    )
]
_LLAMA3_ENDS = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")
_TIKTOKEN_LINE = re.compile(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/]+=* \d+\r?\n")


def read_tokenizer_model(path: Path) -> Tokenizer:
    """The tokenizer, with the chat format of the Llama generation that used its kind of file."""
    if _TIKTOKEN_LINE.match(leading_bytes(path)):
        with parsing(path, "as a tiktoken vocabulary"):
            return _tiktoken(read_text(path))
    with parsing(path, "as a SentencePiece model"):
        return _sentencepiece(path.read_bytes())


def _tiktoken(text: str) -> Tokenizer:
    rows = (line.split() for line in text.splitlines() if line)
    ranked = [(int(rank), base64.b64decode(token, validate=True)) for token, rank in rows]
    backend = vocabularies.tiktoken(ranked, splittings.LLAMA3, after=_LLAMA3_SPECIAL)
    vocabularies.wrap_texts(backend, first=len(ranked))
    return Tokenizer(
        backend,
        end_tokens=[len(ranked) + _LLAMA3_SPECIAL.index(end) for end in _LLAMA3_ENDS],
        special_tokens={"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"},
        chat_template=NAMED_TEMPLATES["llama3"],
    )


def _sentencepiece(data: bytes) -> Tokenizer:
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString(data)  # type: ignore[attr-defined]
    if not model.pieces:
        raise ValueError("it has no pieces")
    processor = SentencePieceProcessor(model_proto=data)  # checks the model
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    if trainer.model_type not in (trainer.BPE, trainer.UNIGRAM):
        raise ValueError("only BPE and unigram models are supported")
    if trainer.treat_whitespace_as_suffix or not normalizer.escape_whitespaces:
        raise ValueError("its way of marking spaces is not supported")
    cleanup = vocabularies.cleanup_steps(
        normalizer.precompiled_charsmap, normalizer.remove_extra_whitespaces
    )
    backend = vocabularies.sentencepiece(
        [piece.piece for piece in model.pieces],
        [piece.type for piece in model.pieces],
        [piece.score for piece in model.pieces],
        space_prefix=normalizer.add_dummy_prefix,
        unigram=trainer.model_type == trainer.UNIGRAM,
        cleanup=cleanup,
    )
    ids = {"bos_token": processor.bos_id(), "eos_token": processor.eos_id()}
    ids = {name: id for name, id in ids.items() if id >= 0}
    vocabularies.wrap_texts(backend, first=ids.get("bos_token"))
    return Tokenizer(
        backend,
        end_tokens=[ids["eos_token"]] if "eos_token" in ids else [],
        special_tokens={name: processor.id_to_piece(id) for name, id in ids.items()},
        chat_template=NAMED_TEMPLATES["llama2"] if len(ids) == 2 else None,
    )
