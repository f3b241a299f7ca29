"""Whole steps on the TPU's back end."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from jaxllm import steps
from jaxllm.errors import InputError
from jaxllm.kernels import choose
from jaxllm.kernels.tpu import TpuKernels
from jaxllm.models import sharding
from jaxllm.models.families import model_config
from tests.equality import assert_equal
from tests.kernel_support import prefill, random_model
from tests.tpu.support import TPU, XLA

LLAMA = json.loads((Path(__file__).parents[2] / "configs/models/llama-3.1-8b.json").read_text())
TOKENS = list(range(5, 21))


@pytest.mark.sweep
def test_decoding_beside_another_sequence_gives_the_logits_of_one_prefill():
    model = random_model(TPU)
    _, whole = prefill(model, TOKENS)
    assert len(np.unique(whole)) > whole.size / 2
    cache, _ = prefill(model, TOKENS[:9])
    for token, expected in zip(TOKENS[9:], whole[9:], strict=True):
        cache, out = steps.decode(model, cache, [99, token], [1, 0])
        assert_equal(out.logits[1], expected)


@pytest.mark.parametrize(
    ("kind", "tokens", "sequences"),
    [
        *(("bf16", 1, 8), ("q8_0", 64, 64), ("q4_0", 256, 8)),
        *(
            pytest.param(kind, 1, 8, marks=pytest.mark.sweep)
            for kind in ("q2_k", "mxfp4", "nvfp4div_g128", "fp8_g128")
        ),
    ],
)
def test_the_whole_step_lowers(kind, tokens, sequences):
    config = model_config(LLAMA | {"num_hidden_layers": 1})
    model = sharding.abstract_model(config, TpuKernels(), kind, 8192)
    run, outputs = (jax.ShapeDtypeStruct((size,), np.int32) for size in (tokens, 1))
    arguments = model, sharding.abstract_cache(model, sequences), steps.Batch(run, run, outputs)
    device = AbstractDevice(device_kind="TPU v5 lite", num_cores=1, platform="tpu")
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        program = jax.jit(steps.step).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    assert "tpu_custom_call" in program and "stablehlo.dot_general" not in program


def test_auto_takes_the_tpu_back_end_on_a_tpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    uncached = choose.__wrapped__
    assert uncached("auto") == uncached("tpu") == TpuKernels()
    assert uncached("xla") == XLA
    with pytest.raises(InputError, match="needs a GPU, but JAX is on the TPU"):
        uncached("gpu")
    with pytest.raises(InputError, match="cannot use the tpu back end"):
        uncached("tpu", inexact=True)
