"""Tokenizers built from bare vocabularies, against the libraries that own those files."""

import base64
import io
import json
import random

import gguf
import pytest
import regex
import sentencepiece
import tiktoken
from huggingface_hub import hf_hub_download
from tiktoken_ext import openai_public
from tokenizers.pre_tokenizers import ByteLevel

from jaxllm.checkpoints import open_tokenizer
from jaxllm.text.template import ChatTemplate
from tests.checkpoints.gguf_writer import finish
from tests.checkpoints.helpers import SMOLLM2, refused, wikitext

AWKWARD = [
    "",
    *(f"{' ' * count}a{' ' * count}b{' ' * count}" for count in range(1, 20)),
    "tabs\t\tand\r\nlines\n\n\n \n",
    "I'LL don't we've 1234567 3.14159 1,000 ½",
    "🚲🚴 👩‍👩‍👧 日本語のテキスト 한국어 Привет naïve",
    "aaaaaaaaaaa ........ ======= \0\x7f",
]
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Hello "},
    {"role": "assistant", "content": "Hi"},
    {"role": "user", "content": "Why?"},
]


@pytest.fixture(params=["awkward", pytest.param("wikitext", marks=pytest.mark.sweep)])
def texts(request):
    return AWKWARD if request.param == "awkward" else wikitext().splitlines(keepends=True)


def assert_same_ids(tokenizer, reference, texts):
    encodings = tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)
    for text, encoding in zip(texts, encodings, strict=True):
        assert encoding.ids == reference(text), text


def write_vocabulary(path, **fields):
    writer = gguf.GGUFWriter(path, "llama")
    for name, value in fields.items():
        getattr(writer, f"add_{name}")(*value if isinstance(value, tuple) else [value])
    finish(writer)
    return path


def byte_vocabulary(path, pre, *added, **fields):
    """Every byte, and the (piece, type) pairs `added` from id 257 on."""
    rows = [*((piece, 1) for piece in sorted(ByteLevel.alphabet())), ("ab", 1), *added]
    pieces, types = map(list, zip(*rows, strict=True))
    fields |= {"token_list": pieces, "token_types": types, "token_merges": ["a b"]}
    return write_vocabulary(path, tokenizer_model="gpt2", tokenizer_pre=pre, **fields)


@pytest.fixture(scope="module")
def smollm2():
    return open_tokenizer(SMOLLM2)


@pytest.fixture(scope="module")
def llama2_file(tmp_path_factory, smollm2):
    """A SentencePiece model trained with Llama 2's settings."""
    lines = [smollm2.decode(range(id, id + 20)) for id in range(260, 9000, 20)]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines + AWKWARD),
        model_writer=model,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        split_digits=True,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    path = tmp_path_factory.mktemp("llama2") / "tokenizer.model"
    path.write_bytes(model.getvalue())
    return path


@pytest.fixture(scope="module")
def llama3(tmp_path_factory, smollm2):
    """SmolLM2's vocabulary as tiktoken text: our tokenizer for it, and tiktoken's."""
    merged = [smollm2.token_bytes(id) for id in range(17, smollm2.vocab_size)]
    tokens = dict.fromkeys([bytes([byte]) for byte in range(256)] + merged)
    ranks = {token: rank for rank, token in enumerate(tokens)}
    path = tmp_path_factory.mktemp("llama3") / "tokenizer.model"
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), r) for t, r in ranks.items()))
    offsets = {"begin_of_text": 0, "start_header_id": 6, "end_header_id": 7, "eot_id": 9}
    special = {f"<|{name}|>": len(ranks) + offset for name, offset in offsets.items()}
    return open_tokenizer(path), tiktoken.Encoding(
        "llama3", pat_str=LLAMA3_PATTERN, mergeable_ranks=ranks, special_tokens=special
    )


def test_gguf_byte_level_bpe(smollm2, texts, tmp_path):
    model = json.loads(smollm2.backend.to_str())["model"]
    pieces = sorted(model["vocab"], key=model["vocab"].get)
    path = write_vocabulary(
        tmp_path / "vocabulary",
        tokenizer_model="gpt2",
        tokenizer_pre="smollm",
        token_list=pieces,
        token_types=[3 if smollm2.is_special(id) else 1 for id in range(len(pieces))],
        token_merges=[" ".join(merge) for merge in model["merges"]],
    )
    texts = [*texts, "<|im_start|>user\n <|im_end|> <|im_end|"]
    assert_same_ids(open_tokenizer(path), smollm2.encode, texts)


@pytest.mark.parametrize("pre", ["gpt-2", "llama-bpe", "qwen2", "tekken", "pixtral", "gpt-4o"])
def test_gguf_text_splits_as_in_the_original_tokenizer(pre, tmp_path, monkeypatch):
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: {})
    pattern = {
        "gpt-2": openai_public.r50k_pat_str,
        "llama-bpe": LLAMA3_PATTERN,
        "qwen2": PRETOKENIZE_REGEX,
        "gpt-4o": openai_public.o200k_base()["pat_str"],
    }.get(pre, TEKKEN_PATTERN)
    splitter = open_tokenizer(byte_vocabulary(tmp_path / "v", pre)).backend.pre_tokenizer
    parts = [*"aZéЖж日ǅʰ\u0301 \xa0\t\r\n/.7½🚲", "  ", "1234", "'s", "'LL", "Camel", "UPPER"]
    rng = random.Random(0)
    for text in AWKWARD + ["".join(rng.choices(parts, k=20)) for _ in range(200)]:
        words = [text[start:end] for _, (start, end) in splitter.pre_tokenize_str(text)]
        assert words == regex.findall(pattern, text)


@pytest.mark.parametrize("piece", ["</s>", "<eos>"])
@pytest.mark.parametrize("kind", ["CONTROL", "USER_DEFINED", "NORMAL"])
def test_a_base_models_end_still_ends_a_chat_models_text(tmp_path, piece, kind):
    added = ("<|im_end|>", 3), (piece, gguf.TokenType[kind])
    path = byte_vocabulary(tmp_path / "v", "gpt-2", *added, eos_token_id=257)
    assert open_tokenizer(path).end_tokens == ({257, 258} if kind == "CONTROL" else {257})


@pytest.mark.parametrize(("pre", "composes"), [("gpt-2", True), ("qwen2", False)])
def test_a_gguf_file_may_say_whether_to_normalize(tmp_path, pre, composes):
    key = ("tokenizer.ggml.normalizer.nfc", composes)
    tokenizer = open_tokenizer(byte_vocabulary(tmp_path / "v", pre, bool=key))
    assert (tokenizer.encode("e\u0301") == tokenizer.encode("\xe9")) == composes


def test_gguf_sentencepiece(llama2_file, texts, tmp_path):
    reference = sentencepiece.SentencePieceProcessor(str(llama2_file))
    ids = range(reference.vocab_size())
    path = write_vocabulary(
        tmp_path / "vocabulary",
        tokenizer_model="llama",
        token_list=[reference.id_to_piece(id) for id in ids],
        token_scores=[reference.get_score(id) for id in ids],
        token_types=[2, 3, 3] + [6 if reference.is_byte(id) else 1 for id in ids[3:]],
    )
    tokenizer = open_tokenizer(path)
    assert_same_ids(tokenizer, reference.encode, texts)
    assert tokenizer.encode("a</s>") == [1, *reference.encode("a"), 2]


def test_sentencepiece_bpe(llama2_file, texts):
    reference = sentencepiece.SentencePieceProcessor(str(llama2_file))
    assert_same_ids(open_tokenizer(llama2_file), reference.encode, texts)


def test_sentencepiece_unigram(texts):
    path = hf_hub_download("google-t5/t5-small", "spiece.model")
    reference = sentencepiece.SentencePieceProcessor(path)
    # WikiText writes "<unk>" for rare words, which raw text reads as the special token.
    texts = [text.replace("<unk>", "unknown") for text in texts]
    assert_same_ids(open_tokenizer(path), reference.encode, texts)


def test_tiktoken(llama3, texts):
    tokenizer, reference = llama3
    texts = [*texts, " <|eot_id|> <|eot_id"]
    assert_same_ids(tokenizer, lambda text: reference.encode(text, allowed_special="all"), texts)


def test_llama2_chats_in_metas_format(llama2_file):
    tokenizer = open_tokenizer(llama2_file)
    encode = sentencepiece.SentencePieceProcessor(str(llama2_file)).encode
    first = encode("[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\n Hello [/INST] Hi ")
    expected = [1, *first, 2, 1, *encode("[INST] Why? [/INST]")]
    assert ChatTemplate(tokenizer.chat_template, tokenizer).encode(CHAT) == expected
    assert tokenizer.end_tokens == {2}


def test_llama3_chats_in_metas_format(llama3):
    tokenizer, reference = llama3
    header = "<|start_header_id|>{}<|end_header_id|>\n\n".format
    turns = "".join(f"{header(m['role'])}{m['content'].strip()}<|eot_id|>" for m in CHAT)
    text = f"<|begin_of_text|>{turns}{header('assistant')}"
    expected = reference.encode(text, allowed_special="all")
    assert ChatTemplate(tokenizer.chat_template, tokenizer).encode(CHAT) == expected
    [bos] = tokenizer.encode("")
    assert (bos, tokenizer.vocab_size) == (expected[0], bos + 256)
    assert tokenizer.end_tokens == {bos + 1, bos + 8, bos + 9}


def test_settings_beside_a_tokenizer_model_add_to_it(llama2_file, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(llama2_file.read_bytes())
    added = {"900": {"content": "<|end|>", "special": True}}
    settings = {"added_tokens_decoder": added, "add_bos_token": False, "chat_template": "<|end|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = open_tokenizer(tmp_path)
    assert tokenizer.encode("<|end|>") == [900]
    assert tokenizer.end_tokens == {2, 900}


@pytest.mark.parametrize("content", [b"", b"plain words", b"YQ== 0\nYg== 2\n", b"YQ== 0\n", b"{}"])
def test_what_is_no_tokenizer_is_refused(tmp_path, content):
    (tmp_path / "tokenizer.model").write_bytes(content)
    with refused("tokenizer.model is not valid as"):
        open_tokenizer(tmp_path)
