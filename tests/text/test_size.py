"""The bound never exceeds what the tokenizer gives, and is close on ordinary text."""

import random

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from jaxllm.text.size import SizeBound
from jaxllm.text.tokenizer import Tokenizer
from tests.text.conftest import WORDS, sentencepiece_backend

FRAGMENTS = [
    *WORDS,
    *("Hello", " world", " ", " " * 40, "\n", "\t\u3000", "=" * 70, "e\u0301", "\ufb01", "漢字"),
    *("\x04\x06" * 9, "<|end|>", "<|im_end|>", "<s>", "123", "responsibilities", "\U0010ffff" * 3),
]
DELETING = {"normalizer": normalizers.Replace("=", "")}


def variant(*, legacy=False, **stages):
    """The small tokenizer, without its token that swallows white space."""
    text = sentencepiece_backend(legacy=legacy).to_str()
    backend = tokenizers.Tokenizer.from_str(text.replace('strip":true', 'strip":false'))
    for name, stage in stages.items():
        setattr(backend, name, stage)
    return Tokenizer(backend, end_tokens=[2])


def without_bytes():
    vocabulary = {piece: id for id, piece in enumerate(["<unk>", "▁", "=", "==", "e"])}
    model = models.BPE(vocabulary, [("=", "=")], unk_token="<unk>", fuse_unk=True)
    return Tokenizer(tokenizers.Tokenizer(model), end_tokens=[])


def test_it_is_never_above_the_true_count(small, smollm):
    rng = random.Random(0)
    for tokenizer in (
        *(small, smollm, variant(), variant(legacy=True), without_bytes(), variant(**DELETING)),
        variant(normalizer=normalizers.Sequence([normalizers.NFKC(), normalizers.Strip()])),
        variant(pre_tokenizer=pre_tokenizers.Split("=", "removed")),
    ):
        bound = SizeBound(tokenizer)
        for _ in range(150):
            text = "".join(rng.choices(rng.sample(FRAGMENTS, 3), k=rng.randint(1, 9)))
            for special in True, False:
                tokens = tokenizer.encode(text, add_special=False, parse_special=special)
                assert bound.fewest(text, 10**6) <= len(tokens), text


@pytest.mark.sweep
def test_it_is_close_and_stops_at_the_limit(smollm):
    bound = SizeBound(smollm)
    for unit in "a", "The tokens of an ordinary sentence, again and again. ", "漢字", "========x":
        text = unit * (150_000 // len(unit.encode()))  # several blocks
        assert 0.4 < bound.fewest(text, 10**6) / len(smollm.encode(text)) <= 1
        assert 2**17 < bound.fewest(text * 27, 2**17) < 2**17 + 2**16
