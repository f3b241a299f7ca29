"""`model.params()` and `with_params`, held to the checkpoint and to the loader's own layout."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jaxllm
from jaxllm.checkpoints import open_checkpoint
from jaxllm.checkpoints.weights.quantize import quantize_matrix
from jaxllm.kernels import CpuKernels, InexactKernels, XlaKernels
from jaxllm.kernels.matrix import planes_of
from jaxllm.kernels.tpu import TpuKernels
from jaxllm.models.build import build_model
from tests.cuda.support import cuda
from tests.equality import assert_equal
from tests.tiers import tiered

LAYOUTS = {
    "cpu": CpuKernels,
    "cuda": cuda,
    "tpu": TpuKernels,
    "xla": XlaKernels,
    "xla-gpu": lambda: XlaKernels("gpu"),
    "inexact": InexactKernels,
}
TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
CASES = [(layout, kind) for layout in LAYOUTS for kind in TYPES]


@pytest.mark.parametrize(("layout", "kind"), tiered(CASES, [("cpu", "bf16"), ("tpu", "f16")]))
def test_the_device_lays_a_matrix_out_as_the_host_does(layout, kind):
    kernels = LAYOUTS[layout]()
    weights = np.random.default_rng(0).normal(size=(2, 45, 76)).astype(np.float32)
    rounded = weights.astype(TYPES[kind])
    expected = kernels.pack(rounded)
    repacked = jax.jit(kernels.repack)(kernels.pack(np.zeros_like(rounded)), weights)
    assert_equal(repacked.planes["low"], expected.planes["low"], strict=True)
    values = jax.jit(kernels.values, static_argnums=1)(expected, 76)
    assert_equal(values.mT, rounded.astype(np.float32))


@pytest.mark.sweep
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["q8_0", "q4_0"])
def test_unpacking_gives_the_planes_of_a_quantized_matrix(layout, kind):
    kernels = LAYOUTS[layout]()
    tensor = quantize_matrix(np.float32(np.random.default_rng(0).normal(size=(45, 96))), kind)
    for name, plane in jax.jit(kernels.unpack)(kernels.pack(tensor)).items():
        assert_equal(plane.mT.view(tensor.planes[name].dtype), planes_of(tensor)[1][name])


def check_new_weights(folder, devices=1):
    """They give the very model that loading them would have, eagerly and under `jit`."""
    checkpoint = open_checkpoint(folder)
    model = jaxllm.load(checkpoint, context=64, progress=False, tensor_parallel=devices).model
    weights = model.params()
    assert weights.keys() == checkpoint.config.tensors().keys()
    for name, array in weights.items():
        assert_equal(array, np.float32(checkpoint.read(name)), strict=True)

    new = {name: np.float32(1.01) * np.asarray(x) for name, x in weights.items()}

    def read(name):
        return new[name].astype(checkpoint.read(name).dtype) if new[name].ndim > 1 else new[name]

    expected = build_model(model.config, read, model.kernels, 64)
    expected = expected.replace(cache_type=model.cache_type)
    eager = model.with_params(jax.device_put(new, jax.devices()[0]))
    for changed in eager, jax.jit(type(model).with_params)(model, new):
        assert jax.tree.structure(changed) == jax.tree.structure(model)
        for x, y in zip(jax.tree.leaves(changed), jax.tree.leaves(expected), strict=True):
            assert_equal(x, y, strict=True)
            assert x.sharding.is_equivalent_to(y.sharding, x.ndim)


def test_new_weights_are_rounded_and_laid_out_as_if_loaded(tiny):
    check_new_weights(tiny("mixtral", dtype="bfloat16"))


@pytest.mark.sweep
def test_new_weights_are_spread_over_a_mesh_as_if_loaded(tiny, on_four_devices):
    on_four_devices(check_new_weights, tiny("mixtral", dtype="bfloat16"), 4)


def test_a_step_is_not_compiled_again_for_new_weights(load):
    model, traces = load().model, []
    step = jax.jit(lambda model: traces.append(model))
    for each in model, model.with_params(model.params("layers.0.*norm.weight", "head.*")):
        step(each)
    assert len(traces) == 1


def test_donating_the_weights_leaves_both_models_whole(load):
    model = load().model
    weights = model.params("final_norm.*")
    changed = model.with_params(weights)
    weights["final_norm.weight"].delete()
    assert_equal(changed.final_norm.weight, model.final_norm.weight)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"layers.0.qeury.weight": 0.0}, "did you mean layers.0.query.weight"),
        ({"head.weight": np.ones((64, 320))}, r"shape \(64, 320\), but must have \(320, 64\)"),
        ({"final_norm.weight": jnp.ones(64, int)}, "array of floats, not int32"),
        ({"final_norm.weight": [1.0] * 64}, "array of floats, not list"),
        ([np.ones(64)], "must be a dict"),
    ],
)
def test_bad_weights_are_refused_by_name(load, weights, message):
    with pytest.raises(jaxllm.InputError, match=message):
        load().model.with_params(weights)


def test_quantized_matrices_are_frozen(load):
    model = load(quantize="q8_0").model
    assert all(name.endswith("norm.weight") for name in model.params())
    with pytest.raises(jaxllm.InputError, match="matches none"):
        model.params("*.query.*")
    with pytest.raises(jaxllm.InputError, match=r"head\.weight is quantized"):
        model.with_params({"head.weight": np.ones((320, 64))})


def test_a_new_cache_has_the_type_that_the_model_was_loaded_with(load):
    assert load(cache_type="bf16").model.new_cache().keys[0].dtype == jnp.bfloat16
