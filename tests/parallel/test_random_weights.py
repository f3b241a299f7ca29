"""The shapes and the made-up weights that benchmarks use."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from jaxllm.diagnostics.random_weights import random_checkpoint
from jaxllm.kernels.matrix import expand
from jaxllm.models.build import _overlapped

SHAPES = Path(__file__).resolve().parents[2] / "configs" / "models"


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("llama-3.2-1b", 1_235_814_400),
        ("llama-3.1-8b", 8_030_261_248),
        ("llama-3.1-70b", 70_553_706_496),
        ("qwen3-8b", 8_190_735_360),
    ],
)
def test_a_shape_has_its_published_number_of_parameters(name, published):
    shapes = random_checkpoint(SHAPES / f"{name}.json").config.tensor_shapes()
    assert sum(map(math.prod, shapes.values())) == published


@pytest.mark.parametrize(
    ("quantize", "name", "kind"),
    [
        (None, "up", None),
        ("q8_0", "up", "q8_0"),
        ("q4_0", "up", "q4_0"),
        ("q4_k_m", "up", "q4_k"),
        ("q4_k_m", "value", "q6_k"),
    ],
)
def test_weights_are_of_a_trained_size(tmp_path, quantize, name, kind):
    settings = json.loads((SHAPES / "tiny.json").read_text()) | {"hidden_size": 512}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    matrix = random_checkpoint(tmp_path, quantize).read(f"layers.1.{name}.weight")
    if kind:
        assert matrix.kind == kind
        matrix = expand(kind, {name: plane.T for name, plane in matrix.planes.items()})
    values = np.asarray(matrix, np.float32)
    assert abs(values.mean()) < 0.001 and 0.019 < values.std() < 0.021


def test_q4_k_m_has_more_bits_in_the_head_and_in_half_of_the_layers():
    kinds = random_checkpoint(SHAPES / "llama-3.1-8b.json", "q4_k_m").kinds
    layers = [0, 1, 2, 3, 6, 9, 12, 15, 18, 21, 24, 27, 28, 29, 30, 31]
    wider = {f"layers.{index}.{name}.weight" for index in layers for name in ("value", "down")}
    assert {name for name, kind in kinds.items() if kind == "q6_k"} == wider | {"head.weight"}
    assert set(kinds.values()) == {"float32", "q4_k", "q6_k"}


def test_operations_are_counted_as_torch_counts_them():
    import torch
    import transformers
    from torch.utils.flop_counter import FlopCounterMode

    settings = json.loads((SHAPES / "tiny.json").read_text())
    config = transformers.AutoConfig.for_model(**settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(torch.zeros((1, 24), dtype=torch.long), logits_to_keep=1)
    counts = {str(op): count for op, count in counter.get_flop_counts()["Global"].items()}
    # torch multiplies whole squares of scores, of which a token needs just those up to its own.
    wanted = counts["aten.mm"] + counts["aten.bmm"] * 25 / 48
    counted = random_checkpoint(SHAPES / "tiny.json").config.prefill_operations(24)
    assert counted == pytest.approx(wanted, abs=2 * 24 * 32)  # torch's rope is a product too


def test_overlapped_loading_keeps_the_order_and_reads_little_ahead():
    source = iter(range(100))
    results = _overlapped(str, source)
    assert next(results) == "0"
    assert (skipped := next(source)) < 12
    assert list(results) == [str(n) for n in range(1, 100) if n != skipped]
