"""Whole steps on the accelerator back ends and the inexact one."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from jaxllm import steps
from jaxllm.errors import InputError
from jaxllm.kernels import InexactKernels, XlaKernels, choose
from jaxllm.models import sharding
from jaxllm.models.families import model_config
from tests.accelerators.support import (
    CLASSES,
    PLATFORM,
    assert_close,
    each_back_end,
    normal,
    product,
    random_model,
)
from tests.equality import assert_equal

LLAMA = json.loads((Path(__file__).parents[2] / "configs/models/llama-3.1-8b.json").read_text())
TOKENS = list(range(5, 21))


def prefill(model, tokens):
    cache = model.new_cache(2, cache_type="bf16")
    cache, out = steps.prefill(model, cache, tokens, all_logits=True)
    return cache, np.asarray(out.check().logits)


@each_back_end
def test_decoding_beside_another_sequence_gives_the_logits_of_one_prefill(kernels):
    model = random_model(kernels)
    _, whole = prefill(model, TOKENS)
    assert len(np.unique(whole)) > whole.size / 2
    cache, _ = prefill(model, TOKENS[:9])
    for token, expected in zip(TOKENS[9:], whole[9:], strict=True):
        cache, out = steps.decode(model, cache, [99, token], [1, 0])
        assert_equal(out.logits[1], expected)


def lowered(name, kind, tokens):
    config = model_config(LLAMA | {"num_hidden_layers": 1})
    model = sharding.abstract_model(config, CLASSES[name](), kind, 8192)
    run, outputs = (jax.ShapeDtypeStruct((size,), np.int32) for size in (tokens, 1))
    arguments = model, sharding.abstract_cache(model, 8), steps.Batch(run, run, outputs)
    platform, card = {"gpu": ("cuda", "NVIDIA H100"), "tpu": ("tpu", "TPU v5 lite")}[name]
    device = AbstractDevice(device_kind=card, num_cores=1, platform=platform)
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        return jax.jit(steps.step).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
@pytest.mark.parametrize(("kind", "tokens"), [("bf16", 1), ("q4_0", 256)])
@pytest.mark.parametrize(("name", "call"), [("gpu", "triton"), ("tpu", "tpu_custom_call")])
def test_the_whole_step_lowers(name, call, kind, tokens):
    program = lowered(name, kind, tokens)
    assert call in program and "stablehlo.dot_general" not in program
    assert name == "tpu" or "stablehlo.while" not in program


def test_inexact_is_close_to_xla_and_named_apart():
    inexact, xla = choose("auto", inexact=True), XlaKernels(PLATFORM)
    assert inexact == InexactKernels(PLATFORM) and inexact.name == "inexact"
    ours, theirs = (prefill(random_model(kernels), TOKENS)[1] for kernels in (inexact, xla))
    assert_close(ours, theirs, 2**-6)
    operands = "q4_k", (3, 70, 256), normal(16, 256), [1, 2, 2, 12]
    assert_close(product(inexact, *operands), product(xla, *operands), 1e-5)


@pytest.mark.parametrize("platform", CLASSES)
def test_auto_takes_the_back_end_of_the_device(monkeypatch, platform):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    uncached, [other] = choose.__wrapped__, set(CLASSES) - {platform}
    assert uncached("auto") == uncached(platform) == CLASSES[platform]()
    assert uncached("xla") == XlaKernels(platform)
    with pytest.raises(InputError, match=f"needs a {other.upper()}, but JAX is on the"):
        uncached(other)
    with pytest.raises(InputError, match=f"cannot use the {platform} back end"):
        uncached(platform, inexact=True)
