"""From source to a launch: on a real card, or through the real launcher to a mock driver."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxllm.kernels import first_use
from jaxllm.kernels.cuda import compiler, driver, launch, trials
from jaxllm.kernels.first_use import normal
from scripts.checks.cuda import host
from tests.cuda.support import assert_cpu_bits, cuda, host_only, on_cpu
from tests.equality import assert_equal
from tests.kernel_support import Rows, product


def square(card, blocks=2, shared_bytes=16):
    x, out = normal(300), launch.Buffer((300,))
    kernel = "rows.cuh", "Elementwise<Function::identity>", (blocks,), 256
    arguments = {"x.values": x, "factor.values": x, "out": out, "size": 300}
    return launch.run(card, [launch.Launch(*kernel, arguments, shared_bytes)], [out])[0]


def test_a_kernel_gets_its_buffers_and_numbers():
    assert_equal(square(cuda().card), normal(300) ** 2)


def test_the_matrix_instructions_have_the_layouts_that_the_kernels_assume():
    assert_cpu_bits(lambda k: product(k, "q8_0", (32, 32), normal(16, 32), [0, 16]))
    kernels, x = cuda(fast=True), np.eye(64, dtype=np.float32)
    expected = first_use.random_weights("bf16", 32, 64).astype(np.float32).T
    assert_equal(product(kernels, "bf16", (32, 64), x, [0, 64]), expected)


def test_launches_run_in_a_graphs_loops_and_branches():
    assert_cpu_bits(lambda kernels: next(trials.loop(kernels, [1])))


@host_only
def test_what_the_driver_refuses_is_an_error():
    with pytest.raises(OSError, match=r"cuKernelSetAttribute gave CUDA_ERROR\w+ \(1\)"):
        square(host.card(89), shared_bytes=100 << 10)
    with pytest.raises(jax.errors.JaxRuntimeError, match="cuLaunchKernelEx gave CUDA error 1"):
        square(host.card(89), blocks=0).block_until_ready()


@host_only
def test_a_kernel_that_was_never_loaded_is_an_error(monkeypatch):
    card = host.card(90)
    monkeypatch.setattr(card, "load", lambda *_: 1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="has not loaded"):
        square(card).block_until_ready()


def test_the_launchers_structs_and_the_drivers_numbers_are_those_of_cuda_h():
    headers = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    if not (headers / "cuda.h").exists():
        pytest.skip("the CUDA toolkit's cuda.h is absent")
    fields = {"block": "blockDimX", "shared_bytes": "sharedMemBytes", "stream": "hStream"}
    fields |= {"attributes": "attrs", "attribute_count": "numAttrs"}
    facts = [f"offsetof(Config, {a}) == offsetof(CUlaunchConfig, {b})" for a, b in fields.items()]
    facts += [
        "sizeof(Attribute) == sizeof(CUlaunchAttribute)",
        "offsetof(Attribute, value) == offsetof(CUlaunchAttribute, value)",
        "kStartEarly.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION",
        *(f"CU_{name} == {number}" for name, number in driver.CONSTANTS.items()),
    ]
    source = '#include "launcher.cc"\n#include <cuda.h>\nusing namespace jaxllm;\n'
    source += "".join(f"static_assert({fact});\n" for fact in facts)
    folders = [f"-I{x}" for x in (compiler.SOURCES, headers, jax.ffi.include_dir())]
    command = ["c++", "-std=c++17", "-fsyntax-only", "-w", *folders, "-x", "c++", "-"]
    subprocess.run(command, input=source, text=True, check=True)


def test_compiled_code_is_kept_and_a_damaged_copy_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "_folder", lambda: tmp_path)
    built = []

    def fetch(recipe):
        return compiler.kept(recipe, lambda: built.append(recipe) or recipe.encode() * 9)

    assert (fetch("a"), fetch("a"), built) == (b"a" * 9, b"a" * 9, ["a"])
    [entry] = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert (fetch("a"), fetch("a"), fetch("b"), built) == (*[b"a" * 9] * 2, b"b" * 9, [*"aab"])


def quantized_product(kernels):
    return product(kernels, "q8_0", (32, 8192), normal(1, 8192), [0, 1])


def attention(kernels):
    return Rows(200, 4, 1, 32, 32, np.dtype("float16")).attend(kernels, [(0, 199)], 16)


@host_only
@pytest.mark.parametrize(
    ("header", "line", "compute"),
    [
        ("quantized.cuh", "sync_first(kThreads);  // the last step's", quantized_product),
        (
            "linear.cuh",
            "if (step >= Stages) shared.emptied[step % Stages].wait(",
            quantized_product,
        ),
        ("linear.cuh", "shared.filled[step % Stages].wait(", quantized_product),
        ("chain_attention.cuh", "__syncwarp();", attention),
    ],
)
def test_a_missing_barrier_shows_on_the_host(header, line, compute):
    names = "linear.cuh", "blocks.cuh", "quantized.cuh", "attention.cuh", "chain_attention.cuh"
    texts = {name: (compiler.SOURCES / name).read_text() for name in names}
    assert texts[header].count(line) == 1
    texts[header] = texts[header].replace(line, "//")

    def planted(source, architecture):
        for name in reversed(names):
            source = source.replace(f'#include "{name}"', texts[name])
        return host.host_image(source, architecture)

    sound = cuda(architecture=89)
    assert_cpu_bits(compute, sound)
    card = host.card(89, 6, planted)
    # The comment gives these kernels other keys than the sound ones have.
    card.load = lambda source, *more, load=card.load: load(f"{source}// {header} {line}", *more)
    try:
        result = compute(replace(sound, card=card))
    except jax.errors.JaxRuntimeError as error:
        assert "CUDA error 719" in str(error)  # the mock's word for a deadlock
    else:
        assert not np.array_equal(result, on_cpu(compute))
