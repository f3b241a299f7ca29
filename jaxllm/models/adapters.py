"""Low-rank adapters beside the weights of a model.

They are never merged into the weights, which may be quantized. Each is two more products in the
model's own kernels, and so as exact as any other.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash
from jaxtyping import Float

from jaxllm.models.model import Model


class Factors(NamedTuple):
    """A linear layer gains `up @ down`."""

    down: Float[np.ndarray, "rank inputs"]
    up: Float[np.ndarray, "outputs rank"]


@dataclass(frozen=True)
class Adapter:
    factors: dict[tuple[int, str], Factors]  # by layer, and name in that layer

    @property
    def digest(self) -> str:
        hasher = xxhash.xxh3_128()
        for place, (down, up) in sorted(self.factors.items()):
            hasher.update(f"{place} {len(down)}".encode() + down.tobytes() + up.tobytes())
        return hasher.hexdigest()


def attach(model: Model, adapter: Adapter) -> Model:
    """A model that shares its weights with `model`, which is left as it was."""
    layers = tuple(dict(layer) for layer in model.layers)
    for (layer, name), (down, up) in adapter.factors.items():
        packed = model.kernels.pack(down), model.kernels.pack(up)
        layers[layer][name] = layers[layer][name]._replace(adapter=packed)
    return model.replace(layers=layers)
