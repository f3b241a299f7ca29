"""Compiles the xla step for a TPU v5e, with no TPU, and checks that it updates the cache in place.

Start it through `scripts/check_tpu PYTHON`, which keeps libtpu off the network.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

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
from jax.sharding import SingleDeviceSharding

from jaxllm import steps
from jaxllm.kernels.matrix import Matrix
from jaxllm.kernels.xla import XlaKernels
from jaxllm.models.config import ModelConfig
from jaxllm.models.families import model_config
from jaxllm.models.model import Block, Model, Weights, distinct_ropes

LLAMA = json.loads((Path(__file__).parent.parent / "configs/models/llama-3.1-8b.json").read_text())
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
SHAPES = {"SmolLM2-360M": SMOLLM2, "Llama-3.1-8B": LLAMA}
STEPS = {"decode": (16, 16), "prefill": (256, 1)}  # tokens and outputs
LAYERS, SEQUENCES, CONTEXT = 2, 16, 8192
MIB = 1 << 20


def blank_model(config: ModelConfig) -> Model:
    """With bf16 matrices as `XlaKernels.pack` lays them out. Meant for `jax.eval_shape`."""
    ends: Block = {}
    layers: tuple[Block, ...] = tuple({} for _ in config.layers)
    for name, shape in config.tensor_shapes().items():
        *path, owner, _ = name.split(".")
        block = layers[int(path[1])] if path else ends
        if len(shape) == 1:
            block[owner] = Weights(jnp.zeros(shape))
        else:
            planes = {"low": jnp.zeros((1, 1, *shape[::-1]), jnp.uint16)}
            block[owner] = Weights(Matrix(planes, "bf16", shape[0]))
    ropes = tuple(jnp.zeros((CONTEXT, rope.dims if rope else 0)) for rope in distinct_ropes(config))
    return Model(ends, layers, ropes, config, XlaKernels("tpu"))


def check(label: str, config: ModelConfig, tokens: int, outputs: int, device: Any) -> bool:
    def arguments() -> Any:
        model = blank_model(config)
        batch = steps.Batch(*(jnp.zeros(size, jnp.int32) for size in (tokens, tokens, outputs)))
        return model, model.new_cache(SEQUENCES), batch

    def place(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=SingleDeviceSharding(device))

    model, cache, batch = jax.tree.map(place, jax.eval_shape(arguments))
    compiled = jax.jit(steps.step, donate_argnames="cache").lower(model, cache, batch).compile()
    memory = compiled.memory_analysis()
    assert memory is not None
    sizes = [leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(cache)]
    aliased, temporary = memory.alias_size_in_bytes, memory.temp_size_in_bytes
    passed = aliased >= sum(sizes) and temporary < max(sizes) / 2
    print(
        f"{label:<21} cache {sum(sizes) / MIB:5.0f} MiB, aliased {aliased / MIB:5.0f}, "
        f"one pool {max(sizes) / MIB:5.0f}, temporaries {temporary / MIB:7.1f}: "
        + ("in place" if passed else "FAILED"),
        flush=True,
    )
    return passed


def main() -> int:
    device: Any = topologies.get_topology_desc("v5e:2x2", "tpu").devices[0]
    print(f"{device.device_kind}, JAX {jax.__version__}, {SEQUENCES * CONTEXT} cells")
    results = [
        check(f"{name} {step}", model_config(shape | {"num_hidden_layers": LAYERS}), *sizes, device)
        for name, shape in SHAPES.items()
        for step, sizes in STEPS.items()
    ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
