"""Low-rank adapters beside the weights of a model.

They are never merged into the weights, which may be quantized. Each is two more products in the
model's own kernels, and so as exact as any other.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xxhash
from jaxtyping import Float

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


def attach(model: Model, adapter: Adapter) -> Model:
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
