"""Logits of every family and format, on the cpu back end with an f32 cache."""

import numpy as np
import pytest
import torch
import transformers

import jaxllm
from jaxllm import kernels, steps
from jaxllm.checkpoints import Checkpoint, convert, open_checkpoint
from jaxllm.models.build import build_model
from tests import tiny_models
from tests.checkpoints.gguf_writer import write_gguf
from tests.checkpoints.meta_writer import write_meta

# Longer than every window, and than the 64 tokens that the scaled ropes start from.
TOKENS = np.random.default_rng(0).integers(tiny_models.VOCAB_SIZE, size=100)
REAL_TEXT = "The tallest mountain, 8,849 m high, is called 珠穆朗玛峰."


def logits(source, tokens=TOKENS):
    opened = isinstance(source, Checkpoint)
    checkpoint = source if opened else open_checkpoint(source, context=len(tokens))
    model = build_model(checkpoint.config, checkpoint.read, kernels.choose("cpu"), len(tokens))
    _, out = steps.prefill(model, model.new_cache(cache_type="f32"), tokens, all_logits=True)
    return np.asarray(out.check().logits)


def reference_logits(source, tokens=TOKENS, dtype=torch.float32):
    # Only eager attention applies Gemma's soft cap.
    multimodal = hasattr(transformers.AutoConfig.from_pretrained(source), "text_config")
    auto = (
        transformers.AutoModelForImageTextToText
        if multimodal
        else transformers.AutoModelForCausalLM
    )
    model = auto.from_pretrained(source, dtype=dtype, attn_implementation="eager")
    with torch.no_grad():
        return model(torch.tensor(tokens)[None]).logits[0].numpy()


@pytest.mark.parametrize("name", tiny_models.NAMES)
def test_every_family_matches_transformers(saved, name):
    expected = reference_logits(saved(name))
    assert expected.std() > 0.5
    np.testing.assert_allclose(logits(saved(name)), expected, rtol=0, atol=1e-3)


def test_a_short_context_takes_longropes_short_factors(saved):
    folder, tokens = saved("phi3-longrope"), TOKENS[:64]
    expected = reference_logits(folder, tokens)
    np.testing.assert_allclose(logits(folder, tokens), expected, rtol=0, atol=1e-3)


@pytest.mark.sweep
def test_gpt2_matches_transformers_on_its_real_weights():
    name, text = "openai-community/gpt2", REAL_TEXT
    tokens = open_checkpoint(name).tokenizer.encode(text)
    np.testing.assert_allclose(
        logits(name, tokens), reference_logits(name, tokens), rtol=0, atol=1e-3
    )


@pytest.mark.sweep
def test_pythia_is_as_near_to_float64_as_transformers_is_on_its_real_weights():
    """Its logits are near 1,000, and two float32 runs differ by more than 1e-3."""
    name = "EleutherAI/pythia-70m"
    tokens = open_checkpoint(name).tokenizer.encode(REAL_TEXT * 7)
    true = reference_logits(name, tokens, torch.float64)
    ours, theirs = logits(name, tokens), reference_logits(name, tokens)
    assert (ours.argmax(1) == true.argmax(1)).all()
    assert (ours - true).std() < 2 * (theirs - true).std()
    assert jaxllm.load(name, context=64).model.new_cache().keys[0].dtype == np.float32


def test_every_format_gives_the_same_bits(saved, tmp_path):
    folder = saved("llama", dtype="bfloat16")
    convert(open_checkpoint(folder), tmp_path / "orbax")
    others = [
        write_gguf(folder, tmp_path / "model.gguf"),
        write_meta(folder, tmp_path / "meta"),
        tmp_path / "orbax",
    ]
    expected = logits(folder)
    for source in others:
        assert (logits(source) == expected).all(), source
