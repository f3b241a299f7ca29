"""A model whose layers differ in head size and in kind of state, added from outside the package."""

import json

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxllm
from jaxllm import kv
from tests import tiny_models
from tests.core import toy_family
from tests.equality import assert_equal
from tests.support import random_tokens
from tests.tiers import tiered

HEAD_SIZES = {"hybrid": [16, 0, 32, 0], "recurrent": [0]}  # 0 is a layer that averages
HIDDEN, VOCAB = 32, tiny_models.VOCAB_SIZE
TEXT = random_tokens(30)


def weights_of(head_sizes):
    shapes = {"embed_tokens": (VOCAB, HIDDEN), "norm": (HIDDEN,), "lm_head": (VOCAB, HIDDEN)}
    for index, size in enumerate(head_sizes):
        own = {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
        own |= {f"mlp.{name}_proj": (HIDDEN, HIDDEN) for name in ("gate", "up", "down")}
        if size:
            own |= {f"self_attn.{name}_proj": (2 * size, HIDDEN) for name in "qkv"}
            own["self_attn.o_proj"] = HIDDEN, 2 * size
        else:
            own |= {"mix.in_proj": (48, HIDDEN), "mix.decay": (48,), "mix.out_proj": (HIDDEN, 48)}
        shapes |= {f"layers.{index}.{name}": shape for name, shape in own.items()}
    random = np.random.default_rng(0)
    return {
        name: np.float32(
            random.uniform(0.5, 1, shape) if len(shape) == 1 else random.normal(0, 0.2, shape)
        )
        for name, shape in shapes.items()
    }


def numpy_logits(head_sizes, tokens):
    """One token at a time, in float64."""
    w = {name: np.float64(x) for name, x in weights_of(head_sizes).items()}
    totals, pasts, logits = np.zeros((len(head_sizes), 48)), [[] for _ in head_sizes], []

    def norm(x, name):
        return x / np.sqrt((x * x).mean() + 1e-6) * w[name]

    for token in tokens:
        x = w["embed_tokens"][token]
        for index, size in enumerate(head_sizes):
            at = f"layers.{index}."
            h = norm(x, at + "input_layernorm")
            if size:
                q, k, v = ((w[f"{at}self_attn.{n}_proj"] @ h).reshape(2, size) for n in "qkv")
                pasts[index].append((k, v))
                keys, values = np.stack(pasts[index][-toy_family.WINDOWS.get(size, 0) :], axis=2)
                shares = np.exp(np.einsum("hd,htd->ht", q, keys) / np.sqrt(size))
                mixed = np.einsum("ht,htd->hd", shares / shares.sum(1, keepdims=True), values)
                x = x + w[at + "self_attn.o_proj"] @ mixed.ravel()
            else:
                totals[index] = totals[index] * w[at + "mix.decay"] + w[at + "mix.in_proj"] @ h
                x = x + w[at + "mix.out_proj"] @ totals[index]
            h = norm(x, at + "post_attention_layernorm")
            gate, up = w[at + "mlp.gate_proj"] @ h, w[at + "mlp.up_proj"] @ h
            x = x + w[at + "mlp.down_proj"] @ (gate / (1 + np.exp(-gate)) * up)
        logits.append(w["lm_head"] @ norm(x, "norm"))
    return np.array(logits)


@pytest.fixture(scope="module", params=tiered(HEAD_SIZES, ["hybrid"]))
def head_sizes(request):
    return HEAD_SIZES[request.param]


def save(head_sizes, folder):
    sizes = {"vocab_size": VOCAB, "hidden_size": HIDDEN, "intermediate_size": HIDDEN}
    settings = {"model_type": "toy", "head_sizes": head_sizes, **sizes}
    (folder / "config.json").write_text(json.dumps(settings))
    tensors = {f"model.{name}.weight": x for name, x in weights_of(head_sizes).items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    tiny_models.save_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def model(head_sizes, tmp_path_factory):
    return jaxllm.load(save(head_sizes, tmp_path_factory.mktemp("toy"))).model


def new_cache(model):
    return model.new_cache(2, cache_type="f32")


def run(model, cache, tokens, seq=0):
    cache, out = jaxllm.prefill(model, cache, tokens, seq, all_logits=True)
    return cache, out.check().logits


@pytest.fixture(scope="module")
def expected(model):
    return run(model, new_cache(model), TEXT)[1]


@pytest.fixture
def started(model):
    """Sequence 0 holds the text's first 20 tokens, and sequence 1 as many others."""
    cache, _ = run(model, new_cache(model), TEXT[:20])
    return run(model, cache, random_tokens(20, seed=1), seq=1)[0]


def test_logits_match_a_numpy_loop(head_sizes, expected):
    assert expected.std() > 0.5
    np.testing.assert_allclose(expected, numpy_logits(head_sizes, TEXT), rtol=0, atol=1e-3)


def test_chunks_and_interleaved_neighbours_change_no_bit(model, started, expected):
    tokens, seq = np.zeros(64, np.int32), np.full(64, -1, np.int32)
    tokens[:20:2], seq[:20] = TEXT[20:], [0, 1] * 10
    _, out = jaxllm.step(model, started, jaxllm.Batch(tokens, seq, np.arange(64)))
    assert_equal(out.check().logits[:20:2], expected[20:])


def test_an_emptied_sequence_starts_afresh(model, started, expected):
    assert_equal(run(model, kv.remove(started, 1), TEXT, seq=1)[1], expected)


def test_a_whole_copy_forks_the_state(model, started, expected):
    cache = kv.copy(started, 0, 1)
    for seq in (1, 0):
        cache, logits = run(model, cache, TEXT[20:], seq)
        assert_equal(logits, expected[20:])


EDITS = {
    "truncation": lambda cache: kv.remove(cache, 1, 19),
    "removal": lambda cache: kv.remove(cache, 1, 3, 5),
    "shift": lambda cache: kv.shift(cache, 1, 4, None, 2),
    "division": lambda cache: kv.divide(cache, 1, 0, None, 2),
    "partial copy": lambda cache: kv.copy(cache, 0, 1, 0, 10),
    "copy of a prefix": lambda cache: kv.copy(kv.remove(cache, 1), 0, 1, 0, 10),
    "copy of a lost state": lambda cache: kv.copy(kv.remove(cache, 0, 19), 0, 1),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_that_the_state_cannot_follow_is_reported(model, started, edit):
    with pytest.raises(jaxllm.InputError, match="Average layers cannot follow"):
        EDITS[edit](started)
    cache = jax.jit(EDITS[edit])(started)
    after, out = jaxllm.prefill(model, cache, TEXT[20:], 1, all_logits=True)
    assert out.status == kv.Status.STATE_LOST and np.isnan(out.logits).all()
    chex.assert_trees_all_equal(after, cache)
    with pytest.raises(jaxllm.InputError, match="recurrent"):
        out.check()


def test_an_edit_to_one_sequence_leaves_the_others_alone(model, started, expected):
    cache = jax.jit(lambda cache: kv.copy(kv.remove(cache, 1, 19), 0, 1, 0, 10))(started)
    assert_equal(run(model, cache, TEXT[20:])[1], expected[20:])


@pytest.mark.sweep
def test_a_new_kind_of_layer_has_gradients(model, expected):
    model = model.replace(cache_type="f32")
    weights, step = model.params("*.decay.*", "*.input.*", "embedding.*"), 1e-3
    total = jax.jit(
        jax.value_and_grad(lambda x: jaxllm.logprobs(model.with_params(x), [TEXT]).sum())
    )
    value, slope = total(weights)
    assert value == pytest.approx(jax.nn.log_softmax(expected)[np.arange(29), TEXT[1:]].sum())
    for name, dx in slope.items():
        size = np.linalg.norm(dx)
        up, down = (
            total(weights | {name: weights[name] + x * dx / size})[0] for x in (step, -step)
        )
        assert (up - down) / (2 * step) == pytest.approx(size, rel=0.02), name
