"""From an adapter on the decoder's matrices back to one on the modules of transformers' model."""

import numpy as np

from jaxllm.checkpoints.checkpoint import Checkpoint
from jaxllm.checkpoints.peft import arithmetic
from jaxllm.checkpoints.peft.modules import Module, Modules, layers_of, list_modules, names_of
from jaxllm.checkpoints.weights.codes import values
from jaxllm.errors import InputError
from jaxllm.models.adapters import OUTSIDE, Adapter, Factors, Place, tensor_name


def by_module(checkpoint: Checkpoint) -> tuple[dict[str, Factors], dict[str, np.ndarray]]:
    """The factors, and DoRA's magnitudes if it has any."""
    assert checkpoint.adapter
    adapter, factors, magnitudes = checkpoint.adapter, {}, {}
    left = set(adapter.factors)
    for module in _linear_layers(checkpoint):
        places = [(module.layer, role) for role in module.outputs]
        if left.intersection(places):
            left -= set(places)
            factors[module.name] = _joined(module, adapter)
            if adapter.scales:
                lengths = np.concatenate([_lengths(checkpoint, adapter, x) for x in places])
                magnitudes[module.name] = _in_order(module, lengths)
    if left:
        raise InputError(
            f"the adapter on {tensor_name(min(left))} cannot be written for PEFT, which has no "
            "plain linear layer there; save the merged model, or keep the adapter's params"
        )
    return factors, magnitudes


def _linear_layers(checkpoint: Checkpoint) -> list[Module]:
    """Where several names fit one matrix, the right one comes first."""
    names, layers, modules = names_of(checkpoint), layers_of(checkpoint), Modules(checkpoint)
    tables = {**names.linears, **names.others}.items()
    # `list_modules` knows which output projection a layer has. A router is a bare parameter.
    kinds = [kind for kind, roles in tables if roles not in ("output", "router")]
    count = len(checkpoint.config.layers)
    others = [*(f"{layers}.{layer}.{kind}" for layer in range(count) for kind in kinds), "lm_head"]
    found = [*list_modules(checkpoint, mlp=False), *map(modules.find, others)]
    return [module for module in found if module and not module.reshaped]


def _joined(module: Module, adapter: Adapter) -> Factors:
    """Matrices of one fused module share the ranks of a `down` that they have in common."""
    parts = {role: adapter.factors.get((module.layer, role)) for role in module.outputs}
    downs = {part.down.tobytes(): part.down for part in parts.values() if part}

    def block(role: str, key: bytes) -> np.ndarray:
        if (part := parts[role]) and part.down.tobytes() == key:
            return part.up
        return np.zeros((module.outputs[role], len(downs[key])), np.float32)

    up = np.block([[block(role, key) for key in downs] for role in parts])
    return Factors(np.concatenate([*downs.values()]), _in_order(module, up))


def _in_order(module: Module, rows: np.ndarray) -> np.ndarray:
    return rows if module.rows is None else rows[np.argsort(module.rows)]


def _lengths(checkpoint: Checkpoint, adapter: Adapter, place: Place) -> np.ndarray:
    """Of the rows of a matrix with its adapter, which PEFT stores where we keep a scale."""
    tied = place == (OUTSIDE, "head") and checkpoint.config.tied
    weight = values(checkpoint.read("embedding.weight" if tied else tensor_name(place)))
    ones = np.ones(len(weight), np.float32)
    return adapter.scales[place] / arithmetic.dora_scales(weight, adapter.factors[place], ones)
