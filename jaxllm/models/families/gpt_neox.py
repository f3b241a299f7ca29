"""GPT-NeoX and Pythia: layer norms, biases, and attention beside the MLP rather than before it."""

import numpy as np

from jaxllm.models.config import Layer, ModelConfig
from jaxllm.models.families.common import attentions, biases, decoder, mlp
from jaxllm.models.families.conversions import Rows
from jaxllm.models.families.family import GGUF_KEYS, Family, Gguf, TensorNames, register
from jaxllm.models.families.settings import Settings

_DEFAULTS = {"hidden_act": "gelu", "attention_bias": True, "max_position_embeddings": 2048}
_BUFFERS = ("attention.bias", "attention.masked_bias")


def _config(given: Settings, context: int | None) -> ModelConfig:
    as_llama = {
        "rope_theta": given.number("rotary_emb_base", 10_000),
        "partial_rotary_factor": given.number("rotary_pct", 0.25),
        "rms_norm_eps": given.number("layer_norm_eps", 1e-5),
    }
    settings = Settings(as_llama | given.values)
    ffn, parallel = mlp(settings, gated=False, bias=True), given.flag("use_parallel_residual", True)
    mixers = attentions(settings, context, **biases(settings))
    layers = [Layer(x, ffn, parallel=parallel) for x in mixers]
    # Keys of 16 bits would change one of Pythia's top tokens in sixteen.
    return decoder(settings, layers, norm="layer", default_cache_type="f32")


def _by_projection(rows: np.ndarray, layer: Layer) -> np.ndarray:
    """Each head's Q, K and V are stored together."""
    heads = rows.reshape(-1, 3, layer.mixer.head_dim, rows.shape[-1])  # type: ignore[union-attr]
    return heads.swapaxes(0, 1).reshape(rows.shape)


_NAMES = TensorNames(
    layers="gpt_neox.layers",
    linears={"attention.query_key_value": "query key value", "attention.dense": "output"}
    | {"mlp.dense_h_to_4h": "up", "mlp.dense_4h_to_h": "down"},
    others={"gpt_neox.embed_in": "embedding", "gpt_neox.final_layer_norm": "final_norm"}
    | {"input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm"}
    | {"embed_out": "head", "lm_head": "head"},
    convert={"attention.query_key_value": Rows(_by_projection)},
    unused=lambda name, config: name.endswith(_BUFFERS),
)
_KEYS = GGUF_KEYS | {
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "use_parallel_residual": "use_parallel_residual",
}
register(Family("gpt_neox", _config, _DEFAULTS, _NAMES, Gguf("gptneox", _KEYS)))
