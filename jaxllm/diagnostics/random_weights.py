"""A model of any shape with random weights, to measure speed without a download."""

import functools
import os
from functools import partial
from pathlib import Path

import numpy as np
import tokenizers

from jaxllm.checkpoints import Checkpoint
from jaxllm.checkpoints.checkpoint import StoredModel
from jaxllm.checkpoints.reading import read_json
from jaxllm.checkpoints.weights import LazyTensor, from_planes, plane_layout
from jaxllm.checkpoints.weights.quantize import chosen_kinds
from jaxllm.errors import ModelError
from jaxllm.kernels.quantized import FORMATS, Tensor
from jaxllm.models.config import ModelConfig
from jaxllm.models.families import model_config, text_settings
from jaxllm.models.layers.kind import TensorSpec
from jaxllm.text.tokenizer import Tokenizer

_SPREAD = 0.02  # of the weights
_PERIOD = 100_003  # a prime keeps rows from repeating, without drawing billions of numbers
_MATRICES_A_LAYER = 7  # of distinct shapes and types
_GROUP_SCALE = 8  # of every group of a K type


def random_checkpoint(shape: str | os.PathLike[str], quantize: str | None = None) -> Checkpoint:
    """`shape` is a Hugging Face config.json, or its folder. Weights are bf16 unless quantized."""
    path = Path(shape).expanduser()
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises on a name that is too long)
        raise ModelError(
            f"{shape} does not exist; random weights need a shape, as in configs/models"
        )
    settings = text_settings(read_json(path / "config.json" if path.is_dir() else path))
    config = model_config(settings)
    # Layers get equal weights. Each has its own copy on the device, so speed is not affected.
    noise = functools.lru_cache(_MATRICES_A_LAYER)(_noise)
    kinds: dict[str, str] = {}
    if quantize:
        kinds = _q4_k_m(config) if quantize == "q4_k_m" else chosen_kinds(config, quantize)

    def tensor(name: str, spec: TensorSpec) -> LazyTensor:
        if spec.part == "whole":
            constant = partial(np.full, spec.shape, name.endswith("weight"), np.float32)
            return LazyTensor("float32", spec.shape, constant)
        kind = kinds.get(name, "bfloat16")
        return LazyTensor(kind, spec.shape, partial(noise, kind, spec.shape))

    tensors = {name: tensor(name, spec) for name, spec in config.tensors().items()}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    tokenizer = partial(Tokenizer, words, end_tokens=())
    return StoredModel(settings, config, tensors, (), tokenizer).checkpoint()


def _q4_k_m(config: ModelConfig) -> dict[str, str]:
    """llama.cpp's mix, which has more bits in the output matrix and in half of two others."""
    depth, shapes, kinds = len(config.layers), config.tensor_shapes(), chosen_kinds(config, "q4_0")
    for index in range(depth):
        if not depth // 8 <= index < 7 * depth // 8 or (index - depth // 8) % 3 == 2:
            wider = kinds.keys() & {f"layers.{index}.{x}.weight" for x in ("value", "down")}
            kinds |= dict.fromkeys(wider, "q8_0")
    # A K type needs rows that divide by 256.
    fitting, fallback = {"q4_0": "q4_k", "q8_0": "q6_k"}, {"q4_0": "q5_0", "q8_0": "q8_0"}
    return {name: (fallback if shapes[name][-1] % 256 else fitting)[x] for name, x in kinds.items()}


def _noise(kind: str, shape: tuple[int, ...]) -> Tensor:
    random, layout = np.random.default_rng(0), plane_layout(kind, shape)
    planes: dict[str, np.ndarray] = {}
    values: np.ndarray
    for name, (size, dtype) in layout.items():
        if kind not in FORMATS:
            values = random.normal(0, _SPREAD, _PERIOD)
        elif name == "d":  # of either sign, so that the weights' mean is zero
            values = random.choice([-1, 1], _PERIOD) * _SPREAD * 12**0.5 / 2 ** FORMATS[kind].bits
            values /= _GROUP_SCALE if "scales" in layout else 1
        elif name == "dmin":  # which centres the codes on zero
            values = planes["d"] * (2 ** FORMATS[kind].bits - 1) / 2
        elif name in ("scales", "mins"):
            values = np.full(_PERIOD, _GROUP_SCALE)
        else:
            values = random.integers(1 << 32, size=_PERIOD)
        planes[name] = np.resize(values.astype(dtype), size)
    return from_planes(kind, planes)
