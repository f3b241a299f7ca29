"""Compiles the engine's decode program with XLA's real GPU compiler, and reads what it made."""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

from jaxllm import sampling, steps
from jaxllm.engine.runner.burst import decode_burst
from jaxllm.engine.scheduler.lookahead import LONGEST_BURST
from jaxllm.kernels.cuda import CudaKernels, driver
from jaxllm.models import sharding
from jaxllm.models.families import model_config
from jaxllm.models.model import Model
from jaxllm.sampling.batch import Draws
from scripts.checks.cuda import host
from scripts.checks.cuda.cubins import floats, ints

SHAPE = Path(__file__).parents[3] / "configs/models/llama-3.1-8b.json"
ROWS, CONTEXT, CELLS = 128, 8192, 65536
# Weights, whether the arithmetic is fast, the batch, and the devices.
CASES = [("bf16", True, 1, 1), ("bf16", True, 64, 1), ("bf16", False, 1, 1), ("q4_k", False, 64, 1)]
CASES += ("bf16", True, 1, 2), ("q8_0", True, 64, 8)

# The data sheet's figures. With no versions here, XLA keeps custom calls out of command buffers.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0"
  runtime_version: "13.0.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""


def burst_arguments(model: Model, batch: int) -> tuple:
    """All but the model and the cache."""
    vocab = model.config.vocab_size
    breakers = sampling.Breakers(np.zeros(vocab, np.uint32), np.zeros((32, 20), np.int32))
    params = sampling.SamplerParams(logit_bias=np.zeros(vocab, np.float32), dry_breakers=breakers)
    one_row = params.with_fixed_types(), sampling.init(params, 0, window=CONTEXT)
    all_params, states = jax.tree.map(lambda x: floats(ROWS, *x.shape, dtype=x.dtype), one_row)
    masks = floats(batch, -(-vocab // 32), dtype=np.uint32)
    draws = Draws(all_params, ints(batch, 4), masks, model.kernels, ())
    entries = ints(LONGEST_BURST, 4, batch)
    return steps.Batch(*[ints(batch)] * 3), entries, draws, states, None, ints(3), ints(2)


def check(layers: int | None, kind: str, fast: bool, batch: int, count: int) -> Iterator[str]:
    settings = json.loads(SHAPE.read_text())
    config = model_config(settings | ({"num_hidden_layers": layers} if layers else {}))
    devices = topologies.get_topology_desc(
        "h100", "cuda", target_config=H100, topology=f"1x1x{count}"
    ).devices
    kernels: Any = CudaKernels(fast=fast, card=host.card(90, build=lambda *_: host.NO_CODE))
    kernels = sharding.spread(kernels, config, devices if count > 1 else [])
    whole = kernels.sharding() or jax.sharding.SingleDeviceSharding(devices[0])
    model = sharding.abstract_model(config, kernels, kind, CONTEXT)
    cache = sharding.abstract_paged_cache(model, ROWS, kernels.cache_type, CELLS)
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding or whole),
        (model, cache, *burst_arguments(model, batch)),
    )
    lowered = jax.jit(decode_burst, donate_argnames=("cache", "states")).lower(*arguments)
    with tempfile.TemporaryDirectory() as dump:
        options = {"xla_dump_to": dump, "xla_gpu_autotune_level": 0}
        compiled = lowered.compile(kernels.compiler_options | options)
        *_, last = sorted(Path(dump).glob("*thunk_sequence*.txt"), key=lambda x: len(x.name))
        outermost = re.findall(r"^\d+: k(\w+)", last.read_text(), re.MULTILINE)

    memory, text = compiled.memory_analysis(), compiled.as_text()
    pool = (
        cache.keys[0].sharding.shard_shape(cache.keys[0].shape)
        if count > 1
        else cache.keys[0].shape
    )
    planes = [
        x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(arguments[0].layers) if x.ndim == 4
    ]

    def made(shapes: Any) -> list[str]:
        """Operations that give a new array of one of these shapes."""
        spelled = "|".join(",".join(map(str, shape)) for shape in set(shapes))
        operations = re.findall(rf"= \w+\[(?:{spelled})\]\S* ([\w-]+)\(", text)
        assert "parameter" in operations, "the compiler no longer prints shapes as expected"
        return sorted(set(operations) - {"parameter", "get-tuple-element", "bitcast"})

    name = f"{kind}, {'fast' if fast else 'portable'}, batch {batch}, {count} devices"
    print(f"{name}: {outermost}, {memory.temp_size_in_bytes >> 20} MiB of temporaries")
    if count == 1 and outermost != ["CommandBuffer"]:
        yield f"{name} is not one command buffer, but {outermost}"
    if made([pool]) or memory.alias_size_in_bytes < sharding.bytes_on_each_device(cache):
        yield f"{name} does not update the cache in place: {made([pool])}"
    if made(planes):
        yield f"{name} copies weights: {made(planes)}"


def faults(layers: int | None) -> Iterator[str]:
    driver.launcher()
    jax.config.update("jax_enable_compilation_cache", False)  # a kept program leaves no dump
    for case in CASES:
        yield from check(layers, *case)
