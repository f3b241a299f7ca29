"""A model of any shape with random weights, to measure speed without a download."""

import functools
import os
from functools import partial
from pathlib import Path

import numpy as np
import tokenizers

from jaxllm.checkpoints import Checkpoint
from jaxllm.checkpoints.checkpoint import Weights
from jaxllm.checkpoints.quantize import quantized
from jaxllm.checkpoints.reading import read_json
from jaxllm.checkpoints.tensors import LazyTensor, from_planes, plane_layout
from jaxllm.errors import ModelError
from jaxllm.kernels.quantized import FORMATS, Tensor
from jaxllm.models.families import model_config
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

    def weights(kinds: dict[str, str]) -> Weights:
        def tensor(name: str, size: tuple[int, ...]) -> LazyTensor:
            if len(size) == 1:
                value = name.endswith("weight")
                return LazyTensor("float32", size, partial(np.full, size, value, np.float32))
            kind = kinds.get(name, "bfloat16")
            return LazyTensor(kind, size, partial(noise, kind, size))

        tensors = {name: tensor(name, size) for name, size in config.tensor_shapes().items()}
        return Weights(settings, config, tensors, files=())

    chosen = weights({})
    if quantize:  # only to learn which type each tensor would get
        chosen = weights({name: x.kind for name, x in quantized(chosen, quantize).tensors.items()})
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    return chosen.with_tokenizer(Tokenizer(words, end_tokens=()))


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
