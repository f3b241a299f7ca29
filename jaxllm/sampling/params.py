"""What the user chose. Every value is traced, so a new one never recompiles."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxllm import pytrees
from jaxllm.arrays import integers, is_traced
from jaxllm.display import brief
from jaxllm.errors import InputError
from jaxllm.sampling import min_tokens, mirostat
from jaxllm.sampling.stage import MIN_KEEP
from jaxllm.sampling.stages import STAGES
from jaxllm.sampling.stages.dry import Breakers

STAGE_NAMES = tuple(stage.name for stage in STAGES)
_BY_LETTER = {stage.letter: stage.name for stage in STAGES}
_BY_ALIAS = {alias: stage.name for stage in STAGES for alias in stage.aliases}

SETTINGS = [
    *(x for stage in STAGES for x in stage.settings),
    MIN_KEEP,
    *mirostat.SETTINGS,
    min_tokens.SETTING,
]

# Positional arguments and stored settings rely on this order. Newer settings follow these.
_RELEASED = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "top_n_sigma", "min_keep"),
    *("repeat_last_n", "repeat_penalty", "frequency_penalty", "presence_penalty"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n"),
    *("xtc_probability", "xtc_threshold", "dynatemp_range", "dynatemp_exponent"),
    *("mirostat", "mirostat_tau", "mirostat_eta", "order", "logit_bias", "dry_breakers"),
)
_DEFAULTS = dict.fromkeys(_RELEASED) | {setting.name: setting.default for setting in SETTINGS}
SCALARS: dict[str, float] = {name: x for name, x in _DEFAULTS.items() if x is not None}
# Of the arrays that are not scalars.
_RANKS = {"order": 1, "logit_bias": 1, "heads": 1, "tails": 2, "stop_tokens": 1}


def stage_names(stages: str | Iterable[str]) -> tuple[str, ...]:
    """Reads a list of names, "top_k;temperature", or letters such as "kt"."""
    if isinstance(stages, str):
        lettered = set(stages) <= set(_BY_LETTER) and stages not in _BY_ALIAS
        stages = map(_BY_LETTER.__getitem__, stages) if lettered else stages.split(";")
    spelled = [str(name).strip().lower().replace("-", "_") for name in stages]
    names = tuple(_BY_ALIAS.get(name, name) for name in spelled if name)
    for name in names:
        if name not in STAGE_NAMES:
            raise InputError(f"unknown sampler {name!r}; choose from {', '.join(STAGE_NAMES)}")
        if names.count(name) > 1:
            raise InputError(f"sampler {name!r} is listed twice")
    return names


def order(stages: str | Iterable[str] = STAGE_NAMES) -> Int[np.ndarray, " stages"]:
    """The value of `SamplerParams.order` that runs these stages, and no others."""
    codes = [STAGE_NAMES.index(name) for name in stage_names(stages)]
    return np.array(codes + [-1] * (len(STAGES) - len(codes)), np.int32)


_Fields: Any = type(
    "_Fields",
    (pytrees.PyTreeNode,),
    {"__annotations__": dict.fromkeys(_DEFAULTS, Any), **_DEFAULTS},
)


class SamplerParams(_Fields):
    """A number or scalar array for each of `SETTINGS`, and the arrays below.

    By default nothing is filtered, and tokens are drawn from the model's own distribution. For a
    batch, any of them may have one more axis in front.
    """

    order: Int[Array | np.ndarray, "*#batch stages"] = dataclasses.field(default_factory=order)
    logit_bias: Float[Array | np.ndarray, "*#batch vocab"] | None = None
    dry_breakers: Breakers | None = None
    # Those that `min_tokens` holds back. They may end in padding of -1.
    stop_tokens: Int[Array | np.ndarray, "*#batch stop_tokens"] | None = None

    def __repr__(self) -> str:
        """Shows what is not at its default."""

        def is_default(name: str, x: Any) -> bool:
            default = order() if name == "order" else SCALARS.get(name, np.nan)
            on_host = isinstance(x, int | float | np.ndarray)
            return on_host and np.array_equal(np.float32(x), np.float32(default))

        return brief(self, **{name: x for name, x in vars(self).items() if not is_default(name, x)})

    def with_fixed_types(self) -> "SamplerParams":
        """The same values as float32 and int32, so that 1 and 1.0 share compiled code."""

        def convert(name: str, value: Any, default: float) -> Any:
            if isinstance(default, int):
                return integers(value, name)
            arrays = jnp if isinstance(value, jax.Array) or is_traced(value) else np
            return arrays.asarray(value, np.float32)

        scalars = {name: convert(name, getattr(self, name), x) for name, x in SCALARS.items()}
        stops = None if self.stop_tokens is None else integers(self.stop_tokens)
        return self.replace(**scalars, stop_tokens=stops)

    def rows(self) -> tuple[int, ...]:
        """The shape of the batch: empty if every setting is shared."""
        shapes = {np.shape(x)[: np.ndim(x) - rank] for x, rank in self._with_ranks()} - {()}
        if len(shapes) > 1:
            raise InputError(f"the sampler's settings disagree on the batch: {sorted(shapes)}")
        return next(iter(shapes), ())

    def for_rows(self, batch: int) -> "SamplerParams":
        """With that axis in front of every array."""
        if self.rows() not in ((), (batch,)):
            raise InputError(f"params has shape {self.rows()}, but the batch has {(batch,)}")
        arrays = (
            jnp.broadcast_to(x, (batch, *np.shape(x)[np.ndim(x) - rank :]))
            for x, rank in self._with_ranks()
        )
        return jax.tree.unflatten(jax.tree.structure(self.with_fixed_types()), arrays)

    def _with_ranks(self) -> Iterable[tuple[Any, int]]:
        """Each array, and how many axes it has for one sequence."""
        leaves = jax.tree.leaves_with_path(self.with_fixed_types())
        return ((x, _RANKS.get(path[-1].name, 0)) for path, x in leaves)
