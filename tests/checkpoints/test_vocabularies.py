"""GGUF tokenizers, on the real vocabularies in llama.cpp's source."""

import os
import random
from pathlib import Path

import pytest
from tokenizers.pre_tokenizers import ByteLevel

from jaxllm.checkpoints import open_tokenizer
from jaxllm.checkpoints.gguf.tokenizer import PRE_TOKENIZERS
from tests.checkpoints.test_tokenizers import AWKWARD, byte_vocabulary, write_vocabulary
from tests.tiers import tiered

SEPARATOR = "\n__ggml_vocab_test__\n"
WITH_VECTORS = [
    *("bert-bge", "command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2"),
    *("llama-bpe", "llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
]
# The release's, which fingerprints hash.
IDENTITIES = {
    "gpt-2": "93fed234eadce1ed40a2143a2e7532cf",
    "llama-bpe": "6707a3b85a72b8f5a4ae984f90d54970",
    "llama-spm": "30571a77532e4354e2f84c5921d8f607",
    "phi-3": "66f519e30e9554445910a1c05ad2a910",
    "qwen2": "a7751a7f23f7b4d48932d50ef82c261e",
}


def vocabulary(name):
    path = Path(os.environ.get("LLAMA_CPP_SOURCE", ""), "models", f"ggml-vocab-{name}.gguf")
    if not path.exists():
        pytest.skip(f"LLAMA_CPP_SOURCE names no folder with models/{path.name}")
    return path


def random_texts():
    """With no cased letter beyond ASCII and nothing that NFC changes: there llama.cpp departs."""
    parts = [*"aZ日のก\u0e31 \t\r\n/.,`$_7½🚲！", "  ", "12345", "'s", "'LL", "Camel", " the"]
    rng = random.Random(0)
    return ["".join(rng.choices(parts, k=20)) for _ in range(200)]


def llama_cpp_encoder(llama_cpp, path):
    model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    return lambda text: model.tokenize(text.encode(), add_bos=True)


@pytest.mark.parametrize("name", tiered(WITH_VECTORS, ["deepseek-coder"]))
def test_llama_cpps_vectors(name):
    path = vocabulary(name)
    tokenizer = open_tokenizer(path)
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{path}.out").read_text().splitlines()
    for text, line in zip(texts, lines, strict=True):
        ids = tokenizer.encode(text, add_special=False, parse_special=False)
        assert ids == [int(id) for id in line.split()], text
    if name in IDENTITIES:
        assert tokenizer.identity == IDENTITIES[name]


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["gemma-4", "nomic-bert-moe"])
def test_other_kinds_encode_as_llama_cpp_does(llama_cpp, name):
    tokenizer, encode = (
        open_tokenizer(vocabulary(name)),
        llama_cpp_encoder(llama_cpp, vocabulary(name)),
    )
    for text in ["Hello world", "It's 1234.5 o'clock,\n\nnaïve  日本語 🚲", *AWKWARD[1:-1]]:
        assert tokenizer.encode(text) == encode(text), text


@pytest.mark.sweep
@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_every_pre_tokenizer_cuts_where_llama_cpp_does(llama_cpp, pre, tmp_path):
    # Any two bytes merge here, so that nearly every cut shows in the ids.
    spell = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    used = sorted(set(spell("".join(random_texts()))[0][0]))
    pairs = random.Random(0).sample([(a, b) for a in used for b in used], len(used) ** 2)
    pieces = ["<s>", *sorted(ByteLevel.alphabet()), *(a + b for a, b in pairs)]
    path = write_vocabulary(
        tmp_path / "vocabulary",
        tokenizer_model="gpt2",
        tokenizer_pre=pre,
        token_list=pieces,
        token_types=[3] + [1] * (len(pieces) - 1),
        token_merges=[f"{a} {b}" for a, b in pairs],
        bos_token_id=0,
    )
    tokenizer, encode = open_tokenizer(path), llama_cpp_encoder(llama_cpp, path)
    for text in random_texts():
        assert tokenizer.encode(text) == encode(text), text


@pytest.mark.parametrize(
    ("controls", "ends"),
    [
        ("<|end|> <|user|>", "<|end|>"),
        ("<|end|> <|return|> <|call|>", "<|return|> <|call|>"),
        ("<|turn> <turn|> <|tool_response>", "<turn|> <|tool_response>"),
    ],
)
def test_each_chat_format_has_its_own_ends(tmp_path, controls, ends):
    added = [(text, 3) for text in controls.split()]
    tokenizer = open_tokenizer(byte_vocabulary(tmp_path / "v", "gpt-4o", *added))
    assert tokenizer.end_tokens == {tokenizer.special_ids[text] for text in ends.split()}


def test_the_merges_in_a_sentencepiece_file_are_not_read(tmp_path):
    pieces = {"token_list": ["<unk>", "<s>", "</s>", "a"], "token_types": [2, 3, 3, 1]}
    path = write_vocabulary(tmp_path / "v", tokenizer_model="llama", token_merges=["a  "], **pieces)
    assert open_tokenizer(path).encode("a")[-1] == 3
