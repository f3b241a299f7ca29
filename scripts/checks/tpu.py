"""Compiles whole steps with the real TPU compiler, with no TPU, and reads what it made of them.

Start it through `scripts/check_tpu PYTHON`, which keeps libtpu off the network.
"""

import argparse
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",
    "JAX_PLATFORMS": "cpu",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
}

# Before JAX is imported, since that is what loads libtpu.
# ruff: noqa: E402
if any(os.environ.get(name) != value for name, value in ENVIRONMENT.items()):
    sys.exit("libtpu would ask a cloud metadata address: run scripts/check_tpu PYTHON")

import jax
import jax.numpy as jnp
from jax.experimental import topologies

from jaxllm import steps
from jaxllm.kernels import XlaKernels
from jaxllm.kernels.quantized import DISTINCT
from jaxllm.kernels.tpu import TpuKernels
from jaxllm.models import sharding
from jaxllm.models.families import model_config
from jaxllm.models.model import Model

MIB, GIB = 1 << 20, 1 << 30
CHIP_MEMORY = 15.75 * GIB  # of a v5e, less what its runtime keeps
CHIP_BANDWIDTH = 819e9  # bytes a second, as published
SEQUENCES, CONTEXT = 8, 8192
# Tokens, outputs and sequences. Every step has the same cells, which a larger batch shares out.
STEPS = {"decode": (1, 1, SEQUENCES), "batch": (64, 64, 64), "prefill": (1024, 1, SEQUENCES)}


def shape(name: str) -> dict:
    return json.loads((Path(__file__).parents[2] / f"configs/models/{name}.json").read_text())


# A head of 64 fills only half of a TPU's 128 lanes, which tempts the compiler to another layout.
SMOLLM2 = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000.0,
    "tie_word_embeddings": True,
}
MIXTURE = shape("llama-3.2-1b") | {
    "model_type": "mixtral",
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "sliding_window": 1024,
}


class Case(NamedTuple):
    name: str
    settings: dict
    kind: str
    slice: str
    layers: int | None = None  # for the cases that only try a shape or a kind of weight
    steps: tuple[str, ...] = tuple(STEPS)


CASES = [
    *(Case("Llama-3.1-8B", shape("llama-3.1-8b"), k, "2x2") for k in ("bf16", "q8_0", "q4_0")),
    Case("Llama-3.1-70B", shape("llama-3.1-70b"), "bf16", "4x4"),
    Case("Llama-3.1-70B", shape("llama-3.1-70b"), "q8_0", "2x4"),
    Case("SmolLM2-360M", SMOLLM2, "bf16", "1x1", 2),
    Case("8 experts", MIXTURE, "q8_0", "1x1", 2),
    *(
        Case("Qwen3-8B", shape("qwen3-8b"), kind, "2x2", 1, ("decode",))
        for kind in ("f32", "f16", *(kind for kind in DISTINCT if kind not in ("q8_0", "q4_0")))
    ),
]

_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (.*?) ([a-z-]+)\((.*)")
_RENAMINGS = {"bitcast", "copy-done", "slice-done"}


def weight_readers(program: str) -> Iterator[str]:
    """The instructions, other than Pallas kernels, that read a layer's matrices or the head."""
    weights: set[str] = set()
    for line in program[program.index("\nENTRY ") :].splitlines():
        if not (match := _INSTRUCTION.match(line)):
            continue
        name, result, operation, rest = match.groups()
        if operation == "parameter":
            if "planes" in rest and "embedding" not in rest:
                weights.add(name)
        elif weights & set(re.findall(r"%[\w.-]+", rest)) and "tpu_custom_call" not in rest:
            # Memory space 1 is the core's own, which the compiler may fill ahead of a kernel.
            ahead = operation in ("copy-start", "slice-start") and "S(1)" in result
            if ahead or operation in _RENAMINGS or "ConcatBitcast" in rest:
                weights.add(name)
            else:
                yield f"{name} = {result} {operation}"
    assert weights, "the compiler no longer names its parameters as expected"


def check_step(model: Model, step: str) -> bool:
    *sizes, sequences = STEPS[step]
    cache = sharding.abstract_cache(model, sequences, cells=SEQUENCES * CONTEXT)
    tokens, outputs = (
        jax.ShapeDtypeStruct((size,), jnp.int32, sharding=model.kernels.sharding())
        for size in sizes
    )
    lowered = jax.jit(steps.step, donate_argnames="cache").lower(
        model, cache, steps.Batch(tokens, tokens, outputs)
    )
    compiled = lowered.compile()
    memory: Any = compiled.memory_analysis()
    program = compiled.as_text() or ""
    aliased, temporary = memory.alias_size_in_bytes, memory.temp_size_in_bytes
    needed = memory.argument_size_in_bytes + memory.output_size_in_bytes - aliased + temporary
    needed += memory.generated_code_size_in_bytes
    pool, size = cache.keys[0], sharding.bytes_on_each_device(cache)
    pool_shape = ",".join(map(str, pool.sharding.shard_shape(pool.shape)))
    pool_copies = re.findall(rf"= \w+\[{pool_shape}\]\S* (?:copy|transpose)\(", program)
    readers = list(weight_readers(program))
    faults = {
        "the cache is not updated in place": aliased < size or pool_copies,
        f"weights are copied or expanded by {readers[:1]}": readers,
        "it does not fit": needed > CHIP_MEMORY,
    }
    found = [fault for fault, present in faults.items() if present]
    print(
        f"  {step:<7} cache {size / MIB:5.0f} MiB, aliased {aliased / MIB:5.0f}, "
        f"temporaries {temporary / MIB:6.1f}, in all {needed / GIB:5.2f} GiB a chip: "
        + (f"FAILED: {'; '.join(found)}" if found else "in place, no weight copied, fits"),
        flush=True,
    )
    return not found


def check(case: Case, layers: int | None, backend: str) -> bool:
    layers = layers or case.layers
    config = model_config(case.settings | ({"num_hidden_layers": layers} if layers else {}))
    alone = case.slice == "1x1"  # which is not a topology of its own
    devices = topologies.get_topology_desc(f"v5e:{'2x2' if alone else case.slice}", "tpu").devices
    inner = TpuKernels() if backend == "tpu" else XlaKernels("tpu")
    kernels = sharding.spread(inner, config, devices[:1] if alone else devices)
    model = sharding.abstract_model(config, kernels, case.kind, CONTEXT)
    print(f"{case.name} {case.kind} on v5e {case.slice}, {len(config.layers)} layers", flush=True)
    if not layers:
        head = model.head or model.embedding
        read = sharding.bytes_on_each_device((model.layers, head))
        print(
            f"  predicted by bandwidth: {read / 1e9:.2f} GB a chip for each token, "
            f"so at most {CHIP_BANDWIDTH / read:.0f} tokens a second at batch 1"
        )
    results = [check_step(model, step) for step in case.steps]
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser("scripts/check_tpu PYTHON", description=__doc__)
    parser.add_argument("--layers", type=int, help="cut every model to this many layers")
    parser.add_argument("--only", default="", help="words of a case's name, kind or slice")
    parser.add_argument("--backend", choices=["tpu", "xla"], default="tpu")
    options = parser.parse_args()
    words = options.only.lower().split()
    cases = [c for c in CASES if all(w in f"{c.name} {c.kind} {c.slice}".lower() for w in words)]
    if not cases:
        parser.error(f"no case matches {options.only!r}")
    print(f"JAX {jax.__version__}, {SEQUENCES * CONTEXT} cells, a context of {CONTEXT}")
    results = [check(case, options.layers, options.backend) for case in cases]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
