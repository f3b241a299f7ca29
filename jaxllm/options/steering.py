"""A request's steering vectors."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash
from jaxtyping import Float

from jaxllm.errors import InputError
from jaxllm.models import points
from jaxllm.models.config import ModelConfig
from jaxllm.tracing import digest

Vector = Float[np.ndarray, " hidden"]


class Steering(Mapping[str, Vector]):
    """By the name of a point, what is added there for every token. It holds copies, in float32."""

    def __init__(self, vectors: Mapping[Any, Any]) -> None:
        self._vectors = {name: _vector(name, x) for name, x in vectors.items()}
        parts = sorted(f"{name} {digest(x)}" for name, x in self._vectors.items())
        self.digest = xxhash.xxh3_64_hexdigest(" ".join(parts).encode(errors="replace"))

    def __getitem__(self, name: str) -> Vector:
        return self._vectors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._vectors)

    def __len__(self) -> int:
        return len(self._vectors)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Steering) and self.digest == other.digest

    def for_model(self, config: ModelConfig) -> "Steering":
        """With its names and sizes checked, and each pattern replaced by its points."""
        known, vectors = points.of_floats(points.editable(config)), {}
        for pattern, vector in self.items():
            if len(vector) != config.hidden_size:
                raise InputError(
                    f"the steering vector of {pattern!s:.60} has {len(vector)} numbers, "
                    f"but the model's hidden size is {config.hidden_size}"
                )
            for name in points.matching(known, [pattern], "steer"):
                if name in vectors:
                    raise InputError(f"steer has two vectors for {name}; give their sum")
                vectors[name] = vector
        return self if vectors.keys() == self.keys() else Steering(vectors)

    def record(self) -> dict[str, dict[str, Any]]:
        """For a result: enough to tell vectors apart."""
        return {k: {"digest": digest(x), "norm": math.hypot(*x.tolist())} for k, x in self.items()}

    def to_json(self) -> dict[str, list[float]]:
        return {name: vector.tolist() for name, vector in self.items()}


def _vector(name: Any, given: Any) -> Vector:
    try:
        with np.errstate(over="ignore"):
            vector = np.asarray(given).astype(np.float32, casting="same_kind")
    except (TypeError, ValueError):
        vector = np.full(1, np.nan)
    if vector.ndim != 1:
        raise InputError(f"the steering vector of {name!s:.60} must have one axis: {vector.shape}")
    if not np.isfinite(vector).all():
        raise InputError(f"the steering vector of {name!s:.60} must hold only finite numbers")
    vector.flags.writeable = False
    return vector
