"""Logits of every family and format, on the cpu back end with an f32 cache."""

import numpy as np
import pytest
import torch
import transformers

from jaxllm import kernels, steps
from jaxllm.checkpoints import Checkpoint, convert, open_checkpoint
from jaxllm.models.build import build_model
from tests import tiny_models
from tests.checkpoints.gguf_writer import write_gguf
from tests.checkpoints.meta_writer import write_meta

# Longer than every window, and than the 64 tokens that the scaled ropes start from.
TOKENS = np.random.default_rng(0).integers(tiny_models.VOCAB_SIZE, size=100)


def logits(source, tokens=TOKENS):
    opened = isinstance(source, Checkpoint)
    checkpoint = source if opened else open_checkpoint(source, context=len(tokens))
    model = build_model(checkpoint.config, checkpoint.read, kernels.choose("cpu"), len(tokens))
    _, out = steps.prefill(model, model.new_cache(cache_type="f32"), tokens, all_logits=True)
    return np.asarray(out.check().logits)


def reference_logits(source, tokens=TOKENS):
    # Only eager attention applies Gemma's soft cap.
    multimodal = hasattr(transformers.AutoConfig.from_pretrained(source), "text_config")
    auto = (
        transformers.AutoModelForImageTextToText
        if multimodal
        else transformers.AutoModelForCausalLM
    )
    model = auto.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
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
@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-70m"])
def test_real_weights_match_transformers(name):
    text = "The tallest mountain, 8,849 m high, is called 珠穆朗玛峰."
    tokens = open_checkpoint(name).tokenizer.encode(text)
    np.testing.assert_allclose(
        logits(name, tokens), reference_logits(name, tokens), rtol=0, atol=1e-3
    )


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
