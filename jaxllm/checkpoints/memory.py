"""A model from a config and tensors that are already in memory."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxllm.checkpoints import huggingface
from jaxllm.checkpoints.checkpoint import StoredModel
from jaxllm.checkpoints.weights import FLOATS, LazyTensor
from jaxllm.errors import InputError, ModelError
from jaxllm.models.families import model_config, text_settings
from jaxllm.text.tokenizer import Tokenizer

_SOURCE = "the dict of tensors"


def open_model(
    config: Any, tensors: Any, tokenizer: Callable[[], Tokenizer], context: int | None
) -> StoredModel:
    """The tensors have transformers' names and arrangement, or those of `Model.params`."""
    given = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(given, Mapping):
        raise InputError(f"with tensors=, the model is a config or its dict, not {config!r:.40}")
    if not isinstance(tensors, Mapping):
        raise InputError(f"tensors must be a dict of arrays by name, not {type(tensors).__name__}")
    lazy = {str(name): _lazy(name, array) for name, array in tensors.items()}
    if "final_norm.weight" not in lazy:
        return huggingface.stored_model(given, lazy, _SOURCE, context, tokenizer)
    for name in sorted(name for name, x in lazy.items() if x.kind not in FLOATS):
        raise ModelError(f"tensor {name} has the unsupported type {lazy[name].kind}")
    settings = text_settings(given)
    model = StoredModel(settings, model_config(settings, context), lazy, (), tokenizer)
    for name in sorted(lazy.keys() - model.config.tensors().keys()):
        raise ModelError(f"{_SOURCE} has a tensor, {name!r}, that its settings do not account for")
    return model


def _lazy(name: str, array: Any) -> LazyTensor:
    if not isinstance(array, np.ndarray | jax.Array) and not hasattr(array, "detach"):
        kind = type(array).__name__
        raise InputError(f"tensor {name} must be a NumPy, JAX or PyTorch array, not {kind}")
    kind = str(array.dtype).removeprefix("torch.")
    return LazyTensor(kind, tuple(array.shape), partial(_copy, array, kind))


def _copy(array: Any, kind: str) -> np.ndarray:
    """A CPU would adopt the caller's own memory, which an optimizer may go on to change."""
    if hasattr(array, "detach"):  # PyTorch, which cannot give NumPy a bfloat16
        array = array.detach().cpu().float().numpy()
    return np.array(array, FLOATS[kind], order="C")
