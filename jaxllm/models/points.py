"""The named points of the forward pass, at which it can be read and edited."""

import difflib
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp

from jaxllm.errors import InputError
from jaxllm.models.config import ModelConfig

EMBEDDING, FINAL_NORM = "embedding", "final_norm"


def listed(config: ModelConfig) -> dict[str, jax.ShapeDtypeStruct]:
    """What one token has at each point, in the order of the forward pass."""
    stream = jax.ShapeDtypeStruct((config.hidden_size,), jnp.float32)
    points = {EMBEDDING: stream}
    for index, layer in enumerate(config.layers):
        for block in layer.blocks:
            if chosen := block.kind.experts_chosen:
                points[f"layers.{index}.experts"] = jax.ShapeDtypeStruct((chosen,), jnp.int32)
            points[f"layers.{index}.{block.name}"] = stream
        points[f"layers.{index}.residual"] = stream
    return points | {FINAL_NORM: stream}


def editable(config: ModelConfig) -> dict[str, jax.ShapeDtypeStruct]:
    """All but the final norm, which is computed as part of the head."""
    return {name: x for name, x in listed(config).items() if name != FINAL_NORM}


def of_floats(points: dict[str, jax.ShapeDtypeStruct]) -> list[str]:
    return [name for name, x in points.items() if x.dtype == jnp.float32]


def matching(known: Iterable[str], patterns: Iterable[Any], verb: str) -> list[str]:
    """The points that names or patterns such as "layers.*.residual" stand for."""
    names, found = list(known), []
    for pattern in patterns:
        if not (own := [x for x in names if isinstance(pattern, str) and fnmatchcase(x, pattern)]):
            close = difflib.get_close_matches(str(pattern)[:60], names, 1, 0.75)
            hint = f" (did you mean {close[0]}?)" if close else ""
            raise InputError(
                f"there is no point {pattern!r:.60} to {verb}{hint}; there are {_summary(names)}"
            )
        found += own
    return list(dict.fromkeys(found))


def kind_of(name: str) -> str:
    """The name without its layer."""
    return name.rpartition(".")[2]


def _summary(names: list[str]) -> str:
    layers: dict[str, list[str]] = {}
    for name in names:
        layers.setdefault(re.sub(r"\d+", "{}", name), []).extend(re.findall(r"\d+", name))

    def span(numbers: list[str]) -> str:
        whole = len(numbers) > 2 and int(numbers[-1]) - int(numbers[0]) == len(numbers) - 1
        text = f"{numbers[0]}..{numbers[-1]}" if whole else ",".join(numbers)
        return f"{{{text}}}" if len(numbers) > 1 else text

    return ", ".join(form.format(span(numbers)) for form, numbers in layers.items())
