"""Two real byte-level tokenizers, and a small one in SentencePiece's style."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from jaxllm.text.grammar import GrammarCompiler
from jaxllm.text.tokenizer import Tokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTROLS = [
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<start_of_turn>", "<end_of_turn>"),
    *("<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    *("<|system|>", "<|user|>", "<|assistant|>"),
]
WORDS = ["▁Hello", "▁world", "▁the", "go▁", "EN", "user", "cat", "\n\n", '{"', '":', "é"]


def hub_file(repository, name):
    cached = try_to_load_from_cache(repository, name)
    return cached if isinstance(cached, str) else hf_hub_download(repository, name)


def sentencepiece_backend(*, legacy=False):
    """Llama 2's layout: controls, bytes, then pieces. `legacy` puts a space after each control."""
    merges = [(word[:end], word[end]) for word in WORDS for end in range(1, len(word))]
    pieces = [
        *CONTROLS,
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁\né",
        *map(chr, range(0x21, 0x7F)),
        *(left + right for left, right in merges),
    ]
    vocabulary = {piece: id for id, piece in enumerate(dict.fromkeys(pieces))}
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    )
    if legacy:
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(CONTROLS)
    backend.add_special_tokens([tokenizers.AddedToken("<|end|>", lstrip=True, rstrip=True)])
    backend.add_tokens(
        [tokenizers.AddedToken(t, normalized=False) for t in ("<think>", "</think>")]
    )
    return backend


def sentencepiece_tokenizer(*, legacy=False):
    return Tokenizer(
        sentencepiece_backend(legacy=legacy),
        end_tokens=[CONTROLS.index("</s>"), CONTROLS.index("<|eot_id|>")],
        special_tokens={"bos_token": "<s>", "eos_token": "</s>"},
    )


def byte_tokens(data):
    """`data` in the byte tokens of the small tokenizer."""
    return [len(CONTROLS) + byte for byte in data]


@pytest.fixture(scope="session")
def small():
    return sentencepiece_tokenizer()


@pytest.fixture(scope="session")
def legacy():
    return sentencepiece_tokenizer(legacy=True)


@pytest.fixture(scope="session")
def smollm():
    config = json.loads(Path(hub_file(SMOLLM, "tokenizer_config.json")).read_bytes())
    return Tokenizer(
        tokenizers.Tokenizer.from_file(hub_file(SMOLLM, "tokenizer.json")),
        end_tokens=[2],
        special_tokens={name: config[name] for name in ("bos_token", "eos_token")},
        chat_template=config["chat_template"],
    )


@pytest.fixture(scope="session")
def gpt2():
    path = hub_file("openai-community/gpt2", "tokenizer.json")
    return Tokenizer(tokenizers.Tokenizer.from_file(path), end_tokens=[50256])


@pytest.fixture(scope="session")
def compiler(small):
    return GrammarCompiler(small, small.vocab_size + 40)


@pytest.fixture(scope="session")
def smollm_compiler(smollm):
    return GrammarCompiler(smollm, smollm.vocab_size)


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")).tolist()


def follows(matcher, tokens):
    """Whether the masks let every token through."""
    for token in tokens:
        if not matcher.mask()[token // 32] >> token % 32 & 1:
            return False
        matcher.accept(token)
    return True


def matches(compiler, grammar, text):
    return follows(compiler.matcher(grammar), [*byte_tokens(text.encode()), CONTROLS.index("</s>")])
