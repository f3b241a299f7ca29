"""Values against `score`, and gradients against those of transformers, with a float32 cache."""

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm.checkpoints import open_checkpoint
from tests import tiny_models
from tests.adapters.conftest import reference_model
from tests.tiers import tiered

# Past one block of queries and two chunks of a recurrence, with a row that ends early.
TOKENS = np.random.default_rng(0).integers(1, tiny_models.VOCAB_SIZE, (2, 150))
LENGTHS = np.array([150, 70])
SHARES = np.float32(np.random.default_rng(1).normal(0, 0.1, (2, 149)))  # of the loss

# Between them they have every kind of layer.
NAMES = [
    *("gpt2", "gemma2", "gemma4", "gemma4-moe", "ministral3", "deepseek-v3", "gpt-oss"),
    *("qwen3-next", "nemotron-h", "lfm2"),
]


def torch_gradients(source, folder):
    """Saved in place of the weights, so that our reader gives them its names and layouts."""
    import torch

    model, tokens = reference_model(source), torch.tensor(TOKENS)
    scores = model(tokens[:, :-1], use_cache=False).logits.log_softmax(-1)
    scores = scores.gather(2, tokens[:, 1:, None])[..., 0]
    (scores * torch.tensor(SHARES * (np.arange(149) < LENGTHS[:, None] - 1))).sum().backward()

    def as_read(factor):
        for tensor in model.state_dict(keep_vars=True).values():
            tensor.data = 0 * tensor.data if tensor.grad is None else factor * tensor.grad
        model.save_pretrained(folder / str(factor))
        saved = open_checkpoint(folder / str(factor), tokenizer=source)
        return {name: saved.read(name) for name in saved.config.tensors()}

    # The reader adds one to some tensors, and takes a rate's exponential.
    gradients, zeros, weights = as_read(1), as_read(0), open_checkpoint(source)
    return {
        name: np.log(x) / weights.read(name) if ".rate." in name else x - zeros[name]
        for name, x in gradients.items()
    }


@pytest.mark.parametrize("name", tiered(NAMES, ["gemma2"]))
def test_values_equal_the_engines_and_gradients_match_pytorch(tiny, load, tmp_path, name):
    llm = load(name, context=256, cache_type="f32")

    def loss(weights, model):
        scores = jaxllm.logprobs(model.with_params(weights), TOKENS, LENGTHS)
        return (scores * SHARES).sum(), scores

    operands = llm.model.params(), llm.model
    step = jax.jit(jax.grad(loss, has_aux=True)).lower(*operands)
    assert "lapack" not in step.as_text()  # whose calls can deadlock XLA's threads
    actual, scores = step.compile()(*operands)
    pairs = [(row[:1], row[1:end]) for row, end in zip(TOKENS.tolist(), LENGTHS, strict=True)]
    for row, score in zip(scores.tolist(), llm.score(pairs), strict=True):
        assert row == score.logprobs + [0] * (149 - len(score.logprobs))

    expected = torch_gradients(tiny(name), tmp_path)
    assert actual.keys() == expected.keys()
    for role, theirs in expected.items():
        if role.endswith("scalar.weight") and not theirs.any():  # PyTorch does not train it
            continue
        if role.endswith("key.bias") and name == "gpt2":  # zero but for rounding, without a rope
            theirs, size = 0, np.linalg.norm(expected[role.replace("key", "value")])
        else:
            size = np.linalg.norm(theirs)
        assert np.linalg.norm(actual[role] - theirs) <= 1e-3 * size, role
