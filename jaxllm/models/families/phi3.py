"""Phi-3: Mistral, with Q, K and V in one matrix, and gate and up in another."""

from dataclasses import replace

from jaxllm.models.families import mistral
from jaxllm.models.families.family import GGUF, HUGGING_FACE, WINDOW_KEYS, Family, Gguf, register

_LINEARS = {
    "self_attn.o_proj": "output",
    "mlp.down_proj": "down",
    "self_attn.qkv_proj": "query key value",
    "mlp.gate_up_proj": "gate up",
}
_DEFAULTS = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}
_GGUF = Gguf("phi3", WINDOW_KEYS, GGUF.also({"ffn_up": "gate up"}))
register(Family("phi3", mistral.config, _DEFAULTS, replace(HUGGING_FACE, linears=_LINEARS), _GGUF))
