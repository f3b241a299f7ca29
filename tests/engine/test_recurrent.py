"""A recurrent state goes on from snapshots, and gives the bits of a cold run."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import jaxllm
from jaxllm.engine.capacity import Capacity
from jaxllm.files import prompt_cache
from tests import tiny_models
from tests.core.test_toy_family import HEAD_SIZES, numpy_logits
from tests.support import outcome, random_tokens
from tests.tiers import tiered

OPTIONS = {"seed": 3, "ignore_eos": True}
PROMPT = random_tokens(150)
VERSION_2 = Path(__file__).parent / "data" / "prompt-v2.safetensors"

# As in thinking models' templates, a reply is opened with words that the history leaves out.
THINKING = tiny_models.CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n\n</think>\n\n")
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: (thinks) "


@pytest.fixture(scope="module")
def cold(stateful):
    def run(prompt, **options):
        return outcome(stateful().generate([prompt], **options)[0])

    return run


@pytest.mark.sweep
def test_the_engine_matches_a_numpy_loop(stateful):
    [out] = stateful(cache_type="f32").generate(PROMPT[:3], max_tokens=140, **OPTIONS)
    logits = numpy_logits(HEAD_SIZES["hybrid"], PROMPT[:3] + out.tokens)[2:-1]
    logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    np.testing.assert_allclose(out.logprobs, logprobs[range(140), out.tokens], rtol=0, atol=1e-3)


def test_samples_and_choices_share_one_prefill(stateful, cold):
    llm = stateful()
    results = llm.generate(PROMPT, n=10, max_tokens=4, **OPTIONS)
    assert [x.cached_tokens for x in results] == [0] + [149] * 9
    assert outcome(results[9]) == cold(PROMPT, sample=9, max_tokens=4, **OPTIONS)
    scores = llm.score([(PROMPT, x.tokens) for x in results[:3]])
    assert [(x.cached_tokens, x.logprobs) for x in scores] == [
        (149, x.logprobs) for x in results[:3]
    ]


@pytest.mark.parametrize(
    ("name", "template", "stateless"),
    tiered(
        [
            ("toy", "thinking", False),
            ("toy", "kept", True),
            ("toy", "plain", True),
            ("qwen3.5", "thinking", False),
            ("gemma4", "thinking", True),
        ],
        [("toy", "thinking", False)],
    ),
)
def test_each_of_20_turns_evaluates_little_more_than_its_new_text(
    stateful, name, template, stateless
):
    source = {"thinking": THINKING, "plain": PLAIN, "kept": None}[template]
    llm = stateful(name, context=4096, slots=1, snapshot_memory=None, chat_template=source)
    encode = llm.engine.inputs.template.encode
    # Digits never merge, so a reply's text gives its tokens back.
    options = {"max_tokens": 70, "seed": 1, "regex": "[0-9]{80}"}
    chat, before, reply_length = llm.chat(system_prompt="Be brief.", **options), 0, 0
    for turn in range(20):
        text = f"this is turn {turn}, and it has some length"
        if stateless:
            chat.messages.append({"role": "user", "content": text})
            [reply] = llm.generate([encode(chat.messages)], **options)
            chat.messages.append({"role": "assistant", "content": reply.text})
        else:
            reply = chat.send(text)
        new = reply.prompt_tokens - before + (reply_length if source else 0)
        assert reply.timings["prompt_n"] <= new + 64
        before = len(encode(chat.messages, add_generation_prompt=False))
        reply_length = len(reply.tokens)
    prompt = encode(chat.messages[:-1])
    chat.undo()
    assert chat.send("something else").timings["prompt_n"] <= 2 * new + 64
    llm.engine.evict()
    assert outcome(llm.generate([prompt], **options)[0]) == outcome(reply)


@pytest.mark.sweep
def test_a_burst_that_ran_past_a_stop_string_returns_to_a_snapshot_near_it(stateful, cold):
    llm, prompt = stateful(bursts=True), PROMPT[:9]
    [whole] = stateful().generate(prompt, max_tokens=150, **OPTIONS)
    for start in range(130, 136):
        llm.engine.evict()
        stop = whole.text[start : start + 5]
        [cut] = llm.generate(prompt, max_tokens=150, stop=stop, **OPTIONS)
        longer = [*prompt, *cut.tokens[:-5], 7]
        [result] = llm.generate(longer, max_tokens=3, **OPTIONS)
        assert len(cut.tokens) > 70 and result.timings["prompt_n"] <= 64
        assert outcome(result) == cold(longer, max_tokens=3, **OPTIONS)


def test_a_context_shift_gives_the_bits_of_the_shortened_text(stateful):
    llm, prompt = stateful(), random_tokens(300)
    [out] = llm.generate(prompt, max_tokens=4, context_shift=True, keep=20, **OPTIONS)
    assert stateful().score([(prompt[:20] + prompt[138:], out.tokens)])[0].logprobs == out.logprobs
    with pytest.raises(jaxllm.InputError, match="recurrent state, so its context cannot"):
        llm.generate([5], group_factor=2)


def test_a_file_holds_the_state_at_its_end_and_before(stateful, cold, tmp_path):
    cache = jaxllm.PromptCache(tmp_path / "cache", save_all=True)
    [first] = stateful().generate(PROMPT, max_tokens=3, prompt_cache=cache, **OPTIONS)
    [rest] = stateful().generate(None, max_tokens=3, prompt_cache=cache)
    assert first.logprobs + rest.logprobs == cold(PROMPT, max_tokens=6, **OPTIONS)[1]
    assert rest.cached_tokens == 152

    path = tmp_path / "prompt"
    stateful().generate(PROMPT, max_tokens=0, prompt_cache=path)
    cases = {150: [*PROMPT, 9], 149: PROMPT, 117: [*PROMPT[:140], 9], 0: PROMPT[:50]}
    for cached, prompt in cases.items():
        cache = jaxllm.PromptCache(path, read_only=True)
        [out] = stateful().generate(prompt, max_tokens=3, prompt_cache=cache, **OPTIONS)
        assert (out.cached_tokens, outcome(out)) == (cached, cold(prompt, max_tokens=3, **OPTIONS))


@pytest.mark.parametrize("context_shift", [False, True])
def test_a_saved_conversation_goes_on_from_its_state(stateful, tmp_path, context_shift):
    chat = stateful(chat_template=THINKING).chat(max_tokens=5, context_shift=context_shift, seed=1)
    for turn in range(3):
        chat.send(f"turn {turn}")
    chat.save(tmp_path / "chat")
    loaded = stateful(chat_template=THINKING).chat(max_tokens=5)
    loaded.load(tmp_path / "chat")
    reply = loaded.send("and now")
    assert outcome(reply) == outcome(chat.send("and now")) and reply.cached_tokens > 50


def test_a_file_of_version_2_opens_and_is_used(stateful, cold):
    """It has given back its first window cells. Never write it again."""
    snapshot = prompt_cache.read(VERSION_2).snapshot
    assert [x.shape for x in snapshot.pools] == 2 * [(76, 2, 16), (140, 2, 32)]
    assert max(snapshot.states) == 140
    cache, prompt = jaxllm.PromptCache(VERSION_2, read_only=True), PROMPT[:145]
    [out] = stateful().generate(prompt, max_tokens=3, prompt_cache=cache, **OPTIONS)
    assert (out.cached_tokens, outcome(out)) == (140, cold(prompt, max_tokens=3, **OPTIONS))


@pytest.mark.parametrize("length", [-5, 0, 141])
def test_a_state_from_outside_the_text_is_refused(tmp_path, length):
    state = prompt_cache.read(VERSION_2)
    snapshot = state.snapshot._replace(states={length: state.snapshot.states[140]})
    prompt_cache.write(tmp_path / "cache", replace(state, snapshot=snapshot))
    with pytest.raises(jaxllm.errors.CacheFileError, match="outside its text"):
        prompt_cache.read(tmp_path / "cache")


@pytest.mark.sweep
def test_a_shift_that_returns_to_the_prompts_end_leaves_its_file_alone(stateful, tmp_path):
    options = {"context_shift": True, "keep": 4, "discard": 0.5, "max_tokens": 120, **OPTIONS}
    prompt = PROMPT[:142]  # The shift goes on from token 126, and a step takes 16.
    stateful(batch_size=16).generate(prompt, prompt_cache=tmp_path / "cache", **options)
    assert prompt_cache.read(tmp_path / "cache").snapshot.tokens.tolist() == prompt


def test_snapshots_stay_within_their_memory(stateful, load):
    config = stateful().model.config
    capacity = Capacity.choose(config, 256, 8, None, None)
    assert capacity.with_snapshots([config], 0).rows == 16
    assert capacity.with_snapshots([config] * 10, 1).snapshots == 10**6 // (10 * 2 * 48 * 4)
    with pytest.raises(jaxllm.InputError, match="no recurrent state"):
        load(snapshot_memory=5)
