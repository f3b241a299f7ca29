"""Each way of stretching rope, reduced to a divisor for each frequency and one magnitude."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from jaxllm.errors import ModelError
from jaxllm.models.families.settings import Settings, to_float32
from jaxllm.models.rope import Rope

ORIGINAL = "original_max_position_embeddings"


class Lengths(NamedTuple):
    trained: int  # the longest context that the model supports
    used: int  # the context that it is opened for


Scaling = tuple[Sequence[float], float]  # divisors, magnitude


def _plain(settings: Settings, rope: Rope, lengths: Lengths) -> Scaling:
    return (), 1.0


def _linear(settings: Settings, rope: Rope, lengths: Lengths) -> Scaling:
    return [settings.number("factor")] * (rope.dims // 2), 1.0


def _blend(factor: float, stretched: float) -> float:
    """The divisor of a frequency that is a mix of its original and its fully stretched form."""
    stretched = min(max(stretched, 0.0), 1.0)
    return 1 / (1 - stretched + stretched / factor)


def _llama3(settings: Settings, rope: Rope, lengths: Lengths) -> Scaling:
    factor, original = settings.number("factor"), settings.size(ORIGINAL, lengths.trained)
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    if high < low:
        raise ModelError("the model's high_freq_factor is below its low_freq_factor")
    wavelengths = [2 * math.pi * rope.theta ** (j / rope.dims) for j in range(0, rope.dims, 2)]
    width = max(high - low, 1e-9)
    return [_blend(factor, (high - original / length) / width) for length in wavelengths], 1.0


def yarn_gain(factor: float, weight: float) -> float:
    """How much sharper YaRN makes attention, as a factor on both queries and keys."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn(settings: Settings, rope: Rope, lengths: Lengths) -> Scaling:
    original = settings.size(ORIGINAL, lengths.trained)
    factor = settings.number("factor", lengths.trained / original)

    def pair_that_turns(times: float) -> float:
        return rope.dims / 2 * math.log(original / (2 * math.pi * times), rope.theta)

    gain = partial(yarn_gain, factor)
    first = pair_that_turns(settings.number("beta_fast", 32))
    last = pair_that_turns(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.dims - 1)
    divisors = [_blend(factor, (j - first) / (last - first or 1e-3)) for j in range(rope.dims // 2)]
    magnitude = gain(1)
    if settings.values.get("mscale") and settings.values.get("mscale_all_dim"):
        magnitude = gain(settings.number("mscale")) / gain(settings.number("mscale_all_dim"))
    magnitude *= settings.number("attn_factor", 1.0)  # vLLM's, which transformers passes over
    return divisors, settings.number("attention_factor", magnitude)


def _proportional(settings: Settings, rope: Rope, lengths: Lengths) -> Scaling:
    """The frequencies are those of the whole head, and the slow ones stand still."""
    pairs = rope.dims // 2
    turning = min(int(pairs * settings.number("partial_rotary_factor", 1.0) + 1e-3), pairs)
    return [settings.number("factor", 1.0)] * turning + [math.inf] * (pairs - turning), 1.0


def _longrope(settings: Settings, rope: Rope, lengths: Lengths) -> Scaling:
    original = settings.size(ORIGINAL, lengths.trained)
    factor = max(settings.number("factor", lengths.trained / original), 1)
    magnitude = math.sqrt(1 + math.log(factor, max(original, 2)))
    # Switching as a sequence grows would make earlier cells depend on how it was chunked.
    chosen = "long_factor" if lengths.used > original else "short_factor"
    return settings.numbers(chosen, rope.dims // 2), settings.number("attention_factor", magnitude)


_COMMON = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", ORIGINAL}
_COMMON |= {"mrope_section", "mrope_interleaved"}  # for text, all of an image's axes move together
_YARN = {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"}
_KINDS: dict[str, tuple[Callable[[Settings, Rope, Lengths], Scaling], set[str]]] = {
    "default": (_plain, set()),
    "linear": (_linear, set()),
    "llama3": (_llama3, {"low_freq_factor", "high_freq_factor"}),
    "yarn": (_yarn, _YARN | {"finetuned", "attn_factor"}),
    "proportional": (_proportional, set()),
    "longrope": (_longrope, {"attention_factor", "short_factor", "long_factor"}),
}


def build_rope(settings: Settings, head_dim: int, lengths: Lengths) -> Rope:
    """The rope that `settings`, spelled as transformers' `rope_parameters`, describe."""
    kind = settings.text("rope_type", settings.text("type", "default"))
    if "short_factor" in settings and kind in ("su", "yarn"):  # Phi-3's earlier names for it
        kind = "longrope"
    if kind == "dynamic":
        raise ModelError(
            "dynamic NTK rope is not supported: its frequencies change with the length of the "
            "text, so cached results cannot be exact"
        )
    if kind not in _KINDS:
        raise ModelError(f"unknown rope type {kind!r}; supported: {', '.join(_KINDS)}")
    scale, understood = _KINDS[kind]
    if unknown := settings.values.keys() - understood - _COMMON:
        raise ModelError(f"the setting {min(unknown)!r} of {kind} rope is not supported")

    share = 1 if kind == "proportional" else settings.number("partial_rotary_factor", 1.0)
    dims = int(head_dim * share + 1e-3)
    rope = Rope(dims, settings.number("rope_theta"))
    if dims % 2 or not 0 < dims <= head_dim:
        raise ModelError(f"rope cannot rotate {dims} of a head's {head_dim} values in pairs")
    if rope.theta <= 1:
        raise ModelError(f"the model's rope_theta is {rope.theta}, but must be above 1")
    divisors, magnitude = scale(settings, rope, lengths)
    rounded = tuple(map(to_float32, divisors))
    stretched = any(divisor != 1 for divisor in rounded)
    return replace(rope, divisors=rounded if stretched else None, magnitude=to_float32(magnitude))
