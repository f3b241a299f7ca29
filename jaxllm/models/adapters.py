"""Low-rank adapters beside the weights of a model.

They are never merged into the weights, which may be quantized. Each is two more products in the
model's own kernels, and so as exact as any other.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash
from jaxtyping import Float

from jaxllm.errors import InputError
from jaxllm.kernels import Kernels
from jaxllm.models import parameters
from jaxllm.models.layers.adapter_stack import AdapterStack

if TYPE_CHECKING:
    from jaxllm.models.model import Model

OUTSIDE = -1  # the layer of the embeddings, the head and the like
Place = tuple[int, str]  # a layer, and a name in it

TABLES = ("embedding", "positions", "layer_embedding")  # which are looked up, not multiplied
_FIELDS = {"embedding": "embedding", "positions": "position_embedding", "head": "head"}


class Factors(NamedTuple):
    """A linear layer, or each of a stack, gains `up @ down`. An embedding's `down` is a table."""

    down: Float[np.ndarray, "*experts rank inputs"] | Float[np.ndarray, "vocab rank"]
    up: Float[np.ndarray, "*experts outputs rank"]


@dataclass(frozen=True)
class Adapter:
    factors: dict[Place, Factors]
    scales: dict[Place, Float[np.ndarray, " outputs"]] = field(default_factory=dict)  # DoRA's

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for pair in self.factors.values() for x in pair)

    @cached_property
    def digest(self) -> str:
        hasher = xxhash.xxh3_128()
        for place, (down, up) in sorted(self.factors.items()):
            hasher.update(f"{place} {len(down)}".encode() + down.tobytes() + up.tobytes())
            hasher.update(self.scales[place].tobytes() if place in self.scales else b"")
        return hasher.hexdigest()


def tensor_name(place: Place) -> str:
    layer, name = place
    return f"{name}.weight" if layer == OUTSIDE else f"layers.{layer}.{name}.weight"


def fresh_factors(shape: Sequence[int], rank: int, random: np.random.RandomState) -> Factors:
    """As PEFT starts a linear layer's, so that they change nothing at first."""
    *stack, outputs, inputs = shape
    down = random.uniform(-1, 1, (*stack, rank, inputs)) / math.sqrt(inputs)
    return Factors(down.astype(np.float32), np.zeros((*stack, outputs, rank), np.float32))


def fresh(model: "Model", patterns: Sequence[str], rank: int, seed: int) -> Adapter:
    for name, value, least in ("rank", rank, 1), ("seed", seed, 0):
        if not isinstance(value, int | np.integer) or not least <= value < 2**32:
            raise InputError(f"{name} must be a whole number from {least} up, not {value!r:.40}")
    if any(".lora_" in name for name in parameters.entries(model)):
        raise InputError("the model has an adapter already, and cannot take another")
    specs = {name: x for name, x in model.config.tensors().items() if x.part == "panels"}
    specs.setdefault("head.weight", specs["embedding.weight"])
    plain = [name for name, x in specs.items() if x.quantizable and len(x.shape) == 2]
    chosen = parameters.matching(specs if patterns else plain, patterns or ["layers.*"])

    factors, random = {}, np.random.RandomState(seed)  # whose numbers no release of NumPy changes
    for name in chosen:
        *path, role, _ = name.split(".")
        shape = specs[name].shape
        down, up = fresh_factors(shape[::-1] if role in TABLES else shape, rank, random)
        down = down.T.copy() if role in TABLES else down
        factors[int(path[1]) if path else OUTSIDE, role] = Factors(down, up)
    return Adapter(factors)


def attach(model: "Model", adapter: Adapter) -> "Model":
    """A model that shares its weights with `model`, which is left as it was."""
    kernels, fields = model.kernels, {}
    for place, factors in adapter.factors.items():
        scale = None if place not in adapter.scales else kernels.put(adapter.scales[place])
        fields[place] = {"adapter": _packed(kernels, place, factors), "adapter_scale": scale}
    return _with_fields(model, fields)


def stacked(kernels: Kernels, adapters: Sequence[Adapter]) -> dict[Place, tuple[AdapterStack, ...]]:
    """On the device, and numbered in this order. Padding a rank would change the order of sums."""
    groups: dict[Place, dict[tuple[int, bool], list[int]]] = {}
    for number, adapter in enumerate(adapters):
        for place, factors in adapter.factors.items():
            kind = factors.up.shape[-1], place in adapter.scales
            groups.setdefault(place, {}).setdefault(kind, []).append(number)

    def stack(place: Place, members: list[int]) -> AdapterStack:
        own = [adapters[number] for number in members]
        factors = Factors(*map(np.stack, zip(*(x.factors[place] for x in own), strict=True)))
        scales = [x.scales[place] for x in own if place in x.scales]
        packed = (
            *_packed(kernels, place, factors),
            kernels.put(np.stack(scales)) if scales else None,
        )
        return AdapterStack(*packed, tuple(members))

    return {place: tuple(stack(place, x) for x in own.values()) for place, own in groups.items()}


def attach_stacks(model: "Model", stacks: Mapping[Place, tuple[AdapterStack, ...]]) -> "Model":
    """A model whose `adapters` must then say which of them each sequence takes."""
    return _with_fields(model, {place: {"stacks": own} for place, own in stacks.items()})


def _packed(kernels: Kernels, place: Place, factors: Factors) -> tuple[Any, Any]:
    down = kernels.put(factors.down) if place[1] in TABLES else kernels.pack(factors.down)
    return down, kernels.pack(factors.up)


def _with_fields(model: "Model", changes: Mapping[Place, dict[str, Any]]) -> "Model":
    layers = tuple(dict(layer) for layer in model.layers)
    outside = model.others | {name: getattr(model, x) for name, x in _FIELDS.items()}
    if {(OUTSIDE, "embedding"), (OUTSIDE, "head")} & changes.keys():
        outside["head"] = model.head or model.embedding  # one matrix, and an adapter for each use
    for (layer, name), new in changes.items():
        owner = outside if layer == OUTSIDE else layers[layer]
        owner[name] = owner[name]._replace(**new)
    fields = {x: outside.pop(name) for name, x in _FIELDS.items()}
    return model.replace(layers=layers, others=outside, **fields)
