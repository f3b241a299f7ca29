"""Once a reply has begun, nothing is compiled or loaded for it."""

import contextlib
import functools

import jax
import pytest

import jaxllm
from jaxllm.engine.runner import programs
from jaxllm.server.warm_up import warm_up
from tests.families.test_mtp import add_head
from tests.support import random_tokens, set_burst

sweep = functools.partial(pytest.param, marks=pytest.mark.sweep)


@pytest.fixture
def made(monkeypatch):
    """The name of each program that is made ready, by an engine that starts with none."""
    names, fill = [], programs._fill

    def hear(event, _, fun_name=""):
        names.extend([fun_name] * ("backend_compile" in event))

    def noting(calls):
        names.extend(call.program.description[0].__name__ for call in calls.values())
        fill(calls)

    monkeypatch.setattr(programs, "_slot", functools.cache(programs._Slot))
    monkeypatch.setattr(programs, "_fill", noting)
    jax.monitoring.register_event_duration_secs_listener(hear)
    yield names
    jax.monitoring.unregister_event_duration_listener(hear)


def assert_no_pause(made, llm, *lengths, prompt=None, **options):
    with contextlib.ExitStack() as stack:
        options |= {"seed": 1, "ignore_eos": "regex" not in options}
        streams = [
            stack.enter_context(llm.stream(prompt or random_tokens(3, n), max_tokens=n, **options))
            for n in lengths
        ]
        for stream in streams:
            next(stream)
        assert "paged_step" in made
        made.clear()
        assert [len(stream.completion().tokens) for stream in streams] == list(lengths)
    assert made == []


@pytest.mark.parametrize(
    "options",
    [{}, sweep({"top_logprobs": 2}), sweep({"regex": "[a-z ]{999}"}), sweep({"repeat_last_n": -1})],
    ids=str,
)
def test_a_reply_that_ends_with_a_single_round(made, load, options):
    llm = load()
    set_burst(llm.engine, 4)
    assert_no_pause(made, llm, 1 + 2 * 4 + 1, **options)


@pytest.mark.sweep
def test_where_programs_are_not_kept_jit_finds_them_compiled(made, load, monkeypatch):
    monkeypatch.setattr(programs, "keeper", lambda: None)
    jax.clear_caches()
    assert_no_pause(made, load(), 80, context_shift=True)


def test_a_reply_that_shifts_its_context(made, load):
    assert_no_pause(made, load(), 80, context_shift=True)


@pytest.mark.sweep
def test_replies_that_end_one_by_one_and_are_preempted(made, load):
    llm = load(cells=64)
    assert_no_pause(made, llm, 30, 40, 50)
    assert llm.engine.stats().preemptions


@pytest.mark.sweep
def test_after_a_servers_warm_up_no_arrival_pauses_a_reply(made, load):
    llm = load(cells=64)
    warm_up(llm.engine, lambda: False)
    made.clear()
    with contextlib.ExitStack() as stack:
        streams = []
        for n in (1, 30, 3, 9, 2, 20):
            options = {"max_tokens": 30, "ignore_eos": True, "top_logprobs": n % 2}
            streams.append(stack.enter_context(llm.stream(random_tokens(n, n), **options)))
            next(streams[-1])
        assert all(len(stream.completion().tokens) == 30 for stream in streams)
    assert made == []


@pytest.mark.sweep
@pytest.mark.parametrize("drafts", ["ngram", "model"])
def test_a_reply_with_drafts(made, load, tiny, drafts):
    llm = load(**{"draft_ngram": True} if drafts == "ngram" else {"draft": tiny()}, draft_min=2)
    assert_no_pause(made, llm, 40, prompt=[5, 6, 7] * 4, temperature=0)


@pytest.mark.sweep
def test_a_reply_with_drafts_from_the_models_own_head(made, tiny, tmp_path):
    add_head(tiny("qwen3.5"), tmp_path / "model")
    settings = {"context": 64, "snapshot_memory": 0, "batch_size": 16}
    llm = jaxllm.load(tmp_path / "model", draft_mtp=True, draft_min=2, draft_max=2, **settings)
    set_burst(llm.engine, 0)
    assert_no_pause(made, llm, 20)


@pytest.mark.sweep
def test_a_reply_with_snapshots_and_a_window_pool_that_grows(made, stateful, tmp_path):
    llm = stateful(slots=1, batch_size=16, context=512)
    with llm.engine.paused() as core:
        pool, before = core.scheduler.table.pools[1], core.scheduler.table.pools[1].size
    saving = jaxllm.PromptCache(tmp_path / "cache", save_all=True)  # which keeps every cell
    assert_no_pause(made, llm, 300, prompt_cache=saving)
    assert pool.size > before
