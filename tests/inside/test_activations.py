"""Reading the forward pass at its named points."""

import jax
import numpy as np
import pytest

import jaxllm
from tests.equality import assert_equal
from tests.support import random_tokens
from tests.tiers import tiered

TOKENS = np.array([random_tokens(20, seed) for seed in range(2)])
# Every other family differs from one of these only in what happens inside a block.
KINDS = ["llama", "gpt2", "gpt-neox", "gemma4", "gemma4-moe", "granite4-moe", "nemotron-h-moe"]


def reference(folder, modules=()):
    """transformers' hidden states, and the outputs of some of its modules."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    outputs = {}
    for name in modules:
        hook = lambda module, inputs, output, name=name: outputs.update({name: output})  # noqa: E731
        model.get_submodule(name).register_forward_hook(hook)
    with torch.no_grad():
        return model(torch.tensor(TOKENS), output_hidden_states=True).hidden_states, outputs


@pytest.mark.parametrize("name", tiered(KINDS, ["llama"]))
def test_the_stream_matches_transformers(tiny, load, name):
    model = load(name, cache_type="f32").model
    seen = jaxllm.activations(model, TOKENS, "*")
    assert list(seen) == model.points
    residuals = [x for point, x in seen.items() if point.endswith("residual")]
    ours = seen["embedding"], *residuals[:-1], seen["final_norm"]
    for own, theirs in zip(ours, reference(tiny(name))[0], strict=True):
        np.testing.assert_allclose(own, theirs, rtol=0, atol=1e-3)


@pytest.mark.sweep
def test_blocks_and_experts_match_transformers(tiny, load):
    layer = "model.layers.1"
    modules = [f"{layer}.self_attn", f"{layer}.mlp", f"{layer}.mlp.gate"]
    (mixer, _), ffn, (*_, chosen) = map(reference(tiny("mixtral"), modules)[1].get, modules)
    seen = jaxllm.activations(load("mixtral", cache_type="f32").model, TOKENS, "*")
    np.testing.assert_allclose(seen["layers.1.mixer"], mixer, rtol=0, atol=1e-3)
    np.testing.assert_allclose(seen["layers.1.ffn"], ffn, rtol=0, atol=1e-3)
    assert_equal(seen["layers.1.experts"], chosen.reshape(2, 20, 2))
    total = seen["layers.0.residual"] + seen["layers.1.mixer"] + seen["layers.1.ffn"]
    assert_equal(seen["layers.1.residual"], total)


@pytest.mark.sweep
def test_padding_is_marked_and_changes_no_bit(load):
    model = load("mixtral", cache_type="f32").model
    whole = jaxllm.activations(model, TOKENS, "*")
    ragged = jaxllm.activations(model, [TOKENS[0].tolist(), TOKENS[1, :7].tolist()], "*")
    for name, x in ragged.items():
        assert_equal(x[0], whole[name][0])
        assert_equal(x[1, :7], whole[name][1, :7])
        assert_equal(x[1, 7:], -name.endswith("experts"))


@pytest.mark.sweep
def test_the_last_stream_unembeds_to_the_steps_logits(load):
    model = load().model
    [x] = jaxllm.activations(model, TOKENS, "layers.1.residual").values()
    _, out = jaxllm.prefill(model, model.new_cache(2), TOKENS, all_logits=True)
    assert_equal(jaxllm.unembed(model, x), out.logits)
    slope = jax.grad(lambda x: jaxllm.unembed(model, x)[3])(x[0, 0])
    assert np.isfinite(slope).all() and slope.any()


def test_a_wrong_name_gets_the_right_ones(load):
    model = load().model
    known = r"embedding, layers.\{0,1\}.mixer, layers.\{0,1\}.ffn, layers.\{0,1\}.residual"
    with pytest.raises(jaxllm.InputError, match=f"mean layers.1.residual.*{known}, final_norm$"):
        jaxllm.activations(model, TOKENS, ["layers.1.resid"])
    for name in "layers.2.residual", "layers.0.experts", 3:
        with pytest.raises(jaxllm.InputError, match="there is no point"):
            jaxllm.activations(model, TOKENS, [name])
    with pytest.raises(jaxllm.InputError, match="outside the vocabulary"):
        jaxllm.activations(model, [[1, 320]], "embedding")
    with pytest.raises(jaxllm.InputError, match=r"\[..., 64\], not \(2, 63\)"):
        jaxllm.unembed(model, np.zeros((2, 63)))
