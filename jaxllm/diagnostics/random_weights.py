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
from jaxllm.checkpoints.weights.quantize import quantized
from jaxllm.errors import ModelError
from jaxllm.kernels.quantized import FORMATS, Tensor
from jaxllm.models.families import model_config
from jaxllm.models.layers.kind import TensorSpec
from jaxllm.text.tokenizer import Tokenizer

_SPREAD = 0.02  # of the weights
_PERIOD = 100_003  # a prime keeps rows from repeating, without drawing billions of numbers
_MATRICES_A_LAYER = 5  # of distinct shapes


def random_checkpoint(shape: str | os.PathLike[str], quantize: str | None = None) -> Checkpoint:
    """`shape` is a Hugging Face config.json, or its folder. Weights are bf16 unless quantized."""
    path = Path(shape).expanduser()
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises on a name that is too long)
        raise ModelError(
            f"{shape} does not exist; random weights need a shape, as in configs/models"
        )
    settings = read_json(path / "config.json" if path.is_dir() else path)
    config = model_config(settings)
    # Layers get equal weights. Each has its own copy on the device, so speed is not affected.
    noise = functools.lru_cache(_MATRICES_A_LAYER)(_noise)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))

    def stored(kinds: dict[str, str]) -> StoredModel:
        def tensor(name: str, spec: TensorSpec) -> LazyTensor:
            if spec.part == "whole":
                constant = partial(np.full, spec.shape, name.endswith("weight"), np.float32)
                return LazyTensor("float32", spec.shape, constant)
            kind = kinds.get(name, "bfloat16")
            return LazyTensor(kind, spec.shape, partial(noise, kind, spec.shape))

        tensors = {name: tensor(name, spec) for name, spec in config.tensors().items()}
        return StoredModel(settings, config, tensors, (), lambda: Tokenizer(words, end_tokens=()))

    # Quantized only to learn which type each tensor would get.
    chosen = quantized(stored({}), quantize).tensors if quantize else {}
    return stored({name: tensor.kind for name, tensor in chosen.items()}).checkpoint()


def _noise(kind: str, shape: tuple[int, ...]) -> Tensor:
    random = np.random.default_rng(0)
    planes = {}
    values: np.ndarray
    for name, (size, dtype) in plane_layout(kind, shape).items():
        if kind not in FORMATS:
            values = random.normal(0, _SPREAD, _PERIOD)
        elif name == "d":  # of either sign, so that the weights' mean is zero
            values = random.choice([-1, 1], _PERIOD) * _SPREAD * 12**0.5 / 2 ** FORMATS[kind].bits
        else:
            values = random.integers(1 << 32, size=_PERIOD)
        planes[name] = np.resize(values.astype(dtype), size)
    return from_planes(kind, planes)
