"""Compiles the kernels of real models' shapes for each card, as their first use would."""

import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxllm.kernels import recurrent_trials
from jaxllm.kernels.cells import DTYPES, stored_size
from jaxllm.kernels.cuda import CudaKernels, compiler, trials
from jaxllm.kernels.first_use import random_weights
from jaxllm.kernels.interface import Activated, AttentionParams, Normed, Placement
from jaxllm.kernels.matrix import PLAIN_KINDS, Matrix
from jaxllm.kernels.quantized import DISTINCT
from jaxllm.models.layers.conv import GatedConvolution
from jaxllm.models.layers.delta import DeltaRule
from jaxllm.models.layers.mamba import Mamba
from scripts.checks.cuda import host

KINDS = (*PLAIN_KINDS.values(), *DISTINCT)
TOKENS = (1, 4, 16, 64, 256, 1024)
HIDDEN, INNER = 4096, 14336  # of Llama-3.1-8B
# Heads, key heads, their size, and the cache: Llama 3.1 and 3.2, Phi-3 and Gemma 2.
HEADS = [(32, 8, 128, cache) for cache in DTYPES]
HEADS += (32, 8, 64, "f16"), (32, 32, 96, "f16"), (16, 8, 256, "f16")
# Gemma 4's global layers, gpt-oss, and the latents of GLM-4.7-Flash and DeepSeek-V3.
HEADS += (8, 1, 512, "f16"), (64, 8, 64, "f16"), (20, 1, 576, "f16"), (128, 1, 576, "q8_0")
# Qwen 3.5, Granite 4, the largest Nemotron-H, and LFM2.
RECURRENT = (
    DeltaRule(32, 16, 128, 128, 4),
    Mamba(128, 64, 1, 128, 4),
    Mamba(256, 64, 8, 256, 4),
    GatedConvolution(2048, 3),
)


def floats(*shape: int, dtype: Any = np.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def ints(*shape: int) -> jax.ShapeDtypeStruct:
    return floats(*shape, dtype=np.int32)


def trace_mlp(kernels: CudaKernels, kind: str, tokens: int) -> None:
    def matrix(outputs: int, inputs: int) -> Matrix:
        _, planes = kernels.panels(random_weights(kind, 32, inputs))
        shapes = {
            k: floats(1, outputs // 32, *x.shape[2:], dtype=x.dtype) for k, x in planes.items()
        }
        return Matrix(shapes, kind, outputs)

    def mlp(x: Any, weight: Any, up: Matrix, down: Matrix, bounds: Any) -> Any:
        both = kernels.fused_linears(Normed(x, weight, None, 1e-5), [up, up], bounds)
        return kernels.fused_linears(Activated("silu", *both), [down], bounds, x)

    matrices = matrix(INNER, HIDDEN), matrix(HIDDEN, INNER)
    jax.eval_shape(mlp, floats(tokens, HIDDEN), floats(HIDDEN), *matrices, ints(2))


def trace_attention(kernels: CudaKernels, tokens: int, *shape: Any) -> None:
    heads, kv_heads, size, cache = shape

    latent = size == 576

    def attend(q: Any, k: Any, pool: Any, at: Placement, rope: Any) -> Any:
        options = (4096, 50.0) if size == 256 else (128, None, q[0, :, 0]) if heads == 64 else ()
        v, values = (k[..., :0], pool[..., :0]) if latent else (k, pool)
        return kernels.attention(q, k, v, pool, values, at, AttentionParams(rope, 0.1, *options))

    pool = floats(8192, kv_heads, stored_size(size, cache), dtype=DTYPES[cache])
    at = Placement(ints(128, 8192), ints(128, 8192), ints(tokens), ints(tokens), ints())
    new = floats(tokens, heads, size), floats(tokens, kv_heads, size)
    jax.eval_shape(attend, *new, pool, at, floats(8192, 64 if latent else size))


def trace_recurrent(kernels: CudaKernels, mixer: DeltaRule | Mamba | GatedConvolution) -> None:
    at = Placement(ints(8, 1), ints(8, 1), ints(64), ints(64), ints())
    for shape in mixer.needs:
        step, tokens = recurrent_trials.example(kernels, shape, 64)
        jax.eval_shape(step, tokens, floats(8, *shape.state), at)


def sources(architecture: int, kinds: tuple[str, ...]) -> list[str]:
    """The mock driver refuses a kernel that wants more shared memory than the card has."""
    found: list[str] = []
    card = host.card(architecture, build=lambda source, _: found.append(source) or host.NO_CODE)
    for kernels in CudaKernels(fast=False, card=card), CudaKernels(fast=True, card=card):
        for kind in kinds:
            for tokens in TOKENS:
                trace_mlp(kernels, kind, tokens)
        for shape in HEADS:
            for tokens in 1, 64, 1024:
                trace_attention(kernels, tokens, *shape)
    for mixer in RECURRENT:
        trace_recurrent(kernels, mixer)
    logits, key = floats(128256), floats(2, dtype=np.uint32)
    jax.eval_shape(lambda *row: trials.sampler_operations(kernels, *row), logits, key)
    jax.eval_shape(lambda x, n: kernels.norm(x[None], x, x, 1e-5, n), floats(HIDDEN), ints())
    return found


def faults(architecture: int, kinds: tuple[str, ...] = KINDS) -> Iterator[str]:
    def examine(source: str) -> str | None:
        def build() -> bytes:
            return compiler.compile_cubin(source, architecture)[1].encode()

        report = compiler.kept(f"report {architecture} {source}", build).decode()
        [local] = re.findall(r"\d+ bytes stack frame, \d+ bytes spill stores", report)
        # The assembler also says when it must wait for each of Hopper's products in turn.
        notes = re.findall(r"Potential Performance Loss.*", report)
        if notes or not local.endswith(" 0 bytes spill stores"):
            return f"{source.splitlines()[1]} {local} {' '.join(notes)}"
        return None

    all_sources = sources(architecture, kinds)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        yield from filter(None, threads.map(examine, all_sources))
    print(f"sm_{architecture}: compiled {len(all_sources)} kernels")
