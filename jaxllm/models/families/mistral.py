"""Mistral, which is Llama with a sliding window, and Mixtral, which adds experts."""

from jaxllm.models.config import Layer, ModelConfig
from jaxllm.models.families import family
from jaxllm.models.families.common import attentions, decoder, experts, mlp
from jaxllm.models.families.family import Family, Gguf, register
from jaxllm.models.families.llama import GGUF_NAMES
from jaxllm.models.families.settings import Settings


def config(settings: Settings, context: int | None) -> ModelConfig:
    mixers = attentions(settings, context, lambda _: True)
    return decoder(settings, [Layer(mixer, mlp(settings)) for mixer in mixers])


def _mixtral(settings: Settings, context: int | None) -> ModelConfig:
    mixers, ffn = attentions(settings, context, lambda _: True), experts(settings, mlp(settings))
    return decoder(settings, [Layer(mixer, ffn) for mixer in mixers], unused=(ffn.mlp,))


_GGUF = Gguf("llama", family.WINDOW_KEYS, GGUF_NAMES, marker="attention.sliding_window")
register(
    Family("mistral", config, {"sliding_window": 4096}, gguf=_GGUF, multimodal_type="mistral3")
)

_EXPERTS = {"w1": "gate", "w3": "up", "w2": "down"}
_NAMES = family.HUGGING_FACE.also(
    {"block_sparse_moe.gate": "router"},
    experts={f"block_sparse_moe.experts.{{}}.{stored}": name for stored, name in _EXPERTS.items()}
    | dict(family.HUGGING_FACE.experts),
)
_GGUF = Gguf("llama", family.WINDOW_KEYS | family.EXPERT_KEYS, GGUF_NAMES, marker="expert_count")
register(Family("mixtral", _mixtral, {"rope_theta": 1e6, "rms_norm_eps": 1e-5}, _NAMES, _GGUF))
