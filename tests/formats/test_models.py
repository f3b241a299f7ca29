"""A model in each format computes what its values say, and keeps the exactness contract."""

import functools
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm.checkpoints import convert, open_checkpoint, peft
from jaxllm.checkpoints.weights import digest
from jaxllm.checkpoints.weights.codes import values
from jaxllm.finetune.examples import Example, pack
from jaxllm.finetune.training import Learner, Recipe
from jaxllm.kernels import CpuKernels
from jaxllm.kernels.first_use import normal, random_weights
from jaxllm.kernels.matrix import Reordered
from jaxllm.models.layers.ops import Ops, Weights
from tests.core.test_exactness import in_chunks
from tests.equality import assert_equal
from tests.formats.ggml_files import write_model
from tests.kernel_support import assert_close
from tests.support import random_tokens
from tests.tiers import tiered

TEXT = [token % 256 for token in random_tokens(32)]
# One for each kernel.
GGML = ["IQ4_XS", "IQ4_NL", "IQ3_S", "IQ3_XXS", "IQ2_S", "MXFP4", "NVFP4"]
GGML += ["Q2_K", "Q3_K", "Q4_1", "Q5_1"]
SCHEMES = ["gptq ordered", "fp8 blocks", "w4", "w8 channels", "nvfp4"]


def load(path, **settings):
    return jaxllm.load(path, context=64, progress=False, **settings).model


def logits(path, size=32, **settings):
    model = load(path, **settings)
    return in_chunks(model, model.new_cache(3), TEXT, [size])


@pytest.mark.parametrize("name", tiered(GGML + SCHEMES, ["gptq ordered"]))
def test_chunks_and_neighbours_change_no_bit(twins, tmp_path, name):
    path = twins(name)[0] if name in SCHEMES else write_model(tmp_path / "model", name)
    model = load(path)
    seq = np.int32([2] * 11 + [1] * 12 + [0] + [-1] * 8)
    batch = jaxllm.Batch(np.int32(TEXT), seq, np.int32(np.where(seq >= 0, np.arange(32), -1)))
    crowded = np.asarray(jaxllm.step(model, model.new_cache(3), batch)[1].check().logits)[seq == 1]
    assert crowded.std() > 0.1
    assert_equal(in_chunks(model, model.new_cache(3), TEXT[11:23], [1]), crowded)


@pytest.mark.sweep
def test_fp8_has_the_bits_of_its_values_as_float32(twins):
    assert_equal(*map(logits, twins("fp8 blocks")))


@pytest.mark.parametrize("bounds", [[0, 5], [0, 2, 2, 5]])
def test_each_matrix_takes_its_inputs_in_its_own_order(bounds):
    kernels, count, x = CpuKernels(), len(bounds) - 1, normal(6, 128)
    order = np.random.default_rng(0).permuted(np.tile(np.arange(128), (count, 1, 1)), axis=2)
    tensor = replace(random_weights("fp8_g128", count, 40, 128), order=order)
    matrix = Reordered(kernels.pack(tensor), jnp.int32(order[:, 0]))
    y = jax.jit(lambda x: Ops(kernels, 0, jnp.int32(bounds)).linear(x, Weights(matrix)))(x)
    runs = zip(map(slice, bounds, bounds[1:]), values(tensor), strict=True)
    assert_close(y[:5], np.concatenate([x[rows] @ weights.T for rows, weights in runs]), 1e-5)


@pytest.mark.sweep
def test_devices_change_no_bit(twins, on_four_devices):
    folder, _ = twins("gptq ordered", "mixtral")
    shared = on_four_devices(functools.partial(logits, folder, tensor_parallel=2))
    assert_equal(shared, logits(folder))


@pytest.mark.parametrize("scheme", tiered(SCHEMES, ["gptq ordered"]))
def test_a_converted_checkpoint_stays_compact(twins, tmp_path, scheme):
    source = open_checkpoint(twins(scheme, "mixtral")[0])
    convert(source, tmp_path / "converted", progress=False)
    converted = open_checkpoint(tmp_path / "converted")
    assert converted.kinds == source.kinds
    assert all(digest(converted.read(name)) == digest(source.read(name)) for name in source.kinds)


def test_a_converted_checkpoint_of_version_2_opens_with_its_recorded_logits():
    """Never write this sample again."""
    checkpoint = open_checkpoint(Path(__file__).with_name("data") / "orbax-v2")
    assert {"uint4_g32+order", "fp8_g32"} <= set(checkpoint.kinds.values())
    recorded = [0.007330872118473053, -0.7418950796127319, 0.09042114019393921]
    assert logits(checkpoint, backend="cpu")[-1, :3].tolist() == recorded


@pytest.mark.sweep
def test_training_sees_what_the_values_say(twins):
    def loss_and_gradient(folder):
        base = open_checkpoint(folder)
        model = load(base, backend="xla", cache_type="f32")  # which rounds no inputs
        learner = Learner(model, peft.list_modules(base, mlp=True), Recipe(rank=2), 64)
        factors = np.random.default_rng(0).normal(0, 0.1, learner.start["factors"].shape)
        [run] = pack([Example(TEXT, [True] * len(TEXT))], 64)
        return np.hstack(
            jax.device_get(learner._gradient(np.float32(factors), learner._model, run))
        )

    compact, plain = map(loss_and_gradient, twins("gptq ordered"))
    assert compact == pytest.approx(plain, rel=1e-3, abs=1e-3) and plain[1:].std() > 0.1


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["IQ4_XS", "Q3_K", "gptq ordered", "fp8 blocks"])
def test_the_weights_come_back_from_the_device_as_they_were_loaded(twins, tmp_path, name):
    path, twin = twins(name) if name in SCHEMES else (write_model(tmp_path / "model", name), None)
    llm = jaxllm.load(path, context=64)
    loaded = llm.fingerprint
    llm.update(llm.model.params())
    assert llm.fingerprint == loaded
    if twin:
        llm.save(tmp_path / "saved")
        saved, floats = open_checkpoint(tmp_path / "saved"), open_checkpoint(twin)
        for tensor in floats.config.tensors():
            assert_equal(values(saved.read(tensor)), values(floats.read(tensor)))
