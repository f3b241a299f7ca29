"""Editing the forward pass in the pure functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm.sampling import SamplerParams
from tests.equality import assert_equal
from tests.inside.test_activations import TOKENS
from tests.support import random_tokens

DIRECTION = np.random.default_rng(0).normal(size=64).astype(np.float32)
FLOATS = ["embedding", "*.mixer", "*.ffn", "*.residual"]


def bits(x):
    return np.asarray(x).view(np.int32)


def logits(model, tokens=TOKENS):
    return jaxllm.prefill(model, model.new_cache(2), tokens, all_logits=True)[1].logits


def without(direction):
    """An edit with sums, a division and a product that feeds a sum."""
    return lambda x: x - x @ direction / (direction @ direction) * direction


@pytest.mark.sweep
def test_adding_zero_changes_no_bit(load):
    model = load("granite4-moe").model  # It has attention, recurrence, experts and multipliers.
    edited = model.with_edits(dict.fromkeys(FLOATS, lambda x: x + np.zeros(64, np.float32)))
    assert_equal(bits(logits(edited)), bits(logits(model)))


@pytest.mark.sweep
@pytest.mark.parametrize("points", [("*.mixer", "*.ffn"), ("*.residual",)])
def test_edits_keep_their_bits_where_a_long_step_skips_unwanted_tokens(load, points):
    edit = without(DIRECTION)
    edits = dict.fromkeys(points, lambda x, position: edit(x) + position % 3)
    model, tokens = load(context=128).model.with_edits(edits), random_tokens(70)
    whole = jaxllm.prefill(model, model.new_cache(1), tokens)[1].logits
    cache, _ = jaxllm.prefill(model, model.new_cache(1), tokens[:35])
    assert_equal(bits(whole), bits(jaxllm.prefill(model, cache, tokens[35:])[1].logits))


def test_adding_zero_keeps_a_negative_zero(load):
    model, zeros = load().model, np.zeros(64, np.float32)
    [table] = jax.device_get(model.params("embedding.weight")).values()
    for edit in (lambda x: x * zeros), (lambda x: x + zeros):
        model = model.with_edits({"embedding": edit})
    [seen] = jaxllm.activations(model, TOKENS, "embedding").values()
    assert np.signbit(seen).any()
    assert_equal(bits(seen), bits(table[TOKENS] * zeros))


@pytest.mark.sweep
def test_an_edit_matches_a_hook_in_transformers_and_so_does_its_gradient(tiny, load):
    import torch
    import transformers

    reference = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    vector, ids = torch.zeros(64, requires_grad=True), torch.tensor(TOKENS)
    first = reference.model.layers[0]
    first.mlp.register_forward_hook(lambda *xs: xs[2] * (torch.arange(20) != 2)[:, None])
    first.register_forward_hook(lambda *xs: xs[2] + vector)
    expected = reference(ids).logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None]).sum()
    expected.backward()
    model = load(cache_type="f32").model
    model = model.with_edits({"layers.0.ffn": lambda x, position: x * (position != 2)})

    def total(vector):
        edited = model.with_edits({"layers.0.residual": lambda x: x + vector})
        return jaxllm.logprobs(edited, TOKENS).sum()

    value, slope = jax.value_and_grad(total)(jnp.zeros(64))
    np.testing.assert_allclose(value, expected.item(), rtol=1e-5)
    assert np.linalg.norm(slope - vector.grad.numpy()) < 1e-3 * np.linalg.norm(slope)


@pytest.mark.sweep
def test_every_pure_function_gives_an_edit_the_same_bits(load):
    model = load().model.with_edits({"layers.*.residual": without(jnp.array(DIRECTION))})
    out = jaxllm.rollout(model, TOKENS[:, :12], None, SamplerParams(), [1, 2], max_tokens=8)
    tokens = np.concatenate([TOKENS[:, :12], out.tokens], 1)
    assert_equal(jaxllm.logprobs(model, tokens)[:, 11:], out.logprobs)
    [stream] = jaxllm.activations(model, tokens, "layers.1.residual").values()
    assert np.abs(np.asarray(stream) @ DIRECTION).max() < 1e-4 * np.abs(stream).max()
    _, alone = jaxllm.decode(model, model.new_cache(), tokens[1, :1])
    assert_equal(alone.logits[0], jaxllm.unembed(model, stream)[1, 0])


@pytest.mark.sweep
def test_the_chosen_experts_can_be_replaced(tiny, load):
    model = load("mixtral", cache_type="f32").model
    forced = model.with_edits({"layers.0.experts": lambda chosen: jnp.int32([3, 1])})
    seen = jaxllm.activations(forced, TOKENS, "layers.0.*")
    before = jaxllm.activations(model, TOKENS, "*")
    assert_equal(seen["layers.0.experts"], np.broadcast_to([3, 1], (2, 20, 2)))
    same = (before["layers.0.experts"] == seen["layers.0.experts"]).all(2)
    assert same.any() and not same.all()
    assert_equal((before["layers.0.ffn"] == seen["layers.0.ffn"]).all(2), same)


def test_an_edit_is_fixed_when_it_is_made_and_its_arrays_are_data(load):
    model, vector = load().model, DIRECTION.copy()
    first = model.with_edits({"embedding": lambda x: x + vector})
    vector += 1
    second = model.with_edits({"embedding": lambda x: x + vector})
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert_equal(jax.tree.leaves(first.edits), [DIRECTION])
    halved, doubled = (model.with_edits({"embedding": lambda x, k=k: k * x}) for k in (0.5, 2.0))
    assert jax.tree.structure(halved) != jax.tree.structure(doubled)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"final_norm": abs}, "no point 'final_norm' to edit; there are embedding, layers"),
        ({"embedding": DIRECTION}, "must be a function"),
        ({"embedding": jnp.sum}, r"must return one token's float32\[64\]"),
        ({"embedding": lambda x: x + np.ones(3)}, r"fails on one token's float32\[64\]: .*shapes"),
        ([abs], "edits are a dict"),
    ],
)
def test_a_bad_edit_is_refused(load, edits, message):
    with pytest.raises(jaxllm.InputError, match=message):
        load().model.with_edits(edits)
