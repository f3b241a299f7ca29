from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers

from jaxllm.errors import InputError, ModelError
from jaxllm.text.tokenizer import Tokenizer
from tests.text.conftest import sentencepiece_backend, sentencepiece_tokenizer


@settings(deadline=None)
@given(text=st.text())
def test_byte_level_tokens_hold_the_bytes_of_the_text(gpt2, text):
    assert b"".join(map(gpt2.token_bytes, gpt2.encode(text))) == text.encode()


def test_every_token_decodes_as_the_backend_does(smollm):
    ids = [[id] for id in range(smollm.vocab_size)]
    expected = [smollm.backend.decode(one, skip_special_tokens=False) for one in ids]
    assert [smollm.decode(one, special=True) for one in ids] == expected


def test_sentencepiece_keeps_its_spaces_and_falls_back_to_bytes(small):
    ids = small.encode("Hello  é🚲\n<think>")
    assert small.decode(ids) == " Hello  é🚲\n<think>"
    assert small.decode(ids, special=True) == "<s> Hello  é🚲\n<think>"


def test_an_added_token_is_not_read_as_byte_level_text():
    backend = tokenizers.Tokenizer(models.BPE({"Ġ": 0}, []))
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens(["café"])
    tokenizer = Tokenizer(backend, end_tokens=[])
    assert tokenizer.decode([0, 1]) == " café"


def test_ids_outside_the_vocabulary(small):
    assert small.token_bytes(small.vocab_size - 1) == b"</think>"
    assert small.token_bytes(small.vocab_size) == small.token_bytes(2**40) == b""
    with pytest.raises(InputError, match="-1 is negative"):
        small.token_bytes(-1)


def test_raw_text_gets_exactly_one_bos(small):
    assert small.encode("") == [1]
    assert small.encode("Hello").count(1) == small.encode("<s>Hello").count(1) == 1
    assert small.encode("<s><s>") == [1, 1]
    assert 1 not in small.encode("Hello", add_special=False)


def test_special_token_text_can_stay_text(small, smollm):
    assert smollm.encode("a<|im_end|>")[-1] == 2
    assert smollm.decode(smollm.encode("a<|im_end|>", parse_special=False)) == "a<|im_end|>"
    ids = small.encode("<s>a</s>", parse_special=False)
    assert small.decode(ids, special=True) == "<s> <s>a</s>"
    assert [id for id in ids if small.is_special(id)] == [1]


def test_a_unigram_model_does_not_find_special_tokens_by_itself():
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((character, -5.0) for character in "▁</s>")]
    backend = tokenizers.Tokenizer(models.Unigram(pieces, unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.add_special_tokens(["<unk>", "</s>"])
    tokenizer = Tokenizer(backend, end_tokens=[1])
    assert tokenizer.encode("</s>?", parse_special=False) == [2, 3, 4, 5, 6, 0]


@pytest.mark.parametrize("name", ["small", "legacy"])
def test_parts_get_the_ids_of_the_joined_text(request, name):
    tokenizer = request.getfixturevalue(name)
    end = tokenizer.special_ids["<|end|>"]
    assert tokenizer.encode_parts(["Hello", 2, "world ", end, "\n the", 1]) == tokenizer.encode(
        "Hello</s>world <|end|>\n the<s>", add_special=False
    )


def test_threads_may_mix_both_ways_of_encoding():
    tokenizer = sentencepiece_tokenizer()
    modes = [True, False] * 100
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda mode: tokenizer.encode("a</s>" * 20, parse_special=mode), modes)
    assert [2 in ids for ids in results] == modes


def test_saved_truncation_and_padding_are_ignored(small):
    backend = sentencepiece_backend()
    backend.enable_truncation(3)
    backend.enable_padding(length=50)
    tokenizer = Tokenizer(backend, end_tokens=[2])
    assert tokenizer.encode("a long text") == small.encode("a long text")
    assert tokenizer.identity == small.identity


def test_a_lone_surrogate_is_named(small):
    with pytest.raises(InputError, match=r"U\+D83D at character 1"):
        small.encode("a\ud83d")


def test_a_vocabulary_without_bytes_of_its_own_is_refused():
    backend = tokenizers.Tokenizer(models.WordPiece({"[UNK]": 0}))
    backend.decoder = decoders.WordPiece()
    with pytest.raises(ModelError, match="WordPiece"):
        Tokenizer(backend, end_tokens=[])


def test_vocabularies_are_compared_by_what_each_id_means(small, legacy, gpt2):
    assert small.identity != legacy.identity
    assert small.same_vocabulary(legacy)
    assert not small.same_vocabulary(gpt2)
    for added, same in [(tokenizers.AddedToken("<pad>", special=True), True), ("word", False)]:
        backend = sentencepiece_backend()
        backend.add_tokens([added])
        longer = Tokenizer(backend, end_tokens=[2])
        assert small.same_vocabulary(longer) == longer.same_vocabulary(small) == same
