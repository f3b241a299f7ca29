"""What the devices of a mesh send each other, and the kernels that must work alike on one."""

import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from jaxllm import steps
from jaxllm.kernels import CpuKernels, XlaKernels
from jaxllm.kernels.interface import Heads, Needs
from jaxllm.kernels.mesh import AXES
from jaxllm.kernels.sharded import ShardedKernels
from tests.cuda.support import cuda
from tests.equality import assert_equal
from tests.kernel_support import normal, prefill, random_model
from tests.tpu.support import TPU

# Each KV head is one panel of the CPU's kernels.
SHAPE = {"head_dim": 32, "num_hidden_layers": 2}
COLLECTIVE = re.compile(r" (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\(")


def on_mesh(inner, heads, copies=1):
    devices = np.reshape(jax.devices()[: heads * copies], (heads, copies))
    return ShardedKernels(inner, Mesh(devices, AXES))


def logits_and_collectives(inner, copies, settings):
    kernels = on_mesh(inner(), 2, copies) if copies else inner()
    model = random_model(kernels, **SHAPE | settings)
    arguments = model, model.new_cache(), np.arange(5, 9, dtype=np.int32)
    program = jax.jit(steps.prefill).lower(*arguments).compile()
    return np.asarray(program(*arguments)[1].logits), Counter(COLLECTIVE.findall(program.as_text()))


@pytest.mark.parametrize(
    ("inner", "copies", "settings", "gathers"),
    [
        (CpuKernels, 1, {"model_type": "qwen3", "attention_bias": True}, 4),
        (CpuKernels, 2, {}, 5),  # a head's panel is on one of its two devices
        pytest.param(XlaKernels, 1, {"model_type": "qwen3"}, 5, marks=pytest.mark.sweep),
    ],
)
def test_a_layer_gathers_four_times_or_five_and_keeps_its_bits(
    on_four_devices, inner, copies, settings, gathers
):
    logits, found = on_four_devices(logits_and_collectives, inner, copies, settings)
    assert found == {"all-reduce": 1, "all-gather": 2 * gathers + 1}  # with the embedding and head
    assert_equal(logits, on_four_devices(logits_and_collectives, inner, 0, settings)[0])


def tpu_logits(devices):
    kernels = on_mesh(TPU, devices) if devices > 1 else TPU
    return prefill(random_model(kernels), [5, 6, 7, 8])[1]


@pytest.mark.sweep
def test_the_tpus_kernels_give_the_same_bits_on_two_devices(on_four_devices):
    assert_equal(on_four_devices(tpu_logits, 2), on_four_devices(tpu_logits, 1))


def cuda_logits(devices, fast):
    kernels = on_mesh(cuda(fast), devices) if devices > 1 else cuda(fast)
    return prefill(random_model(kernels, **SHAPE), [5, 6, 7, 8])[1]


@pytest.mark.sweep
@pytest.mark.parametrize("fast", [False, True])
def test_the_cuda_kernels_give_the_same_bits_on_two_devices(on_four_devices, fast):
    assert_equal(on_four_devices(cuda_logits, 2, fast), on_four_devices(cuda_logits, 1, fast))


def sampler_operations(kernels, x, key):
    scores = kernels.log_softmax(kernels.divide(kernels.multiply_add(x, 2.0, x[0]), 0.7))
    shares = kernels.apply("exp", scores)
    kept = kernels.shortest_prefix(scores, (shares * 2**20).astype(jnp.int32), jnp.int32(2**19))
    return kernels.sqrt(kernels.total(shares)), kept, kernels.gumbel_argmax(scores, key)


def mapped_and_looped():
    kernels, x = on_mesh(CpuKernels(), 2, 2), normal(3, 50)
    keys = np.arange(6, dtype=np.uint32).reshape(3, 2)
    mapped = jax.jit(jax.vmap(lambda *row: sampler_operations(kernels, *row)))(x, keys)
    alone = jax.jit(lambda *row: sampler_operations(kernels.inner, *row))
    return jax.device_get((mapped, list(zip(*map(alone, x, keys), strict=True))))


def test_the_samplers_operations_can_be_mapped_over_rows(on_four_devices):
    for mapped, looped in zip(*on_four_devices(mapped_and_looped), strict=True):
        assert_equal(mapped, looped)


def batches_that_the_inner_kernel_sees():
    batches = []

    class RowsAtOnce(XlaKernels):
        def total(self, x):
            total = jax.custom_batching.custom_vmap(lambda row: row.sum())

            @total.def_vmap
            def of_rows(size, _, rows):
                batches.append(size)
                return rows.sum(1), True

            return total(x)

    totals = jax.jit(jax.vmap(on_mesh(RowsAtOnce(), 2).total))(np.ones((3, 5), np.float32))
    return totals.tolist(), set(batches)


def test_a_back_ends_own_rule_for_a_batch_is_used(on_four_devices):
    assert on_four_devices(batches_that_the_inner_kernel_sees) == ([5, 5, 5], {3})


def needs_of_one_device(needs):
    class Reporting(XlaKernels):
        def checked(self, needs):
            return needs

    return on_mesh(Reporting(), 2, 2).checked(needs).inner


def test_the_first_use_check_tries_one_devices_share(on_four_devices):
    needs = Needs(frozenset({("q8_0", 1030, 512)}), frozenset({Heads(8, 2, 64)}), "f16")
    share = on_four_devices(needs_of_one_device, needs)
    assert share == Needs({("q8_0", 258, 512)}, {Heads(4, 1, 64)}, "f16")
