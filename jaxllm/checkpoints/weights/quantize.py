"""Quantizing at load."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np

from jaxllm.checkpoints.checkpoint import StoredModel
from jaxllm.checkpoints.weights import FLOATS, LazyTensor, by_row_chunks
from jaxllm.checkpoints.weights.codes import values
from jaxllm.checkpoints.weights.ggml_blocks import to_planes
from jaxllm.checkpoints.weights.released import FAMILIES, ONCE_FLOAT32
from jaxllm.errors import ModelError
from jaxllm.kernels.quantized import FORMATS, Quantized, Tensor
from jaxllm.models.config import ModelConfig

KINDS = ("q8_0", "q4_0")


def quantize_matrix(matrix: np.ndarray, kind: str) -> Tensor:
    """The values of llama.cpp's quantizer, for a matrix or a stack of them."""
    import gguf

    rows, ggml_type = matrix.reshape(-1, matrix.shape[-1]), kind.upper()

    def convert(chunk: slice) -> Quantized:
        with np.errstate(all="ignore"):
            blocks = gguf.quantize(
                rows[chunk].astype(np.float32), gguf.GGMLQuantizationType[ggml_type]
            )
        result = to_planes(blocks, ggml_type, rows.shape[1])
        if not np.isfinite(result.planes["d"]).all():
            raise ModelError(f"weights that are NaN, infinite or huge cannot be stored as {kind}")
        return result

    return by_row_chunks(kind, matrix.shape, convert)


def chosen_kinds(config: ModelConfig, kind: str) -> dict[str, str]:
    """The matrices that quantizing to `kind` changes, and what each becomes."""
    # Errors in the output matrix reach the logits undamped, so llama.cpp also gives it more bits.
    output = "embedding.weight" if config.tied else "head.weight"
    return {
        name: "q8_0" if name == output else kind
        for name, spec in config.tensors().items()
        if spec.part == "panels" and spec.quantizable and spec.shape[-1] % FORMATS[kind].block == 0
    }


def quantized(model: StoredModel, kind: str) -> StoredModel:
    tensors, chosen = dict(model.tensors), chosen_kinds(model.config, kind)
    # Released fingerprints rest on quantizing the types that were then held as float32.
    sources = {*FLOATS, *(ONCE_FLOAT32 if model.settings.get("model_type") in FAMILIES else ())}
    targets = {name: x for name, x in chosen.items() if tensors[name].kind in sources}

    def make(name: str) -> Tensor:
        source = model.tensors[name].read()
        floats = values(source) if isinstance(source, Quantized) else source
        return quantize_matrix(floats, targets[name])

    for name, target in targets.items():
        tensors[name] = LazyTensor(target, tensors[name].shape, partial(make, name))
    if already := {tensor.kind for tensor in model.tensors.values()} - sources:
        kinds = ", ".join(sorted(already))
        logging.getLogger("jaxllm").warning("tensors that are already %s stay as they are", kinds)
    return replace(model, tensors=tensors)
