import struct
from pathlib import Path

import gguf
import pytest

from jaxllm.checkpoints import open_checkpoint, open_tokenizer
from tests import tiny_models
from tests.checkpoints.gguf_writer import finish, write_gguf
from tests.checkpoints.helpers import LFS_POINTER, assert_same_model, refused

# GGUF fixes these settings for each architecture, so the variants take the published values.
AS_PUBLISHED = {
    "qwen2": {"use_sliding_window": False},
    "qwen3-moe": {"norm_topk_prob": True},
}


@pytest.fixture
def write(saved, tmp_path):
    return lambda *args, **options: write_gguf(
        saved("llama"), tmp_path / "m.gguf", *args, **options
    )


@pytest.mark.parametrize("name", tiny_models.NAMES)
def test_every_family_equals_its_safetensors(saved, tmp_path, name):
    folder = saved(name, **AS_PUBLISHED.get(name, {}))
    path = write_gguf(folder, tmp_path / "no-telling-name", "f32")
    for context in (32, None):
        actual = open_checkpoint(path, context=context)
        assert_same_model(actual, open_checkpoint(folder, context=context))


def test_a_files_own_alignment_is_followed(write, saved):
    path = write("f32", edit=lambda writer: writer.add_custom_alignment(4096))
    assert_same_model(open_checkpoint(path), open_checkpoint(saved("llama")))


def test_a_big_endian_file_is_refused(tmp_path):
    finish(gguf.GGUFWriter(tmp_path / "model", "llama", endianess=gguf.GGUFEndian.BIG))
    with refused("only little-endian"):
        open_checkpoint(tmp_path / "model")


def test_older_smollm3_files_omit_rope_in_every_fourth_layer(saved, tmp_path):
    def drop_pattern(writer):
        del writer.kv_data[0]["smollm3.attention.rope_pattern"]

    path = write_gguf(saved("smollm3", layers=4), tmp_path / "model", edit=drop_pattern)
    layers = open_checkpoint(path).config.layers
    assert [layer.mixer.rope is None for layer in layers] == [False, False, False, True]


def test_the_tokenizer_and_advice_come_along(write, saved):
    checkpoint = open_checkpoint(write(edit=lambda writer: writer.add_sampling_temp(0.6)))
    expected, text = open_tokenizer(saved("llama")), "<|im_start|>there  is é\n\n12"
    assert checkpoint.tokenizer.encode(text) == expected.encode(text)
    assert checkpoint.tokenizer.end_tokens == expected.end_tokens
    assert checkpoint.tokenizer.special_tokens == expected.special_tokens
    assert checkpoint.tokenizer.chat_template == expected.chat_template
    assert checkpoint.recommended == {"temperature": 0.6}


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
def test_the_file_does_not_stay_mapped(write):
    path = write("q8_0")
    checkpoint = open_checkpoint(path)
    checkpoint.read("head.weight")
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_a_split_set_opens_from_any_file_or_its_folder(write, saved, tmp_path):
    write("f32", split_tensors=8)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) == 3
    (tmp_path / "not-pulled.gguf").write_text(LFS_POINTER)
    for source in (parts[0], parts[2], tmp_path):
        assert_same_model(open_checkpoint(source), open_checkpoint(saved("llama")))


def test_an_incomplete_split_set_is_refused(write, tmp_path):
    first = write(split_tensors=8)
    second = tmp_path / "m-00002-of-00003.gguf"
    second.write_bytes(first.read_bytes())
    with refused("do not belong to one split set"):
        open_checkpoint(first)
    second.unlink()
    with refused(f"{second.name} is missing"):
        open_checkpoint(first)
    with refused("one of 3 files"):
        open_checkpoint(first.rename(tmp_path / "renamed.gguf"))


def test_a_folder_of_several_models_is_refused(write, tmp_path):
    (tmp_path / "other.gguf").write_bytes(write().read_bytes())
    with refused("several GGUF models"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("kept", [4, 30, 3000, -1])
def test_a_truncated_file_is_refused(write, kept):
    path = write()
    path.write_bytes(path.read_bytes()[:kept])
    with refused("truncated"):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("after", "skip", "message"),
    [
        (b"GGUF", 0, "version"),
        (b"GGUF", 4, "claims .* entries"),
        (b"GGUF", 20, "truncated or damaged"),
        (b"tokenizer.ggml.tokens", 8, "array claims"),
        (b"tokenizer.ggml.tokens", 16, "truncated or damaged"),
        (b"token_embd.weight", 4, "truncated or damaged"),
    ],
)
def test_absurd_numbers_in_the_header_are_refused(write, after, skip, message):
    path = write()
    data = bytearray(path.read_bytes())
    struct.pack_into("<Q", data, data.index(after) + len(after) + skip, 2**40)
    path.write_bytes(data)
    with refused(message):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: w.add_string("general.architecture", "mamba"), "architecture 'mamba'"),
        (lambda w: w.add_logit_scale(0.5), "'llama.logit_scale' is not supported"),
        (lambda w: w.add_causal_attention(False), "not causal"),
        (lambda w: w.add_rope_scaling_attn_factors(1.2), "attn_factor' is not supported"),
        (lambda w: w.add_block_count(3), "lacks the tensor blk.2"),
        (lambda w: w.add_block_count(1), "do not account for"),
        (lambda w: w.add_feed_forward_length(128), "has shape"),
        (lambda w: w.add_tokenizer_model("rwkv"), "tokenizer type 'rwkv'"),
        (lambda w: w.add_token_merges(["no such"]), "not valid as a tokenizer"),
    ],
)
def test_what_is_not_understood_is_refused(write, edit, message):
    with refused(message):
        open_checkpoint(write(edit=edit))


def test_an_unknown_pre_tokenizer_can_be_replaced(write, saved):
    path = write(edit=lambda writer: writer.add_tokenizer_pre("novel"))
    with refused("'novel' is not supported; .*tokenizer=.*--tokenizer"):
        open_checkpoint(path)
    assert open_checkpoint(path, tokenizer=saved("llama")).tokenizer.vocab_size == 320
