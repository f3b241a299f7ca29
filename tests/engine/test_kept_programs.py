"""A kept program runs without being traced, and never in place of another."""

import dataclasses
import functools
import json
import math
import os
import subprocess
import sys
import threading
import time
import zlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.engine.runner.programs import Program, keeper, prepare
from jaxllm.files import compilation_cache, program_keys
from jaxllm.files.preloading import Preloader
from jaxllm.files.program_keys import keys_of
from jaxllm.files.store import Store
from jaxllm.kv.paged import PagedCache
from jaxllm.models.layers import mlp
from jaxllm.sampling.transforms import traced

if not (executables := keeper()):
    pytest.skip("programs are not kept with this JAX, or on these devices", allow_module_level=True)

GENERATE = """
import json, sys, jax, jaxllm
lowered = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, fun_name="": lowered.extend([fun_name] * ("to_mlir" in event))
)
llm = jaxllm.load(sys.argv[1], context=64)
with llm.stream([5, 6, 7], max_tokens=20, seed=1, ignore_eos=True) as stream:
    done = stream.completion()
print(json.dumps([done.tokens, done.logprobs, lowered]))
"""


@pytest.fixture(autouse=True)
def lowered(monkeypatch, tmp_path):
    """Grows by one for each program that had to be traced. The folder of entries starts empty."""
    keys, original, patched = [], executables._compile_and_keep, threading.Event()
    monkeypatch.setattr(executables, "_compile_and_keep", lambda *x: keys.append(x) or original(*x))
    monkeypatch.setattr(executables, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(program_keys, "IMPORTED_AT", math.inf)
    for module in executables, program_keys:  # Other tests may have patched the package.
        monkeypatch.setattr(module, "was_patched", patched)
    return keys


def run_afresh(rows=3):
    """As another process would: JAX keeps nothing in memory for a new copy of the function."""
    function = type(own := PagedCache.listing)(own.__code__, own.__globals__)
    function.__qualname__ = own.__qualname__
    pos, cells = (jnp.zeros((rows, 4), jnp.int32) + n for n in (0, 1))
    cache, address = PagedCache((), (), (), pos, cells, None), pos.unsafe_buffer_pointer()
    entries = np.array([[2], [7], [9], [0]], np.int32)
    result = Program(function, donate_argnums=0)(cache, np.array([1], np.int32), entries)
    assert type(result) is PagedCache and result.window_cells is None
    assert (result.pos.sum(), result.pos[1, 2], result.cells[1, 2]) == (7, 7, 9)
    assert pos.is_deleted() and result.pos.unsafe_buffer_pointer() == address


def test_a_kept_program_is_not_traced_and_still_works_in_place(lowered):
    run_afresh(), run_afresh()
    assert len(lowered) == 1
    run_afresh(rows=2)
    assert len(lowered) == 2
    with jax.default_matmul_precision("highest"):
        run_afresh()
    assert len(lowered) == 3


@pytest.mark.parametrize("damage", ["cut", "flipped", "without its executable"])
def test_a_damaged_entry_is_made_again(lowered, tmp_path, damage):
    run_afresh()
    [path], [(key, _)] = (tmp_path / "programs").iterdir(), lowered
    data, store = path.read_bytes(), executables._store(tmp_path)
    if damage == "without its executable":
        store.put(key, json.dumps(json.loads(store.get(key)) | {"name": "gone"}).encode())
    else:
        path.write_bytes(data[:-9] if damage == "cut" else data.replace(b"[3, 4]", b"[4, 3]"))
    run_afresh(), run_afresh()
    assert len(lowered) == 2


def test_every_setting_of_a_model_is_in_the_key(llm):
    model, replace = llm.model, dataclasses.replace
    *layers, last = model.config.layers
    windowed = replace(last, mixer=replace(last.mixer, window=8))
    models = [
        model,
        model.replace(config=replace(model.config, norm_eps=1.5e-3)),
        model.replace(config=replace(model.config, layers=(*layers, windowed))),
        model.replace(kernels=replace(model.kernels, page_size=3)),
        model.replace(cache_type="bf16"),
    ]
    keys = keys_of([jax.tree.structure(each) for each in models])
    assert all(keys) and len(set(keys)) == len(models)


def test_a_callers_own_code_has_no_key(llm, monkeypatch):
    class Own(type(llm.model.kernels)):
        pass

    trees = [
        llm.model.with_edits({"layers.0.residual": lambda x: x + 1}),
        llm.model.replace(kernels=Own()),
        traced(lambda logits, _: logits + 1, 8, 8),
    ]
    assert keys_of([*map(jax.tree.structure, trees), run_afresh, 1])[:-1] == [None] * 4
    assert keys_of([1]) != [None]
    wrappers = (lambda x: x), jax.jit, functools.partial, staticmethod, property, mock.Mock
    for replacement in [*(wrap(lambda *_: None) for wrap in wrappers), Own]:
        monkeypatch.setattr(mlp.Mlp, "apply", replacement)
        assert keys_of([1]) == [None]


def test_a_process_that_has_run_a_patch_keeps_no_more_but_still_finds_programs(lowered):
    run_afresh()
    with mock.patch.object(mlp.Mlp, "apply"):
        run_afresh()
    run_afresh(), run_afresh(rows=2), run_afresh(rows=2)
    assert len(lowered) == 4


def test_a_program_runs_eagerly_where_jit_is_disabled():
    program = Program(lambda x: int(x) + 1)
    with jax.disable_jit():
        prepare([program.call(jnp.int32(2))])
        assert program(jnp.int32(2)) == 3


def test_the_key_follows_the_source_and_the_flags(monkeypatch, tmp_path):
    def key(source, folder):
        (path := tmp_path / folder).write_text(source)
        monkeypatch.setattr(program_keys, "_source_files", lambda: (path,))
        return keys_of([1])[0]

    first = key("x = 1", "a")
    assert first == key("x = 1", "b") != key("x = 2", "c")
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    assert key("x = 1", "a") not in (first, None)
    monkeypatch.setattr(program_keys, "IMPORTED_AT", time.time() - 60)
    assert key("x = 1", "a") is None  # It was written after this process had read it.


def test_a_process_preloads_what_the_last_one_like_it_began_with(tmp_path):
    def process(label, *names):
        """Gives those that were read on another thread."""
        preloader = Preloader(lambda name: (name, threading.get_ident()))
        preloader.begin(Store(tmp_path, 1e6), label)
        taken = [preloader.take(name) for name in names]
        for name in names:
            preloader.note_use(name)
        assert [name for name, _ in taken] == list(names)
        return [name for name, thread in taken if thread != threading.get_ident()]

    assert process("one", "a", "b") == process("another", "a") == []
    assert process("one", "a", "c", "b") == ["a", "b"]
    assert process("one", "a", "c", "b") == ["a", "c", "b"]


def test_a_sound_executable_of_another_environments_codec_stays(tmp_path):
    zstandard = pytest.importorskip("zstandard")
    for name, compress in {"zlib": zlib.compress, "zstd": zstandard.compress}.items():
        (tmp_path / name).write_bytes(compress(b"machine code"))
    (tmp_path / "zeros").write_bytes(bytes(20))
    compilation_cache.drop_damaged_entries(tmp_path, {x.name: x.stat() for x in tmp_path.iterdir()})
    assert sorted(x.name for x in tmp_path.glob("z*")) == ["zlib", "zstd"]


def test_the_executables_that_were_read_longest_ago_make_room(monkeypatch, tmp_path):
    for name, read in {"a": 30, "b": 10, "c": 20}.items():
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (read, 0))
    monkeypatch.setattr(compilation_cache, "_LIMIT", 250)
    compilation_cache.drop_oldest_entries(tmp_path, {x.name: x.stat() for x in tmp_path.iterdir()})
    assert sorted(x.name for x in tmp_path.iterdir()) == ["a", "c"]


@pytest.mark.sweep
def test_a_second_process_traces_no_step_and_gives_the_same_bits(tiny, tmp_path):
    def run():
        command = [sys.executable, "-c", GENERATE, tiny()]
        return json.loads(subprocess.check_output(command, env=os.environ | environment))

    shared = jax.config.values["jax_compilation_cache_dir"]
    environment = {"XDG_CACHE_HOME": str(tmp_path), "JAX_COMPILATION_CACHE_DIR": shared}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    (*first, traced_first), (*second, traced_second) = run(), run()
    assert first == second
    allocations = {"jit(_unwritten)", "jit(convert_element_type)", "jit(broadcast_in_dim)"}
    assert "jit(paged_step)" in traced_first and set(traced_second) <= allocations
