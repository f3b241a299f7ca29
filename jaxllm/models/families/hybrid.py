"""What the families with recurrent layers have in common."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

from jaxllm.errors import ModelError
from jaxllm.models.config import ModelConfig
from jaxllm.models.families.common import FULL, depth
from jaxllm.models.families.conversions import EXP, Conversion, Values
from jaxllm.models.families.settings import Settings, to_float32
from jaxllm.models.layers.mamba import Mamba

LINEAR = "linear_attention"
LARGEST_STATE = 512  # the keys of one head
WIDEST_CONVOLUTION = 32

# A convolution is stored as [channels, 1, width], or in GGUF as [channels, width].
TAPS = Values(lambda array, layer: array.reshape(len(array), -1).T)

GGUF_STATE = {
    "ssm_conv1d": "convolution",
    "ssm_dt.bias": "step_bias",
    "ssm_a": "rate",
    "ssm_d": "skip",
    "ssm_norm": "mixed_norm",
    "ssm_out": "output",
}
GGUF_CONVERSIONS = {"ssm_conv1d": TAPS, "ssm_a": Values(lambda array, layer: -array)}
GGUF_SHARED_EXPERT = {f"ffn_{name}_shexp": f"shared_{name}" for name in ("gate", "up", "down")}
MAMBA_INPUTS = "output_gate input step"
MAMBA_KEYS = {
    "ssm.conv_kernel": "mamba_d_conv",
    "ssm.state_size": "mamba_d_state",
    "ssm.group_count": "mamba_n_groups",
    "ssm.time_step_rank": "mamba_n_heads",
    "ssm.inner_size": "mamba_d_inner",
}

_OLDER_TYPES = {"mamba": LINEAR, "attention": FULL}


def layer_types(types: Sequence[Any], *known: str) -> list[str]:
    """In the spelling of transformers 5."""
    spelled = [_OLDER_TYPES.get(kind, kind) if isinstance(kind, str) else kind for kind in types]
    for kind in spelled:
        if kind not in known:
            raise ModelError(f"the layer type {kind!r:.40} is not supported")
    return spelled


def types_in_gguf(given: Settings, tensors: Container[str], marks: Mapping[str, str]) -> list[str]:
    """Each layer's type: that of the first of `marks` that it has a weight for, else attention."""
    return [
        next((kind for mark, kind in marks.items() if f"blk.{i}.{mark}.weight" in tensors), FULL)
        for i in range(depth(given))
    ]


def in_any_layer(given: Settings, tensors: Container[str], name: str) -> bool:
    return any(f"blk.{index}.{name}" in tensors for index in range(depth(given)))


def main_depth(given: Settings) -> dict[str, int]:
    """GGUF counts the layers of a multi-token head among the model's own."""
    name = "num_nextn_predict_layers"
    extra = given.size(name, most=depth(given) - 1) if given.values.get(name) else 0
    return {"num_hidden_layers": depth(given) - extra}


def past_the_layers(name: str, config: ModelConfig) -> bool:
    """Whether a GGUF tensor is one of such a head's."""
    number = name.removeprefix("blk.").partition(".")[0]
    return number.isdecimal() and number not in map(str, range(len(config.layers)))


def require_silu(settings: Settings, name: str) -> None:
    if (function := settings.text(name, "silu")) not in ("silu", "swish"):
        raise ModelError(f"a recurrent layer's {name} must be silu, not {function!r}")


def require_groups(heads: int, groups: int) -> None:
    if heads % groups:
        raise ModelError(f"{heads} recurrent heads cannot share {groups} groups of keys evenly")


def mamba(settings: Settings) -> Mamba:
    """Reads Granite's spelling, with the width of all the heads together as `mamba_d_inner`."""
    heads, groups = settings.size("mamba_n_heads"), settings.size("mamba_n_groups")
    require_groups(heads, groups)
    head_dim, rest = divmod(inner := settings.size("mamba_d_inner"), heads)
    if rest:
        raise ModelError(f"{heads} Mamba heads cannot share a width of {inner} evenly")
    return Mamba(
        heads,
        head_dim,
        groups,
        state_size=settings.size("mamba_d_state", most=LARGEST_STATE),
        width=settings.size("mamba_d_conv", most=WIDEST_CONVOLUTION),
        convolution_bias=settings.flag("mamba_conv_bias", True),
        bias=settings.flag("mamba_proj_bias"),
        step_limits=_step_limits(settings),
    )


def state_names(module: str) -> tuple[dict[str, str], dict[Any, Conversion]]:
    """Hugging Face's names for a recurrent mixer's vectors, and how to convert them."""
    roles = {"conv1d": "convolution", "dt_bias": "step_bias", "A_log": "rate", "D": "skip"}
    names = {f"{module}.{name}": role for name, role in (roles | {"norm": "mixed_norm"}).items()}
    return names, {f"{module}.conv1d": TAPS, f"{module}.A_log": EXP}


def _step_limits(settings: Settings) -> tuple[float, float]:
    if (name := "time_step_limit") not in settings:
        return 0.0, math.inf
    infinity = {"__float__": "Infinity"}  # as transformers 5 writes it
    least, most = (math.inf if x == infinity else x for x in settings.items(name, 2))
    if not all(isinstance(x, int | float) for x in (least, most)) or not 0 <= least <= most:
        raise ModelError(f"the model's {name} must be two numbers from 0 up, the smaller first")
    return to_float32(min(least, 1e30)), to_float32(most) if most < 1e30 else math.inf
