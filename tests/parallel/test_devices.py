"""Several devices give the bits of one."""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxllm
from jaxllm.engine.engine import Engine
from jaxllm.engine.prompts import for_prompts
from jaxllm.kv.snapshot import CellLayout, Snapshot
from jaxllm.models import sharding
from tests.parallel import jobs
from tests.support import random_tokens


def logits_and_shares(folder, devices, arguments):
    llm = jaxllm.load(folder, context=64, progress=False, tensor_parallel=devices, **arguments)
    model, tokens = llm.model, np.int32(random_tokens(16))
    cache = model.new_cache()
    # Fully optimized, unlike the rest of this process, since fusing is what could change bits.
    optimized = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
    prefill = jax.jit(partial(jaxllm.prefill, all_logits=True), compiler_options=optimized)
    cache, out = prefill(model, cache, tokens)
    held = [
        max(shard.data.size for shard in array.addressable_shards)
        for array in (model.embedding.weight.planes["low"], cache.keys[0])
    ]
    return np.asarray(out.logits).tobytes(), llm.fingerprint, held


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("mixtral", {"quantize": "q4_0"}),
        pytest.param(
            "llama-tied-biased", {"backend": "xla", "quantize": "q8_0"}, marks=pytest.mark.sweep
        ),
    ],
)
def test_one_two_and_four_devices_give_the_same_bits(on_four_devices, tiny, name, arguments):
    folder = tiny(name, layers=1)
    one, two, four = (on_four_devices(logits_and_shares, folder, n, arguments) for n in (1, 2, 4))
    assert np.isfinite(np.frombuffer(one[0], np.float32)).all()
    assert one[:2] == two[:2] == four[:2]
    weights, cells = zip(one[2], two[2], four[2], strict=True)
    assert weights[0] > weights[1] > weights[2]
    assert cells == (cells[0], cells[0] // 2, cells[0] // 2)  # there are two KV heads


def drafted_through_a_file(folder, draft, path):
    llm = jobs.load(folder, tensor_parallel=2, draft=draft, draft_min=2, draft_max=2)
    prompt = jobs.PROMPTS[-1] + jobs.PROMPTS[0]
    [out] = llm.generate(prompt, seed=3, prompt_cache=path, **jobs.SAMPLED)
    return jobs.outcome(out), out.cached_tokens, out.timings["draft_n"]


@pytest.mark.sweep
def test_a_mesh_drafts_and_shares_prompt_caches(on_four_devices, tiny, load, tmp_path):
    path, first, prompt = tmp_path / "cache", jobs.PROMPTS[-1], jobs.PROMPTS[-1] + jobs.PROMPTS[0]
    load().generate(first, max_tokens=0, prompt_cache=path)
    draft = tiny(layers=1, num_key_value_heads=1)  # so its mesh has another shape
    result, cached, drafted = on_four_devices(drafted_through_a_file, tiny(), draft, path)
    assert [result] == jobs.generate(load(), [prompt])
    assert cached == len(first) and drafted

    [again] = load().generate(prompt, seed=3, prompt_cache=path, **jobs.SAMPLED)
    assert (jobs.outcome(again), again.cached_tokens) == (result, len(prompt) - 1)


def with_two_replicas_of_two(folder):
    llm = jobs.load(folder, tensor_parallel=2, data_parallel=2)
    results, places = jobs.generate(llm), []
    for engine in llm.engine.engines.values():
        with engine.paused() as (_, runner):
            arrays = jax.tree.leaves((runner.model, runner.cache.kv, runner.samplers.states))
            used = {device.id for array in arrays for device in array.devices()}
        places.append((used, engine.stats().used > 0))

    abandoned, submit = [], Engine.submit
    requests = for_prompts(llm.engine.inputs, dict(enumerate(jobs.PROMPTS * 50)), jobs.SAMPLED)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "submit", lambda *x: abandoned.extend(made := submit(*x)) or made)
        running = llm.engine.run(requests)
        next(running)
        running.close()
    return results, places, {each.finish_reason for each in abandoned}, jobs.generate(llm)


def test_replicas_share_the_prompts_and_keep_their_order(on_four_devices, tiny, load):
    results, places, reasons, afterwards = on_four_devices(with_two_replicas_of_two, tiny())
    assert results == afterwards == jobs.generate(load())
    assert places == [({0, 1}, True), ({2, 3}, True)]
    assert reasons == {"length", "cancelled"}


def abstract_and_real(folder):
    model = jaxllm.load(folder, context=64, progress=False, tensor_parallel=4).model
    abstract = sharding.abstract_model(model.config, model.kernels, "f32", 64)
    abstract = abstract.replace(cache_type=model.cache_type)
    both = (abstract, sharding.abstract_cache(abstract, 3)), (model, model.new_cache(3))
    return [
        (
            str(jax.tree.structure(x)),
            [repr((a.shape, a.dtype, a.sharding)) for a in jax.tree.leaves(x)],
        )
        for x in both
    ]


def test_an_abstract_model_is_laid_out_as_the_real_one(on_four_devices, tiny):
    abstract, real = on_four_devices(abstract_and_real, tiny("mixtral", layers=1))
    assert abstract == real


@given(st.sampled_from([1, 2, 4]), st.sampled_from([1, 2, 4]), st.integers(0, 3), st.integers(0, 3))
def test_cells_move_between_layouts_with_padding(groups, others, padding, count):
    def laid_out(groups):
        parts = np.split(np.arange(1, 2 * count * 8 + 1).reshape(2, count, 8), groups, axis=-1)
        contents = np.stack([np.pad(x, [(0, 0), (0, 0), (0, padding)]) for x in parts], axis=2)
        return contents, 2 * [CellLayout(8, groups, contents.shape[2:])]

    (contents, old), (wanted, new) = laid_out(groups), laid_out(others)
    rows = np.arange(count), np.arange(count), count, np.ones(count, bool)
    moved = np.stack(Snapshot(tuple(contents), *rows, {}).regrouped(old, new).pools)
    assert (moved.shape, moved.dtype) == (wanted.shape, wanted.dtype)
    assert moved.tolist() == wanted.tolist()
