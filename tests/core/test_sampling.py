"""The samplers against llama.cpp's vectors and against plain NumPy models of their rules."""

import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import log_softmax, softmax

from jaxllm import kernels as backends
from jaxllm import sampling
from jaxllm.engine.runner.breakers import find_breakers
from jaxllm.sampling import Breakers, SamplerParams
from jaxllm.sampling.stage import highest
from tests.conftest import shared_file
from tests.equality import assert_equal

VOCAB = 200


@pytest.fixture(scope="module", params=["cpu", "xla"])
def kernels(request):
    return backends.choose(request.param)


@given(st.lists(st.floats(width=32, allow_subnormal=False), min_size=5, max_size=5))
def test_the_highest_logit_is_numpys_even_among_infinities_and_nan(values):
    logits = np.array(values, np.float32)
    assert_array_equal(jax.jit(highest)(logits), logits.max())


def breakers(*sequences, size=VOCAB):
    heads, tails = np.zeros(size, np.uint32), np.full((32, 20), -1, np.int32)
    used = 0
    for head, *tail in sequences:
        used += bool(tail)
        heads[head] |= 1 << (used if tail else 0)
        tails[used, : len(tail)] = tail
    return Breakers(heads, tails)


def prepared(logits, history, settings):
    """Short inputs are padded with banned tokens, so that all cases share one compiled shape."""
    padded = np.pad(np.float32(logits), (0, max(0, VOCAB - len(logits))), constant_values=-np.inf)
    params = SamplerParams(**{"dry_breakers": breakers(size=len(padded))} | settings)
    state = sampling.init(params, 0, window=64)
    return params, sampling.accept(state, [*history, *[-1] * (64 - len(history))]), padded


def process(kernels, logits, history=(), **settings):
    result = sampling.process(*prepared(logits, history, settings), kernels=kernels)
    return np.asarray(result, float)[: len(logits)]


def test_llama_cpps_vectors(kernels):
    vectors = json.loads(shared_file("sampler-vectors.json").read_text())
    for case in vectors["cases"]:
        settings = {
            "temperature" if name == "temp" else name: x for name, x in case["params"].items()
        }
        settings["dry_breakers"] = breakers(*settings.pop("breaker_token_sequences", []))
        if case["kind"] == "xtc":
            settings["xtc_probability"] = 1
        logits = process(kernels, np.log(case["probs"]), case.get("history", ()), **settings)
        result = softmax(logits) if case["renormalised"] else np.exp(logits)
        assert_allclose(result, case["expected_by_id"], 0, vectors["tolerance"], err_msg=case["id"])
    for chain in vectors["chains"]:
        logits = np.r_[-np.inf, np.log(np.arange(1, chain["n_vocab"]))]
        for steps, lowest in enumerate(chain["lowest_id_after_each_step"], 1):
            order = sampling.order(chain["order"][:steps])
            kept = np.flatnonzero(
                process(kernels, logits, order=order, **chain["params"]) > -np.inf
            )
            assert kept.tolist() == list(range(lowest, chain["n_vocab"])), chain["id"]
        assert len(kept) == chain["final_count"]


def test_penalties_look_at_the_last_tokens(kernels):
    result = process(kernels, [1] * 5, [1, 2, 3, 4], repeat_last_n=2, repeat_penalty=2)
    assert result.tolist() == [1, 1, 1, 0.5, 0.5]


@given(
    history=st.lists(st.integers(0, 3), max_size=40),
    sequences=st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=3), max_size=2),
    allowed=st.integers(1, 3),
    last_n=st.sampled_from([-1, 9, 25]),
)
def test_dry_follows_its_rule(kernels, history, sequences, allowed, last_n):
    window = history if last_n < 0 else history[-last_n:]
    ends = [
        i + len(x) for x in sequences for i in range(len(window)) if window[i : i + len(x)] == x
    ]
    limit = len(window) - max(ends, default=0)
    expected = np.zeros(4)
    for place, token in enumerate(window):
        for n in range(allowed, min(place, limit) + 1):
            if window[place - n : place] == window[-n:] and [token] not in sequences:
                expected[token] = min(expected[token], -0.8 * 1.3 ** (n - allowed))
    settings = {"dry_allowed_length": allowed, "dry_penalty_last_n": last_n, "dry_base": 1.3}
    result = process(
        kernels, [0] * 4, history, dry_multiplier=0.8, dry_breakers=breakers(*sequences), **settings
    )
    assert_allclose(result, expected, rtol=1e-5)


def test_breakers_are_found_in_and_across_tokens(smollm):
    tokenizer = smollm.tokenizer
    found = find_breakers(tokenizer, tokenizer.vocab_size, ("\n", "xq"))
    [blank], [box], [q] = map(tokenizer.encode, ["\n\n", " box", "q"])
    assert found.heads[[blank, box, q]].tolist() == [1, 2, 0]
    assert found.tails[1, :2].tolist() == [q, -1]


LOGITS = 2.5 * np.random.default_rng(0).standard_normal(VOCAB).astype(np.float32)


@pytest.mark.parametrize(("temperature", "spread", "exponent"), [(1, 0.5, 1), (0.3, 0.8, 2.5)])
def test_dynamic_temperature_follows_the_survivors_entropy(kernels, temperature, spread, exponent):
    top = np.sort(LOGITS)[-20:]
    low = max(0, temperature - spread)
    used = (
        low + (temperature + spread - low) * (stats.entropy(softmax(top)) / np.log(20)) ** exponent
    )
    settings = {"temperature": temperature, "dynatemp_range": spread, "dynatemp_exponent": exponent}
    result = softmax(process(kernels, LOGITS, top_k=20, **settings))
    assert_allclose(np.sort(result)[-20:], softmax(top / used), atol=1e-6)


@pytest.mark.parametrize("settings", [{"top_p": 0.01}, {"min_p": 0.99}, {"typical_p": 0.01}])
def test_min_keep_is_a_floor(kernels, settings):
    assert np.isfinite(process(kernels, LOGITS, min_keep=7, **settings)).sum() == 7


def test_xtc_leaves_min_keep_and_greedy_takes_the_first_best(kernels):
    xtc = {"xtc_probability": 1, "xtc_threshold": 0.2}
    assert np.isfinite(process(kernels, [1, 1, 1], min_keep=2, **xtc)).all()
    assert np.isfinite(process(kernels, [1, 3, 3], temperature=0)).tolist() == [False, True, False]


def draw(kernels, params, state, logits):
    state, result = sampling.sample(params, state, logits, kernels=kernels)
    return sampling.accept(state, result.token), int(result.token)


def test_mu_moves_with_each_draw(kernels):
    params, state, logits = prepared([0] * 4, (), {"mirostat": 2})
    for expected in (10.3, 10.6, 10.9):
        state, _ = draw(kernels, params, state, logits)
        assert state.mu == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_matches_numpy_step_for_step(kernels, version):
    settings = {"mirostat": version, "mirostat_tau": 3, "mirostat_eta": 0.2, "temperature": 0.9}
    params, state, _ = prepared(LOGITS, (), settings | {"top_k": 1, "dynatemp_range": 0.5})
    random, mu, sizes = np.random.default_rng(1), 6.0, set()
    for _ in range(150):
        logits = random.permutation(LOGITS) * np.float32(random.uniform(0.5, 1.2))
        log_p = log_softmax(logits.astype(float) / 0.9)
        ranked = np.sort(log_p)[::-1]
        count = (-ranked / np.log(2) <= mu).sum()
        if version == 1:
            t = np.log(np.arange(2, 101) / np.arange(1, 100))
            s = t @ -np.diff(ranked[:100]) / (t @ t)
            count = int(((s - 1) * 2**mu / (1 - VOCAB ** (1 - s))) ** (1 / s))
        kept = log_p >= ranked[np.clip(count, 1, VOCAB) - 1]
        assert_equal(sampling.process(params, state, logits, kernels=kernels) > -np.inf, kept)
        state, token = draw(kernels, params, state, logits)
        mu -= 0.2 * (-np.log2(np.exp(log_p[token]) / np.exp(log_p[kept]).sum()) - 3)
        assert kept[token] and state.mu == pytest.approx(mu, abs=1e-4)
        sizes.add(kept.sum())
    assert len(sizes) > 10


@pytest.fixture(scope="module")
def draws(kernels):
    @jax.jit
    def many(params, seeds, prompts):
        def one(origin):
            state = sampling.accept(sampling.init(params, origin[0], window=4), origin[1])
            return sampling.sample(params, state, LOGITS[:16] / 2, kernels=kernels)[1].token

        return jax.lax.map(one, (seeds, prompts))

    return lambda seeds, prompts, **settings: np.asarray(
        many(SamplerParams(**settings).with_fixed_types(), *np.broadcast_arrays(seeds, prompts))
    )


MANY = np.arange(20_000)


@pytest.mark.parametrize(("seeds", "prompts"), [(MANY, 5), (7, MANY)])
def test_draws_follow_the_softmax_over_seeds_and_over_prompts(draws, seeds, prompts):
    counts = np.bincount(draws(seeds, prompts, temperature=1.3), minlength=16)
    assert (
        stats.chisquare(counts, len(MANY) * softmax(LOGITS[:16].astype(float) / 2.6)).pvalue > 0.01
    )


def test_two_prompts_under_one_seed_draw_independently(draws):
    pairs = stats.contingency.crosstab(*(draws(MANY, x, temperature=3) for x in (5, 6))).count
    assert stats.chi2_contingency(pairs).pvalue > 0.01


def test_xtc_fires_with_its_probability(draws):
    tokens = draws(MANY, 5, temperature=0, xtc_probability=0.3, xtc_threshold=0.05)
    assert (
        stats.binomtest(int((tokens != LOGITS[:16].argmax()).sum()), len(MANY), 0.3).pvalue > 0.01
    )
