"""The engine's boundary, called as its clients call it."""

import signal
from dataclasses import replace

import jax
import pytest

import jaxllm
from jaxllm import kernels, loading
from jaxllm.engine.parallel.replicas import Replicas
from jaxllm.engine.runner.cache import DeviceCache
from jaxllm.engine.scheduler.admission import Admission
from jaxllm.options import Options
from tests.support import outcome, random_tokens, set_burst

OPTIONS = {"seed": 1, "max_tokens": 6, "ignore_eos": True}


def request_for(engine, prompt):
    return engine.inputs.request(prompt, Options.parse(OPTIONS))


def test_submit_step_cancel_and_stats(load, alone):
    engine, prompts = load().engine, [[4 + index, 5, 6] for index in range(10)]
    set_burst(engine, 0)
    first, failed, *others = engine.submit(request_for(engine, prompt) for prompt in prompts)
    engine.step()
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.used, len(first.chunks)) == (8, 2, 8 * 3, 1)

    engine.cancel(others, evict=True)
    engine.cancel([failed], jaxllm.InputError("enough"))
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.used) == (1, 0, 2 * 3)
    assert {output.finish_reason for output in others} == {"cancelled"}
    assert failed.completion().error == "enough"
    assert outcome(engine.wait(first).completion()) == outcome(alone(prompts[0], **OPTIONS))


def test_what_one_engine_saves_another_restores_and_the_request_stays_as_it_was(load, alone):
    first, second, prompt = load().engine, load().engine, random_tokens(12)
    [output] = first.run([replace(request_for(first, prompt), save_prompt=True)])
    state = first.save(output)
    assert state.tokens == tuple(prompt) and first.save(output) is None

    request = second.restore(request_for(second, prompt), state)
    for output in second.run([request, request]):
        assert output.cached == 11
        assert outcome(output.completion()) == outcome(alone(prompt, **OPTIONS))


def test_on_an_accelerator_the_pool_follows_the_free_memory(load, alone, monkeypatch):
    expected, backend = outcome(alone([5], **OPTIONS | {"max_tokens": 1})), kernels.choose()

    def with_free(size):
        monkeypatch.setattr(loading, "available_memory", lambda replicas: size)
        return load(backend=backend)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert with_free(10**6).engine.stats().cells == 64
    llm = with_free(10**12)
    assert llm.engine.stats().cells == 16 * 64
    assert outcome(llm.generate([5], **OPTIONS | {"max_tokens": 1})[0]) == expected
    assert load(backend=backend, cells=101).engine.stats().cells == 101


def test_ctrl_c_while_a_replica_is_allocated_leaves_no_request_behind(load):
    engine = load().engine

    def allocate(model):
        signal.raise_signal(signal.SIGINT)
        with engine.paused() as core:
            return core

    replicas = Replicas(engine.inputs, engine.weights, {0: allocate}, count=2)
    with pytest.raises(KeyboardInterrupt):
        list(replicas.run([request_for(engine, [5, 6])]))
    stats = replicas.stats()
    assert (stats.running, stats.waiting) == (0, 0)


@pytest.mark.parametrize(("owner", "name"), [(Admission, "_place"), (DeviceCache, "snapshot")])
def test_a_second_ctrl_c_ends_the_request_and_spares_the_engine(load, monkeypatch, owner, name):
    engine, original = load().engine, getattr(owner, name)

    def interrupted(*arguments):
        original(*arguments)
        raise KeyboardInterrupt

    [output] = engine.submit([replace(request_for(engine, [5, 6]), save_end=True)])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, interrupted)
        engine.step()
        engine.cancel([output])
    [later] = engine.submit([request_for(engine, [7, 8])])
    engine.cancel([later])
    assert output.finished and later.finish_reason == "cancelled"


@pytest.mark.parametrize("bad", [{"top_k": 0.5}, {"n": 0}, {"chat": 1}, {"logit_bias": {999: 1}}])
def test_an_error_in_one_of_several_prompts_still_names_its_option(llm, bad):
    with pytest.raises(jaxllm.InputError, match=r"^prompt 1: ") as caught:
        llm.generate([[5], {"prompt": [6], **bad}])
    assert [caught.value.field] == list(bad)
