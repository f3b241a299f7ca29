"""What `logprobs` refuses, what memory it takes, and new adapters."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm.models.sharding import abstract_model
from tests.equality import assert_equal
from tests.support import random_tokens

TOKENS = np.array([random_tokens(12, seed) for seed in range(2)])


def loss(weights, model, tokens):
    return -jaxllm.logprobs(model.with_params(weights), tokens).mean()


gradient = jax.jit(jax.grad(loss))


@pytest.fixture(scope="module")
def model(tiny):
    return jaxllm.load(tiny(layers=1, tie_word_embeddings=True), context=64, quantize="q8_0").model


@pytest.mark.parametrize(
    ("tokens", "lengths", "message"),
    [
        ([1, 2, 3], None, r"shape \[batch, length\]"),
        ([[1, 320]], None, "320 is outside the vocabulary"),
        ([[1, 2]], [3], "no length of 3"),
        ([[1] * 66], None, "larger context="),
    ],
)
def test_bad_tokens_are_refused(model, tokens, lengths, message):
    with pytest.raises(jaxllm.InputError, match=message):
        jaxllm.logprobs(model, tokens, lengths)


@pytest.mark.sweep
def test_rows_may_be_ragged_and_a_bad_one_is_nan_under_jit(model):
    whole = jaxllm.logprobs(model, TOKENS)
    ragged = jaxllm.logprobs(model, [TOKENS[0].tolist(), TOKENS[1, :5].tolist()])
    assert_equal(ragged, whole.at[1, 4:].set(0))
    traced = jax.jit(jaxllm.logprobs)(model, jnp.asarray(TOKENS).at[1, 3].set(320))
    assert_equal(traced[0], whole[0])
    assert np.isnan(traced[1]).all() and jaxllm.logprobs(model, [[1]]).shape == (1, 0)


@pytest.mark.sweep
def test_memory_holds_neither_all_the_logits_nor_a_rows_scores_nor_every_layer(model):
    def scratch(layers):
        config = dataclasses.replace(model.config, vocab_size=8192, layers=layers)
        large = abstract_model(config, model.kernels, "bf16", 4096)
        weights, tokens = jax.eval_shape(type(large).params, large), np.zeros((2, 4097), np.int32)
        return gradient.lower(weights, large, tokens).compile().memory_analysis().temp_size_in_bytes

    logits = scores_of_a_row = 4 * 8192 * 8192  # the latter with four heads
    one, three = (scratch(count * model.config.layers) for count in (1, 3))
    assert one < min(logits, scores_of_a_row) / 2
    assert three - one < 2 * 2 * (4 * 8192 * 64)  # a layer keeps its input, and little else


@pytest.mark.sweep
def test_a_new_adapter_learns_on_a_quantized_model_that_gets_no_gradient(model):
    adapted = model.with_lora("layers.*", "embedding.*", "head.*", rank=2)
    weights = adapted.params("*.lora_*")
    assert_equal(jaxllm.logprobs(adapted, TOKENS), jaxllm.logprobs(model, TOKENS))
    for _ in range(10):
        slope = gradient(weights, adapted, TOKENS)
        weights = jax.tree.map(lambda x, dx: x - 0.3 * dx, weights, slope)
    assert len(slope) == 2 * 9 and all(dx.any() for dx in slope.values())
    assert loss(weights, adapted, TOKENS) < loss({}, adapted, TOKENS) - 0.5
    text = gradient.lower(weights, adapted, TOKENS).compile().as_text()
    products = set(re.findall(r"f32\[(\d+,\d+)\]\S* dot\(", text))
    assert products & {"96,2", "2,96"} and not products & {"96,64", "64,96"}


def test_a_new_adapter_has_named_factors_and_refuses_a_second(model):
    adapted = model.with_lora("*.up.*", rank=3)
    shapes = {name: x.shape for name, x in adapted.params("*.lora_*").items()}
    assert shapes == {"layers.0.up.lora_down": (3, 64), "layers.0.up.lora_up": (96, 3)}
    with pytest.raises(jaxllm.InputError, match="has an adapter already"):
        adapted.with_lora()
    with pytest.raises(jaxllm.InputError, match="rank must be"):
        model.with_lora(rank=0)
