"""Cells that have left a window are given back, and context that is not used costs nothing."""

import mmap
import re
import sys

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm import kernels
from jaxllm.engine.capacity import Capacity
from jaxllm.engine.runner import cache as device_cache
from jaxllm.engine.runner.step import paged_step
from jaxllm.engine.scheduler.idle import IdleRows
from jaxllm.engine.scheduler.lookahead import Lookahead
from jaxllm.engine.scheduler.reuse import Reuse
from jaxllm.engine.scheduler.scheduler import Scheduler
from jaxllm.engine.scheduler.table import Table
from jaxllm.engine.scheduler.window import Window
from jaxllm.models import sharding
from jaxllm.models.families import model_config
from tests.engine.test_scheduler import drain, submit
from tests.support import outcome, random_tokens

DEPTH = 16_384
OPTIONS = {"seed": 1, "ignore_eos": True}
# Layers, KV heads, head size and window. Every sixth layer sees the whole row.
GEMMA_3 = {"1b": (26, 1, 256, 512), "4b": (34, 4, 256, 1024), "27b": (62, 16, 128, 1024)}


def gemma(layers, kv_heads, head_dim, window, **more):
    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 64, "head_dim": head_dim}
    heads = {"num_attention_heads": kv_heads, "num_key_value_heads": kv_heads}
    depth = {"num_hidden_layers": layers, "sliding_window": window, "sliding_window_pattern": 6}
    return model_config({"model_type": "gemma3_text", **sizes, **heads, **depth, **more})


@pytest.mark.parametrize("shape", GEMMA_3)
def test_at_depth_a_gemma_shaped_cache_takes_little_more_than_its_layers_need(shape):
    """The real scheduler with no model, and the bytes of the cache that it ends up with."""
    _, kv_heads, head_dim, size = GEMMA_3[shape]
    config, chosen, window = gemma(*GEMMA_3[shape]), kernels.choose("cpu"), Window(size, 64)
    capacity = Capacity.choose(config, DEPTH, 1, None, None).with_snapshots([config], None)
    first, *larger = capacity.window_cells(config, window)
    table = Table(capacity.rows, DEPTH, capacity.cells, window_cells=first)
    s = Scheduler(Reuse(IdleRows(table, larger), window), 1, 256, 64, Lookahead(0, 8))
    submit(s, range(DEPTH - 300))
    assert drain(s, DEPTH)[1] == DEPTH

    taken = capacity.cache_bytes(config, chosen, "f16", table.pools[1].size)
    taken -= sharding.bytes_on_each_device(
        sharding.abstract_model(config, chosen, "bf16", DEPTH).ropes
    )
    needed = sum(4 * kv_heads * head_dim * (reach or DEPTH) for reach in config.cell_windows)
    assert needed < taken <= 1.3 * needed


@pytest.mark.sweep
def test_at_depth_a_small_window_pool_gives_the_bits_of_a_whole_one(tiny):
    folder = tiny("gemma3", layers=6, sliding_window=512, sliding_window_pattern=6)
    small, whole = (jaxllm.load(folder, context=DEPTH, slots=1) for _ in range(2))
    whole.engine.inputs.window = None
    prompt = random_tokens(DEPTH - 8)
    [ours], [theirs] = (llm.generate(prompt, **OPTIONS) for llm in (small, whole))
    assert outcome(ours) == outcome(theirs)
    with small.engine.paused() as core:
        # A pool is reserved whole, and takes memory only as far as it has been written.
        written = [np.flatnonzero(np.any(x, axis=(1, 2)))[-1] + 1 for x in core.cache().kv.keys]
        assert sum(written) <= 1.3 * (5 * 512 + DEPTH)


@pytest.mark.sweep
def test_a_file_serves_any_prefix_and_a_chat_moves_cells_from_outside_the_window(
    stateful, tmp_path
):
    prompt, path = random_tokens(1000), tmp_path / "cache"
    small, whole = (stateful("gemma3", context=1024, slots=1) for _ in range(2))
    whole.engine.inputs.window = None
    small.generate(prompt, max_tokens=0, prompt_cache=path)
    small.engine.evict()
    [out] = small.generate(prompt[:300], max_tokens=4, prompt_cache=path, **OPTIONS)
    assert out.cached_tokens == 299
    assert outcome(out) == outcome(*whole.generate(prompt[:300], max_tokens=4, **OPTIONS))

    chats = [llm.chat(context_shift=True, max_tokens=9, **OPTIONS) for llm in (small, whole)]
    for turn in range(12):
        ours, theirs = (chat.send(f"{turn} " * 40) for chat in chats)
        assert outcome(ours) == outcome(theirs)
    assert len(chats[0].messages) < 24


def resident_bytes(array):
    first, pages = array.unsafe_buffer_pointer() // mmap.PAGESIZE, array.nbytes // mmap.PAGESIZE
    present = np.fromfile("/proc/self/pagemap", np.uint64, pages, offset=8 * first) >> np.uint64(63)
    return int(present.sum()) * mmap.PAGESIZE


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's page map")
def test_context_that_is_not_used_is_not_resident(stateful, load):
    llm = stateful(context=1 << 18)
    llm.generate(random_tokens(2), max_tokens=0)
    llm.generate(random_tokens(3), max_tokens=0)
    with llm.engine.paused() as core:
        kv, samplers = core.cache().kv, core.runner.samplers.states
    [ropes] = load(context=1 << 18).model.ropes
    idle_states = stateful().model.paged_cache(1 << 16, "f16", 1).states
    for array in kv.keys[1], kv.values[1], kv.cells, kv.pos, kv.window_cells, ropes, *idle_states:
        assert resident_bytes(array) <= array.nbytes / 4  # with room for huge pages
    assert resident_bytes(kv.cells) and samplers.history.shape[1] == 1024


def large_results(compiled, size):
    """The operations that make an array with this many rows or columns, other than in place."""
    made = re.findall(rf"= \w+\[(?:\d+,)*{size}[,\]]\S* ([\w-]+)\(", compiled.as_text())
    assert "parameter" in made, "the compiler no longer prints shapes as expected"
    in_place = {"scatter", "dynamic-update-slice", "select", "fusion", "custom-call"}
    return set(made) - in_place - {"parameter", "constant", "get-tuple-element", "bitcast"}


def test_a_step_and_a_snapshot_cost_the_same_whatever_the_context_pool_and_rows(stateful):
    config, chosen = stateful().model.config, kernels.choose("cpu")

    def costs(size):
        model = sharding.abstract_model(config, chosen, "bf16", size)
        cache = sharding.abstract_paged_cache(model, size, "f16", size, size)
        one, entries = np.zeros(1, np.int32), np.zeros((4, 1), np.int32)
        step = jax.jit(paged_step, donate_argnames="cache")
        programs = [
            step.lower(model, cache, jaxllm.Batch(one, one, one), entries).compile(),
            device_cache._fork.call(cache.states, 0, 1).lower().compile(),
        ]
        assert not any(large_results(x, size) for x in programs)
        return [
            (x.cost_analysis()["flops"], x.memory_analysis().temp_size_in_bytes) for x in programs
        ]

    assert costs(1001) == costs(30_001)


@pytest.mark.sweep
def test_a_sampler_remembers_the_whole_context_once_a_request_looks_far_back(load):
    llm, prompt = load(context=1200), [7, 8] + [9] * 1100
    options = {"max_tokens": 1, "temperature": 0, "logit_bias": {7: 100}, "presence_penalty": 200}
    for last_n, penalized in (1024, False), (-1, True), (64, False), (1102, True):
        assert (llm.generate(prompt, repeat_last_n=last_n, **options)[0].tokens != [7]) == penalized


def test_newer_families_have_a_longer_default_context():
    def context(**settings):
        config = gemma(1, 1, 16, 8, max_position_embeddings=100_000, **settings)
        return Capacity.choose(config, None, 1, None, None).context

    assert (context(), context(model_type="olmo2")) == (8192, 32_768)
