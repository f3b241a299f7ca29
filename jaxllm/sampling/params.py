"""What the user chose. Every value is traced, so a new one never recompiles."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int, UInt32

from jaxllm.errors import InputError

# The stages in their default order, with llama.cpp's names and letters.
STAGES = {
    "penalties": "e",
    "dry": "d",
    "top_n_sigma": "s",
    "top_k": "k",
    "typ_p": "y",
    "top_p": "p",
    "min_p": "m",
    "xtc": "x",
    "temperature": "t",
}
_ALIASES = {"typical": "typ_p", "typical_p": "typ_p", "temp": "temperature"}


def stage_names(stages: str | Iterable[str]) -> tuple[str, ...]:
    """Reads a list of names, "top_k;temperature", or letters such as "kt"."""
    by_letter = {letter: name for name, letter in STAGES.items()}
    if isinstance(stages, str):
        lettered = set(stages) <= set(by_letter) and stages not in _ALIASES
        stages = map(by_letter.__getitem__, stages) if lettered else stages.split(";")
    spelled = [str(name).strip().lower().replace("-", "_") for name in stages]
    names = tuple(_ALIASES.get(name, name) for name in spelled if name)
    for name in names:
        if name not in STAGES:
            raise InputError(f"unknown sampler {name!r}; choose from {', '.join(STAGES)}")
        if names.count(name) > 1:
            raise InputError(f"sampler {name!r} is listed twice")
    return names


def order(stages: str | Iterable[str] = tuple(STAGES)) -> Int[np.ndarray, " stages"]:
    """The value of `SamplerParams.order` that runs these stages, and no others."""
    codes = [list(STAGES).index(name) for name in stage_names(stages)]
    return np.array(codes + [-1] * (len(STAGES) - len(codes)), np.int32)


class Breakers(NamedTuple):
    """The token sequences that end a repetition for DRY: a head, then one of the tails."""

    heads: UInt32[Array, " vocab"]  # bit i: this token, followed by tail i, is a breaker
    tails: Int[Array, "32 longest"]  # padded with -1; tail 0 is empty


Real = Any  # a float, or a scalar array
Whole = Any  # an int, or a scalar array


class SamplerParams(struct.PyTreeNode):
    """By default nothing is filtered, and tokens are drawn from the model's own distribution."""

    temperature: Real = 1.0
    top_k: Whole = 0
    top_p: Real = 1.0
    min_p: Real = 0.0
    typical_p: Real = 1.0
    top_n_sigma: Real = -1.0
    min_keep: Whole = 0
    repeat_last_n: Whole = 64
    repeat_penalty: Real = 1.0
    frequency_penalty: Real = 0.0
    presence_penalty: Real = 0.0
    dry_multiplier: Real = 0.0
    dry_base: Real = 1.75
    dry_allowed_length: Whole = 2
    dry_penalty_last_n: Whole = -1
    xtc_probability: Real = 0.0
    xtc_threshold: Real = 0.1
    dynatemp_range: Real = 0.0
    dynatemp_exponent: Real = 1.0
    mirostat: Whole = 0
    mirostat_tau: Real = 5.0
    mirostat_eta: Real = 0.1
    order: Int[Array | np.ndarray, " stages"] = dataclasses.field(default_factory=order)
    logit_bias: Float[Array | np.ndarray, " vocab"] | None = None
    dry_breakers: Breakers | None = None

    def with_fixed_types(self) -> "SamplerParams":
        """The same values as float32 and int32, so that 1 and 1.0 share compiled code."""

        def convert(value: Any, default: float) -> Any:
            arrays = jnp if isinstance(value, jax.Array) else np
            return arrays.asarray(value, np.float32 if isinstance(default, float) else np.int32)

        return self.replace(
            **{name: convert(getattr(self, name), x) for name, x in SCALARS.items()}
        )


SCALARS: dict[str, float] = {
    field.name: field.default
    for field in dataclasses.fields(SamplerParams)
    if isinstance(field.default, int | float)
}
