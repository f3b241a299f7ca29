"""The factors that a GGUF file keeps beside its NVFP4 matrices."""

import logging
import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from jaxllm.checkpoints.weights import LazyTensor, from_planes, planes_of
from jaxllm.errors import ModelError
from jaxllm.kernels.quantized import Tensor, without_block


def with_scales(found: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Each `NAME.scale` becomes the factor of `NAME.weight`."""
    tensors, rounds_inputs = dict(found), False
    for name, matrix in found.items():
        if without_block(matrix.kind) != "nvfp4":
            continue
        stem = name.removesuffix(".weight")
        rounds_inputs |= tensors.pop(f"{stem}.input_scale", None) is not None
        if scale := tensors.pop(f"{stem}.scale", None):
            if (scale.kind, scale.shape) != ("float32", (math.prod(matrix.shape[:-2]),)):
                raise ModelError(f"tensor {stem}.scale must be one float32 for each matrix")
            tensors[name] = LazyTensor(matrix.kind, matrix.shape, partial(_scaled, matrix, scale))
    if rounds_inputs:
        logging.getLogger("jaxllm").warning(
            "the file has scales for NVFP4 activations; jaxllm takes only the weights from it"
        )
    return tensors


def _scaled(matrix: LazyTensor, scale: LazyTensor) -> Tensor:
    planes, factors = planes_of(matrix.read()), np.reshape(scale.read(), (*matrix.shape[:-2], 1, 1))  # type: ignore[arg-type]
    return from_planes(matrix.kind, planes | {"d": planes["d"] * factors})
