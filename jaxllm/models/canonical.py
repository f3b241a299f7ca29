"""The text of a model's settings that its fingerprint hashes.

A fingerprint is for ever, so these spellings are a stored format, whatever the classes look like.
"""

import json
from typing import Any

OF_THE_MODEL = (
    *("vocab_size", "hidden_size", "trained_context", "norm_eps", "tied", "norm"),
    *("learned_positions", "embedding_scale", "logit_cap", "logit_scale"),
)
# Written once for the whole model, if the layers that have them agree.
_SHARED = (
    *("heads", "kv_heads", "head_dim", "attention_scale", "attention_cap", "qk_norm", "qkv_bias"),
    *("output_bias", "ffn_size", "activation", "gated", "mlp_bias", "experts", "post_norms"),
)
# Left out while they have these values.
_DEFAULTS = {
    **dict.fromkeys(("attention_cap", "logit_cap", "window", "divisors")),
    **dict.fromkeys(("tied", "learned_positions", "post_norms", "parallel", "scaled"), False),
    **dict.fromkeys(("qk_norm", "qkv_bias", "output_bias", "mlp_bias"), False),
    **dict.fromkeys(("gated", "renormalize", "pre_norms"), True),
    **{"norm": "rms", "activation": "silu", "embedding_scale": 1.0, "magnitude": 1.0},
    **{"logit_scale": 1.0, "multiplier": 1.0},
}


def text(model: dict[str, Any], layers: list[dict[str, Any]], unused: list[dict[str, Any]]) -> str:
    shared = {}
    for name in _SHARED:
        values = [each[name] for each in layers + unused if name in each]
        if values and values.count(values[0]) == len(values):
            shared[name] = values[0]
    own = [_given({k: v for k, v in layer.items() if k not in shared}) for layer in layers]
    return json.dumps(_given(model | shared) | {"layers": own}, sort_keys=True)


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _given(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if value != _DEFAULTS.get(name, ...)
    }
