"""Finding a model's multi-token prediction head among the tensors that the model leaves unread."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from jaxllm.checkpoints.checkpoint import Inventory, StoredModel
from jaxllm.checkpoints.names import find_tensors
from jaxllm.checkpoints.weights import LazyTensor
from jaxllm.kernels.interface import Heads
from jaxllm.models.families.family import TensorNames
from jaxllm.models.mtp import MtpConfig


def with_mtp(
    model: StoredModel, names: TensorNames, stored: Mapping[str, LazyTensor]
) -> StoredModel:
    """Notes the head, if there is one. Nothing in it is checked or read until it is asked for."""
    renamed = {names.mtp(name, model.config): tensor for name, tensor in stored.items()}
    own = {name: tensor for name, tensor in renamed.items() if name}
    if not own or not model.config.owners(Heads):
        return model
    shared = {
        name: tensor
        for name, tensor in stored.items()
        if names.others.get(name.removesuffix(".weight")) in ("embedding", "head")
    }
    return replace(model, mtp=partial(_open, model, names, shared, own))


def _open(
    model: StoredModel,
    names: TensorNames,
    shared: Mapping[str, LazyTensor],
    own: Mapping[str, LazyTensor],
) -> StoredModel:
    config = MtpConfig.of(model.config)
    inventory = Inventory({**shared, **own}, "the multi-token prediction head")
    tensors = find_tensors(config, replace(names, unused=lambda name, config: False), inventory)
    inventory.refuse_leftovers(shared.__contains__)
    return replace(model, config=config, tensors=tensors)
