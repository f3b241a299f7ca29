"""`rollout` against `generate`, which shares no loop and no cache with it."""

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm.models import decoder
from jaxllm.sampling import SamplerParams
from tests import tiny_models
from tests.core.test_draws import AtOnce
from tests.support import random_tokens, set_burst
from tests.tiers import tiered

STEM = random_tokens(40)
# Twins, a prefix of another, branches of branches, a lone token, and two that fill the context.
PROMPTS = [
    *(STEM[:30], STEM[:30], STEM[:12], STEM[:20] + random_tokens(30, 1), [9]),
    *(STEM[:20] + random_tokens(10, 1) + random_tokens(28, 2), random_tokens(64, 3)),
    *(random_tokens(50, seed) for seed in (4, 5, 6)),
]
SEEDS = [2**40 + 7, *range(len(PROMPTS) - 1)]
SAMPLERS = [
    {},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.02},
    {"temperature": 0, "repeat_penalty": 1.5, "repeat_last_n": -1, "frequency_penalty": 0.5},
    {"mirostat": 1},
    {"mirostat": 2, "mirostat_tau": 3},
    {"dry_multiplier": 2, "dry_allowed_length": 1, "top_k": 2},
    {"xtc_probability": 0.5, "xtc_threshold": 0.01, "typical_p": 0.8},
    {"logit_bias": {tiny_models.EOS: 5}},
    {"dynatemp_range": 0.5, "top_n_sigma": 1, "ignore_eos": True},
    {"samplers": "tk", "top_k": 3, "temperature": 2},
]


def roll(llm, prompts=PROMPTS, lengths=None, rollout=jaxllm.rollout, **more):
    params = jax.tree.map(lambda *x: np.stack(x), *(llm.sampler_params(**x) for x in SAMPLERS))
    more |= {"max_tokens": 12, "stop_tokens": tuple(llm.tokenizer.end_tokens)}
    words = np.uint32([divmod(seed, 2**32) for seed in SEEDS])
    return rollout(llm.model, prompts, lengths, params, words, sampled_logprobs=True, **more)


def assert_equals_generate(llm, sampled=False, **more):
    set_burst(llm.engine, 0)
    requests = [
        {"prompt": prompt, "seed": seed, **settings}
        for prompt, seed, settings in zip(PROMPTS, SEEDS, SAMPLERS, strict=True)
    ]
    expected = llm.generate(requests, max_tokens=12, sampled_logprobs=sampled, **more)
    out = jax.device_get(roll(llm, **more).check())
    for row, done in enumerate(expected):
        padding = 12 - len(done.tokens)
        assert out.tokens[row].tolist() == done.tokens + [-1] * padding
        assert out.logprobs[row].tolist() == done.logprobs + [0] * padding
        if sampled:
            assert out.sampled_logprobs[row].tolist() == done.sampled_logprobs + [0] * padding
        assert out.lengths[row] == len(done.tokens)
        assert out.stopped[row] == (done.finish_reason == "stop")
    assert (out.sampled_logprobs[0] == out.logprobs[0]).all() == ("transform" not in more)
    assert out.stopped.any() and len(set(out.lengths)) > 2


KINDS = ["llama", "gemma4", "qwen3.5", "deepseek-v3"]


@pytest.mark.parametrize("name", tiered(KINDS, ["llama"]))
def test_each_row_equals_generate(load, name):
    assert_equals_generate(load(name))


@pytest.mark.sweep
def test_rows_drawn_at_once_with_a_transform_equal_generate(load):
    lower = jax.tree_util.Partial(lambda by, x, state: x.at[state.history[-2]].add(-by), 3.0)
    assert_equals_generate(load(backend=AtOnce(), cache_type="q8_0"), True, transform=lower)


def _on_a_mesh(folder):
    assert_equals_generate(jaxllm.load(folder, context=64, tensor_parallel=2, progress=False))


@pytest.mark.sweep
def test_each_row_equals_generate_on_a_mesh(tiny, on_four_devices):
    on_four_devices(_on_a_mesh, tiny("llama"))


@pytest.mark.sweep
def test_under_jit_a_bad_row_fails_alone_and_an_empty_one_rests(load):
    llm, prompts = load(), np.full((len(PROMPTS), 70), 10**6)
    for row, prompt in enumerate(PROMPTS):
        prompts[row, : len(prompt)] = prompt
    prompts[6, 64:] = 5
    lengths = np.array([len(prompt) for prompt in PROMPTS])
    lengths[[0, 2, 6, 7]] = 0, 13, 65, 71
    compiled = jax.jit(jaxllm.rollout, static_argnames=("max_tokens", "sampled_logprobs"))
    out, good = jax.device_get((roll(llm, prompts, lengths, compiled), roll(llm)))
    assert np.flatnonzero(out.failed).tolist() == [2, 6, 7]
    assert not out.lengths[[0, 2, 6, 7]].any()
    for ours, theirs in zip(out, good, strict=True):
        assert (ours[[1, 3, 4, 5, 8, 9]] == theirs[[1, 3, 4, 5, 8, 9]]).all()
    with pytest.raises(jaxllm.InputError, match="row 2 failed"):
        out.check()


@pytest.mark.sweep
def test_only_distinct_prefixes_and_running_rows_are_evaluated(load, monkeypatch):
    llm, counts, run = load(), [], decoder.hidden_states

    def counting(model, tokens, at, cache):
        jax.debug.callback(lambda real: counts.append(int(real)), at.real)
        return run(model, tokens, at, cache)

    monkeypatch.setattr(decoder, "hidden_states", counting)
    params = SamplerParams(logit_bias=np.float32(np.arange(320) == 1) * 5)
    options = {"max_tokens": 40, "stop_tokens": [1], "samples": range(len(PROMPTS))}
    out = jaxllm.rollout(llm.model, PROMPTS, None, params, 3, **options)
    lengths = out.lengths.tolist()
    jax.effects_barrier()
    prefixes = {tuple(prompt[:n]) for prompt in PROMPTS for n in range(1, len(prompt))}
    assert sum(counts) == len(prefixes) + sum(lengths) and min(counts) > 0 and max(lengths) < 40
    monkeypatch.undo()
    set_burst(llm.engine, 0)
    twins = llm.generate(PROMPTS[0], n=2, seed=3, logit_bias={1: 5})
    assert [x.tokens for x in twins] == [out.tokens[i, : lengths[i]].tolist() for i in (0, 1)]
