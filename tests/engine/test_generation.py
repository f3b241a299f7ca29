"""One request through the library."""

import json
import os
import signal

import jax
import jsonschema
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxllm
from jaxllm.engine.prompts import encode
from jaxllm.engine.runner.cache import DeviceCache
from scripts.bench import scan_generate
from scripts.bench.schemas import random_schema
from tests import tiny_models
from tests.support import outcome, random_tokens, script


def test_a_stream_joins_to_the_completion_and_alternatives_change_nothing(llm):
    options = {"max_tokens": 30, "seed": 4}
    [whole] = llm.generate("Once upon a time", **options)
    chunks = list(llm.stream("Once upon a time", top_logprobs=3, **options))
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [(x.token, x.logprob) for x in chunks] == list(
        zip(whole.tokens, whole.logprobs, strict=True)
    )

    prompt = llm.tokenizer.encode("Once upon a time")
    _, out = jaxllm.prefill(
        llm.model, llm.model.new_cache(), prompt + whole.tokens, all_logits=True
    )
    for chunk, log_p in zip(
        chunks, log_softmax(np.asarray(out.logits), 1)[len(prompt) - 1 :], strict=False
    ):
        assert chunk.logprob == pytest.approx(log_p[chunk.token], abs=1e-5)
        assert [token for token, _ in chunk.top] == np.argsort(-log_p)[:3].tolist()


def test_stop_strings_split_characters_and_end_tokens(llm):
    def spelled(*texts):
        return [x for text in texts for x in llm.tokenizer.encode(text, add_special=False)]

    forced = script(1, [*spelled("go ", "EN", "D", "!🚲aEN"), tiny_models.EOS])
    stopped, ended = llm.generate(
        [{"prompt": [5], "stop": x} for x in ("END", "ENX")], transform=forced
    )
    assert (stopped.text, stopped.finish_reason, stopped.stop_string) == ("go ", "stop", "END")
    assert (ended.text, ended.tokens[-1], ended.finish_reason) == (
        "go END!🚲aEN",
        tiny_models.EOS,
        "stop",
    )
    assert "🚲" in [chunk.text for chunk in llm.stream([5], transform=forced)]


def test_a_chat_prompt_has_one_start_token_and_so_has_raw_text(llm):
    for chat in (False, True):
        tokens = encode(llm.engine.inputs, "hello", chat)
        assert tokens[0] == tiny_models.BOS and tokens.count(tiny_models.BOS) == 1


def test_a_full_context_ends_the_text_unless_it_may_shift(llm):
    options = {"max_tokens": 100, "seed": 1, "ignore_eos": True}
    [plain], [rolled] = (
        llm.generate([[5] * 60], context_shift=x, **options) for x in (False, True)
    )
    assert (len(plain.tokens), plain.finish_reason) == (5, "length")
    assert len(rolled.tokens) == 100 and rolled.logprobs[:5] == plain.logprobs


@pytest.mark.parametrize("batch_size", [1, 7, 16])
def test_a_shifting_run_is_the_same_at_any_chunk_size(load, alone, batch_size):
    options = {"max_tokens": 80, "seed": 1, "context_shift": True, "keep": 3, "discard": 0.25}
    [result] = load(batch_size=batch_size).generate([random_tokens(150)], **options)
    assert outcome(result) == outcome(alone(random_tokens(150), **options))


def test_learned_positions_refuse_to_shift(load):
    with pytest.raises(jaxllm.InputError, match="learned positions"):
        load("gpt2").generate("a", context_shift=True)


def test_new_lengths_and_settings_compile_nothing(llm):
    compiled = []

    def note(event, *_, **__):
        compiled.extend([event] * ("compile" in event))

    for length in (1, 3, 10, 40, 11):  # one of each padded size, and then a cached prefix
        llm.generate([random_tokens(length, 20)[::-1]], max_tokens=4, ignore_eos=True)
    llm.generate([random_tokens(11, 20)[::-1][:5]], max_tokens=4)
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        for length in range(1, 60, 3):
            settings = {"temperature": length / 20, "top_k": length, "mirostat": length % 3}
            llm.generate(
                [random_tokens(length, length)], max_tokens=4, dry_multiplier=length % 2, **settings
            )
        assert not compiled
        jax.jit(lambda x: x + 1)(1)
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def test_ctrl_c_in_the_middle_of_a_step_leaves_the_engine_whole(llm, alone, monkeypatch):
    def interrupted(*arguments, **details):
        result = original(*arguments, **details)
        os.kill(os.getpid(), signal.SIGINT)
        return result

    original, bystander = DeviceCache.step, llm.stream([8, 9], max_tokens=9, seed=2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DeviceCache, "step", interrupted)
        llm.generate([[5, 6, 7]], max_tokens=9)
    assert outcome(bystander.completion()) == outcome(alone([8, 9], max_tokens=9, seed=2))


def test_a_stream_closed_in_the_middle_of_a_step_gives_its_slot_back(llm):
    stream = llm.stream([8, 9], max_tokens=50, ignore_eos=True)
    next(stream), next(stream)
    with llm.engine.paused():
        stream.close()
    assert not llm.engine.stats().running


def test_a_saved_text_keeps_its_self_extend(llm, tmp_path):
    cache = jaxllm.PromptCache(tmp_path / "cache", save_all=True)
    grouped = {"group_factor": 4, "group_width": 16, "seed": 1, "ignore_eos": True}
    [first] = llm.generate([[5] * 20], max_tokens=15, prompt_cache=cache, **grouped)
    with pytest.raises(jaxllm.InputError, match="self-extend"):
        llm.generate(None, prompt_cache=cache, group_factor=1, context_shift=True)
    [rest] = llm.generate(None, max_tokens=15, prompt_cache=cache)
    assert (
        first.logprobs + rest.logprobs
        == llm.generate([[5] * 20], max_tokens=30, **grouped)[0].logprobs
    )


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([5] * 65, {}, "65 tokens, more than the context of 64"),
        ([320], {}, "token id"),
        ([1.5], {}, "token id"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_k": 1.5}, "top_k must be a whole number"),
        ("a", {"temprature": 1}, "did you mean 'temperature'"),
        ("a", {"samplers": "top_q"}, "unknown sampler"),
        ("a", {"logit_bias": {999: 1}}, "logit_bias"),
        ("a", {"grammar": "root ::= ("}, "grammar"),
        ("a", {"regex": "a", "json_schema": {}}, "only one"),
        ("a", {"context_shift": True, "keep": 64}, "no room"),
        ("a", {"group_factor": 3}, "multiple"),
        ("a", {"transform": lambda logits, state: logits[1:]}, "must return"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"dry_sequence_breakers": ["\ud800"]}, "Unicode"),
        (b"abc", {}, "text or token ids"),
    ],
)
def test_bad_requests_name_their_cause(llm, prompt, options, cause):
    with pytest.raises(jaxllm.InputError, match=cause):
        llm.generate([prompt], **options)


def test_a_generation_in_one_compiled_loop_equals_the_engines(llm):
    prompt, params = random_tokens(9), jaxllm.sampling.SamplerParams(temperature=0.7, top_k=30)
    [expected] = llm.generate([prompt], max_tokens=25, temperature=0.7, top_k=30, seed=3)
    tokens, logprobs = scan_generate.generate(llm.model, np.array(prompt), params, 3, 25)
    count = len(expected.tokens)
    assert count > 10
    assert (tokens[:count].tolist(), logprobs[:count].tolist()) == (
        expected.tokens,
        expected.logprobs,
    )


@pytest.mark.sweep
def test_on_a_real_model_mirostat_settles_at_tau(smollm):
    options = {"mirostat": 2, "mirostat_tau": 3, "max_tokens": 250, "seed": 1, "ignore_eos": True}
    mus = np.array([chunk.mu for chunk in smollm.stream("A story:", temperature=1.3, **options)])
    surprises = 3 - np.diff(mus) / 0.1
    assert surprises[50:].mean() == pytest.approx(3, abs=0.2)


@pytest.mark.sweep
def test_on_a_real_model_json_follows_its_schema(smollm):
    schemas = [random_schema(seed) for seed in range(4)]
    requests = [{"prompt": "Describe a pet as JSON.", "json_schema": x} for x in schemas]
    for schema, result in zip(schemas, smollm.generate(requests, chat=True, seed=1), strict=True):
        assert result.finish_reason == "stop"
        jsonschema.validate(json.loads(result.text), schema)
