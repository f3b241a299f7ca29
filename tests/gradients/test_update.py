"""`LLM.update`: new weights for an engine that is already running."""

import copy
import gc
import json
import logging
import pickle
import threading
import weakref

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm.engine import weights as engine_weights
from jaxllm.errors import CacheFileError, InputError
from tests.checkpoints.helpers import refused
from tests.support import moved, outcome, random_tokens, set_burst

PROMPT = random_tokens(12)
OPTIONS = {"max_tokens": 1, "seed": 0}


def reply(llm, **options):
    return llm.generate([PROMPT], **OPTIONS | options)[0]


@pytest.fixture
def hashed(monkeypatch):
    """Grows by one whenever an update's weights are hashed."""
    calls, digest_of = [], engine_weights.digest_of
    monkeypatch.setattr(engine_weights, "digest_of", lambda x: calls.append(1) or digest_of(x))
    return calls


def test_an_update_equals_loading_those_weights_and_can_be_taken_back(load, tiny):
    llm, config = load(), json.loads((tiny() / "config.json").read_text())
    before, old, new = reply(llm), llm.model.params(), moved(llm.model)
    llm.update(new)
    fresh = jaxllm.load(config, tensors=new, tokenizer=llm.tokenizer, context=64)
    after, expected = reply(llm), reply(fresh)
    assert outcome(after) == outcome(expected) != outcome(before) and after.cached_tokens == 0
    assert after.fingerprint == llm.fingerprint == fresh.fingerprint != before.fingerprint
    llm.update(old)
    assert outcome(reply(llm)) == outcome(before) and llm.fingerprint == before.fingerprint


def test_running_requests_finish_on_the_old_weights(load):
    llm, options = load(), {"max_tokens": 5, "seed": 0, "ignore_eos": True}
    set_burst(llm.engine, 0)
    expected = reply(llm, **options)
    started, unread = llm.stream(PROMPT, **options), llm.stream(PROMPT, **options)
    next(started)
    llm.update(moved(llm.model))
    for completion in started.completion(), unread.completion():
        assert outcome(completion) == outcome(expected)
        assert completion.fingerprint == expected.fingerprint != llm.fingerprint


@pytest.mark.parametrize("how", ["assigned", "in place"])
def test_no_way_of_changing_the_model_mixes_with_cached_cells(load, how):
    llm, updated = load(), load()
    before, new = reply(llm), moved(llm.model, patterns=["layers.0.key.*"])
    updated.update(new)
    if how == "assigned":
        llm.model = llm.model.with_params(new)
    else:
        llm.model.layers[0]["key"] = llm.model.with_params(new).layers[0]["key"]
    after = reply(llm)
    assert outcome(after) == outcome(reply(updated)) != outcome(before)
    assert after.fingerprint == updated.fingerprint != before.fingerprint


def test_a_layer_that_was_taken_from_the_model_stays_part_of_it(load):
    llm = load()
    layer, loaded = llm.model.layers[0], llm.fingerprint
    old, layer["key"] = layer["key"], layer["value"]
    swapped = llm.fingerprint
    for bad in layer["query"], np.zeros(3):
        layer["key"] = bad
        with refused("inside llm.model was undone", InputError):
            llm.update({})
        assert llm.fingerprint == swapped != loaded
    layer["key"] = old
    assert llm.fingerprint == loaded


def test_a_file_is_compared_with_the_model_as_it_has_been_edited(load, tmp_path):
    first, second = load(), load()
    for llm in first, second:
        llm.model.layers[0]["key"] = llm.model.layers[0]["value"]
    reply(first, prompt_cache=tmp_path / "cache")
    assert reply(second, prompt_cache=tmp_path / "cache").cached_tokens == len(PROMPT) - 1


@pytest.mark.sweep
def test_an_endless_stream_does_not_hold_up_an_update(load):
    llm = load()
    set_burst(llm.engine, 0)
    stream = llm.stream(PROMPT, seed=0, context_shift=True, ignore_eos=True)
    llm.update({})
    assert len([next(stream) for _ in range(llm.context)]) == 64
    with refused("an update of the weights ended", jaxllm.JaxllmError):
        list(stream)


def test_the_fingerprint_is_computed_once_and_only_if_it_is_read(load, hashed):
    llm = load()
    for seed in range(4):
        llm.update(moved(llm.model, seed))
        last = reply(llm)
    assert not hashed
    text = last.to_json()["fingerprint"]
    assert type(text) is str and text == llm.fingerprint and len(hashed) == 1
    assert pickle.loads(pickle.dumps(last)) == copy.deepcopy(last) == last


def test_a_result_that_an_older_release_pickled_has_every_field(load):
    new, old = reply(load()), object.__new__(jaxllm.Completion)
    names = list(vars(new))
    vars(old).update({name: getattr(new, name) for name in names[: names.index("error") + 1]})
    assert pickle.loads(pickle.dumps(old)).to_json() == new.to_json() | {"prompt_ids": []}


def test_results_that_are_kept_have_their_own_fingerprints_but_not_their_weights(load):
    llm, reader = load(), load()
    versions = [moved(llm.model, seed) for seed in range(3)]
    kept, arrays = [], []
    for weights in versions:
        llm.update(weights)
        kept.append(reply(llm))
        arrays.append(weakref.ref(llm.model.final_norm.weight))
    gc.collect()
    assert arrays[0]() is None
    for weights, completion in zip(versions, kept, strict=True):
        reader.update(weights)
        assert completion.fingerprint == reader.fingerprint


def test_a_second_update_compiles_nothing(load, caplog):
    llm = load()
    for seed in range(2):
        caplog.clear()
        weights = jax.device_put(moved(llm.model, seed))
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            with jax.transfer_guard("disallow"):
                llm.update(weights)
            reply(llm)
    assert "Compiling" not in caplog.text


def test_a_bad_update_changes_nothing(load):
    llm = load()
    before, model = reply(llm), llm.model
    swapped = model.layers[0] | {"key": model.layers[0]["query"]}
    for cause, update in {
        r"must have \(96, 64\)": {"layers.0.up.weight": np.zeros((64, 96), np.float32)},
        "must be a dict": None,
        "other settings": model.replace(cache_type="f32"),
        "context or devices": model.replace(ropes=(model.ropes[0] + 1,)),
        "layers.0.key.weight differs": model.replace(layers=(swapped, model.layers[1])),
    }.items():
        with refused(cause, InputError):
            llm.update(update)
    with refused("under jit", InputError):
        jax.eval_shape(llm.update, model.params())
    assert reply(llm).cached_tokens and llm.fingerprint == before.fingerprint


@pytest.mark.sweep
def test_named_adapters_run_on_the_new_weights(load, tmp_path):
    trainer = load()
    trainer.update(trainer.model.with_lora("*.query.*"))
    trainer.update({name: x + 0.1 for name, x in trainer.model.params("*.lora_up").items()})
    trainer.save_adapter(tmp_path)
    llm = load(lora={"mine": tmp_path})
    with refused("choose their adapters", InputError):
        llm.update(llm.model.with_lora())
    llm.update(moved(llm.model))
    trainer.update(llm.model.params())
    chosen, expected = reply(llm, lora="mine"), reply(trainer)
    assert (outcome(chosen), chosen.fingerprint) == (outcome(expected), expected.fingerprint)


def test_cells_that_were_saved_before_are_never_used_after(load, tmp_path):
    llm, path = load(), tmp_path / "cache"
    reply(llm, prompt_cache=path)
    [request] = jaxllm.engine.prompts.for_prompt(llm.engine.inputs, PROMPT, OPTIONS)
    restored = llm.engine.restore(request, jaxllm.files.prompt_cache.read(path))
    old = llm.model.params()
    llm.update(moved(llm.model))
    with refused("for another model", CacheFileError):
        reply(llm, prompt_cache=path)
    [late] = llm.engine.run([restored])  # as if another thread's update had just come between
    assert restored.evaluated and late.cached == 0
    llm.update(old)
    assert reply(llm, prompt_cache=path).cached_tokens == len(PROMPT) - 1


@pytest.mark.sweep
@pytest.mark.parametrize("context_shift", [False, True])
def test_a_conversation_goes_on_with_the_new_weights(load, context_shift):
    llm, other, options = load(), load(), OPTIONS | {"context_shift": context_shift}
    chat = llm.chat(**options)
    chat.send("Hi")
    for each in llm, other:
        each.update(moved(each.model))
    expected = other.chat(chat.messages, **options).send("So")
    assert outcome(chat.send("So")) == outcome(expected)


@pytest.mark.sweep
def test_requests_from_other_threads_each_see_one_set_of_weights(load):
    llm, done, seen = load(), threading.Event(), []
    versions, expected = [llm.model.params(), moved(llm.model)], {}
    for weights in versions:
        llm.update(weights)
        expected[llm.fingerprint] = outcome(reply(llm, max_tokens=4))

    def ask():
        while not done.is_set():
            seen.append(reply(llm, max_tokens=4))

    (thread := threading.Thread(target=ask)).start()
    for weights in versions * 10:
        llm.update(weights)
        reply(llm)
    done.set()
    thread.join()
    assert seen and all(outcome(x) == expected[x.fingerprint] for x in seen)


def check_updates(folder, settings, max_tokens=2):
    """Against a plain engine; and the loaded values give the loaded fingerprint again."""
    llm, plain = (jaxllm.load(folder, context=64, **x) for x in (settings, {}))
    prompts, options = [PROMPT, PROMPT[:5]], {"max_tokens": max_tokens, "seed": 0}
    before, loaded, old = llm.generate(prompts, **options), llm.fingerprint, llm.model.params()
    for each in llm, plain:
        each.update(moved(each.model))
    after, expected = (each.generate(prompts, **options) for each in (llm, plain))
    assert [*map(outcome, after)] == [*map(outcome, expected)] != [*map(outcome, before)]
    assert {x.fingerprint for x in after} == {plain.fingerprint} != {loaded}
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        llm.update(old)
    assert llm.fingerprint == loaded


@pytest.mark.sweep
def test_an_engine_with_a_draft_model_takes_updates(tiny):
    check_updates(tiny(), {"draft": tiny()}, max_tokens=6)


@pytest.mark.sweep
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_the_norms_of_a_quantized_model_can_change_and_come_back(load, backend):
    llm = load(quantize="q4_0", backend=backend)
    loaded, old = llm.fingerprint, llm.model.params()
    llm.update(moved(llm.model))
    changed = llm.fingerprint
    llm.update(old)
    assert llm.fingerprint == loaded != changed


@pytest.mark.sweep
def test_replicas_on_a_mesh_take_updates(tiny, on_four_devices):
    on_four_devices(check_updates, tiny(), {"tensor_parallel": 2, "data_parallel": 2})


@pytest.mark.sweep
def test_a_multi_token_head_shares_the_new_embedding(tiny, tmp_path):
    from tests.families.test_mtp import add_head

    add_head(tiny("qwen3.5"), tmp_path / "model")
    llm = jaxllm.load(tmp_path / "model", context=64, draft_mtp=True)
    llm.update(moved(llm.model, patterns=["embedding.*"]))
    with llm.engine.paused() as core:
        ours = core.runner._drafter._model.embedding.weight
    assert ours.planes["low"] is llm.model.embedding.weight.planes["low"]
    llm.save(tmp_path / "saved")  # with the head, which the model itself does not read
    assert jaxllm.checkpoints.open_checkpoint(tmp_path / "saved").mtp().nbytes
