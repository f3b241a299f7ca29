"""Training sees the sampler's bits."""

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm.kernels.cuda import CudaKernels
from tests.conftest import SMOLLM
from tests.cuda.support import cuda, on_cpu
from tests.equality import assert_equal
from tests.support import random_tokens


@jax.jit
def learn(weights, model, tokens, lengths):
    """The log-probabilities under `value_and_grad`, and the weights after a step up that slope."""

    def objective(weights):
        scores = jaxllm.logprobs(model.with_params(weights), tokens, lengths)
        return scores.mean(), scores

    (_, scores), slope = jax.value_and_grad(objective, has_aux=True)(weights)
    return scores, jax.tree.map(lambda x, dx: x + 0.01 * dx, weights, slope)


def check_on_policy(source, settings, replies=16, length=64, updates=3):
    llm = jaxllm.load(source, context=length + 16, progress=False, **settings)
    model, params = llm.model, llm.sampler_params(temperature=1)
    prompts = [random_tokens(1 + row % 3, seed=row) for row in range(replies)]
    weights, seen = model.params(), set()
    for turn in range(updates + 1):
        model, seeds = model.with_params(weights), np.arange(replies)
        out = jaxllm.rollout(model, prompts, None, params, seeds, max_tokens=length).check()
        if not turn:
            [first] = llm.generate(prompts[:1], max_tokens=length, temperature=1, seed=0)
            assert first.logprobs == out.logprobs[0, : len(first.tokens)].tolist()
        tokens, expected = np.full((replies, length + 3), -1), np.zeros((replies, length + 2))
        for row, prompt in enumerate(prompts):
            tokens[row, : len(prompt) + length] = prompt + out.tokens[row].tolist()
            expected[row, len(prompt) - 1 :][:length] = out.logprobs[row]
        scores, weights = learn(weights, model, tokens, (tokens >= 0).sum(1))
        in_prompt = np.arange(length + 2) < np.array([[len(x) - 1] for x in prompts])
        assert_equal(np.where(in_prompt, 0, scores), expected)
        seen.add(out.logprobs[0, 0].item())
    assert len(seen) == updates + 1  # each update changed the model


def test_logprobs_equal_the_samplers_before_and_after_an_update(tiny):
    check_on_policy(tiny(layers=1, dtype="bfloat16"), {}, replies=2, length=8, updates=1)


@pytest.mark.sweep
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("name", ["mixtral", "qwen3.5", SMOLLM])
def test_sixteen_replies_stay_on_policy_through_three_updates(tiny, on_four_devices, name, split):
    source, devices = (name, 3) if name == SMOLLM else (tiny(name, dtype="bfloat16"), 4)
    if split:
        on_four_devices(check_on_policy, source, {"tensor_parallel": devices})
    else:
        check_on_policy(source, {})


@pytest.mark.sweep
@pytest.mark.parametrize(
    "settings",
    [{"backend": "xla", "cache_type": "bf16"}, {"quantize": "q8_0", "cache_type": "q8_0"}],
)
def test_other_arithmetic_stays_on_policy(tiny, settings):
    check_on_policy(tiny("mistral", layers=1), settings, replies=2, length=20, updates=1)


@pytest.mark.sweep
def test_the_cuda_kernels_give_the_cpus_logprobs_and_gradients(tiny, monkeypatch):
    monkeypatch.setattr(CudaKernels, "checked", lambda self, needs: self)  # minutes, on the shim
    folder, tokens = tiny(layers=1, dtype="bfloat16"), np.array([random_tokens(11)] * 2)

    def step(kernels):
        model = jaxllm.load(folder, context=24, backend=kernels, progress=False).model
        scores, weights = learn(start := model.params(), model, tokens, np.array([11, 6]))
        return scores, jax.tree.map(np.subtract, weights, start)

    (scores, changes), (expected, on_the_cpu) = step(cuda()), on_cpu(step)
    assert_equal(scores, expected)
    share = 1e-3 if jax.default_backend() == "cpu" else 3e-2  # a GPU's products take bf16
    for name, change in on_the_cpu.items():
        assert 0 < np.linalg.norm(change) >= np.linalg.norm(changes[name] - change) / share, name
