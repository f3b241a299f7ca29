"""A steering vector for each request."""

import json

import numpy as np
import pytest

import jaxllm
from jaxllm.options import Options
from tests.engine.conftest import stateful  # noqa: F401
from tests.support import assert_table_is_the_devices, outcome, random_tokens, set_burst

A, B = np.random.default_rng(1).normal(size=(2, 64)).astype(np.float32)
PROMPT = random_tokens(12)
SAMPLED = {"max_tokens": 6, "seed": 3, "ignore_eos": True}
FIRST, SECOND = {"layers.0.residual": A}, {"layers.*.residual": B}


@pytest.fixture(scope="module")
def llm(load):
    set_burst((llm := load()).engine, 0)
    return llm


def each_alone(llm, requests, **options):
    results = []
    for request in requests:
        llm.engine.evict()
        results += llm.generate([request], **options)
    llm.engine.evict()
    return results


def test_a_vector_changes_its_own_request_alone(llm):
    """So short that it compiles little."""
    options = SAMPLED | {"max_tokens": 1}
    requests = [{"prompt": PROMPT[:2], "steer": x} for x in (FIRST, None)]
    solo, mixed = each_alone(llm, requests, **options), llm.generate(requests, **options)
    assert list(map(outcome, mixed)) == list(map(outcome, solo))
    assert solo[0].logprobs != solo[1].logprobs and not any(x.cached_tokens for x in mixed)


@pytest.mark.sweep
def test_a_mixed_batch_gives_each_its_solo_run_and_shares_only_equal_prefixes(llm):
    requests = [{"prompt": PROMPT, "steer": x} for x in (FIRST, None, SECOND, {"layers.0.res*": A})]
    solo = each_alone(llm, requests, **SAMPLED)
    mixed = llm.generate(requests, **SAMPLED)
    assert list(map(outcome, mixed)) == list(map(outcome, solo))
    assert len({tuple(x.logprobs) for x in mixed}) == len({x.fingerprint for x in mixed}) == 3
    assert [x.cached_tokens for x in mixed] == [0, 0, 0, 11]
    assert [x.cached_tokens for x in llm.generate(requests, **SAMPLED)] == [11] * 4
    assert mixed[1].fingerprint == llm.fingerprint and mixed[1].steer is None
    [record] = json.loads(json.dumps(mixed[0].to_json()))["steer"].values()
    assert record["norm"] == pytest.approx(np.linalg.norm(A))
    [zero] = llm.generate(PROMPT, steer={"layers.1.residual": 0 * A}, **SAMPLED)
    assert outcome(zero) == outcome(mixed[1])


@pytest.mark.sweep
def test_a_vector_that_overflows_fails_only_its_own_request(llm):
    wild = {"prompt": PROMPT, "steer": {"layers.*.residual": np.full(64, 3e38)}}
    [alone] = each_alone(llm, [PROMPT], **SAMPLED)
    failed, beside = llm.generate([wild, PROMPT], errors="return", **SAMPLED)
    [after] = each_alone(llm, [PROMPT], **SAMPLED)  # in the cells that it has left
    assert failed.finish_reason == "error" and outcome(beside) == outcome(after) == outcome(alone)


@pytest.mark.sweep
def test_a_vector_gives_the_bits_of_the_same_edit(llm):
    steer = {"embedding": A, "layers.0.mixer": B, "layers.1.ffn": A, **SECOND}
    [out] = llm.generate(PROMPT, steer=steer, **SAMPLED)
    edited = llm.model.with_edits({k: lambda x, v=v: x + v for k, v in steer.items()})
    assert jaxllm.logprobs(edited, [PROMPT + out.tokens])[0, -6:].tolist() == out.logprobs
    [score] = llm.score([(PROMPT, out.tokens)], steer=steer)
    assert (score.logprobs, score.fingerprint) == (out.logprobs, out.fingerprint)


@pytest.mark.sweep
def test_snapshots_drafts_and_preemption_keep_vectors_apart(stateful):  # noqa: F811
    llm = stateful(cells=256, batch_size=16, draft_ngram=True, draft_min=2, draft_max=2)
    prompt, first, second = random_tokens(10) * 6, {"*.0.residual": A[:32]}, {"*.residual": B[:32]}
    requests = [{"prompt": prompt, "steer": x} for x in (first, None, second, first)]
    options = SAMPLED | {"max_tokens": 40, "temperature": 0}
    solo = each_alone(llm, requests, **options)
    for _ in range(2):
        mixed = llm.generate(requests, **options)
        assert list(map(outcome, mixed)) == list(map(outcome, solo))
    assert llm.engine.stats().preemptions and any(x.cached_tokens for x in mixed)
    assert any(x.timings["draft_n"] for x in mixed)
    assert_table_is_the_devices(llm.engine)


@pytest.mark.sweep
def test_a_prompt_cache_needs_its_own_vectors_and_goes_on_with_them(llm, tmp_path):
    cache = jaxllm.PromptCache(tmp_path / "cache", save_all=True)
    [whole] = llm.generate(PROMPT, steer=FIRST, **SAMPLED)
    llm.generate(PROMPT, steer=FIRST, prompt_cache=cache, **SAMPLED | {"max_tokens": 2})
    llm.engine.evict()
    for prompt, steer in (PROMPT, None), (PROMPT, SECOND), (None, SECOND):
        with pytest.raises(jaxllm.CacheFileError, match="other steering vectors"):
            llm.generate(prompt, steer=steer, prompt_cache=cache)
    [rest] = llm.generate(None, prompt_cache=cache, max_tokens=4)
    assert (rest.logprobs, rest.cached_tokens) == (whole.logprobs[2:], 13)
    [plain] = llm.generate(PROMPT, **SAMPLED)
    assert plain.cached_tokens == 0


@pytest.mark.sweep
def test_a_saved_conversation_goes_on_with_its_vectors_or_afresh(llm, tmp_path):
    chat = llm.chat(steer=FIRST, **SAMPLED | {"max_tokens": 2})
    chat.send("a")
    chat.save(tmp_path / "chat")
    for given in {}, {"steer": SECOND}, {"steer": {}}:
        expected = chat.fork().send("b", **given)
        llm.engine.evict()
        (later := llm.chat(max_tokens=2, **given)).load(tmp_path / "chat")
        reply = later.send("b")
        assert outcome(reply) == outcome(expected) and bool(reply.cached_tokens) == (not given)


def test_a_vector_is_copied_and_survives_json():
    options = Options.parse({"steer": {"embedding": (vector := A.copy())}})
    vector += 1
    stored = Options.parse(json.loads(json.dumps(options.stored_settings())))
    assert stored.steer == options.steer and stored.steer["embedding"].tobytes() == A.tobytes()
    assert "steer" not in Options.parse({"steer": {}}).stored_settings()


@pytest.mark.parametrize(
    ("steer", "message"),
    [
        ({"layers.2.residual": A}, r"no point 'layers.2.residual' to steer.*layers.\{0,1\}"),
        ({"final_norm": A}, "no point 'final_norm' to steer"),
        ({"embedding": A[:5]}, "has 5 numbers, but the model's hidden size is 64"),
        ({"embedding": A[None]}, r"one axis: \(1, 64\)"),
        ({"embedding": [1e39] * 64}, "only finite numbers"),
        ({"embedding": ["1"] * 64}, "only finite numbers"),
        ({"embedding": abs}, "only finite numbers"),
        (FIRST | SECOND, "two vectors for layers.0.residual"),
        (A, "steer cannot be"),
    ],
)
def test_a_bad_vector_is_refused(llm, steer, message):
    with pytest.raises(jaxllm.InputError, match=message) as error:
        llm.generate(PROMPT, steer=steer)
    assert error.value.field == "steer"
