"""Low-rank adapters beside the weights of a model.

They are never merged into the weights, which may be quantized. Each is two more products in the
model's own kernels, and so as exact as any other.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xxhash
from jaxtyping import Float

from jaxllm.errors import InputError
from jaxllm.models import parameters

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
    kernels, layers = model.kernels, tuple(dict(layer) for layer in model.layers)
    outside = model.others | {name: getattr(model, x) for name, x in _FIELDS.items()}
    if {(OUTSIDE, "embedding"), (OUTSIDE, "head")} & adapter.factors.keys():
        outside["head"] = model.head or model.embedding  # one matrix, and an adapter for each use
    for (layer, name), (down, up) in adapter.factors.items():
        owner, scale = (
            outside if layer == OUTSIDE else layers[layer],
            adapter.scales.get((layer, name)),
        )
        owner[name] = owner[name]._replace(
            adapter=((kernels.put if name in TABLES else kernels.pack)(down), kernels.pack(up)),
            adapter_scale=None if scale is None else kernels.put(scale),
        )
    fields = {x: outside.pop(name) for name, x in _FIELDS.items()}
    return model.replace(layers=layers, others=outside, **fields)
