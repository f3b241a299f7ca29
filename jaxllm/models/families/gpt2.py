"""GPT-2: learned positions, layer norms, biases everywhere, and an MLP with no gate."""

from jaxllm.models.config import Layer, ModelConfig
from jaxllm.models.families.common import attentions, decoder, mlp
from jaxllm.models.families.family import GGUF, Family, Gguf, TensorNames, register
from jaxllm.models.families.settings import Settings

_NAMES = TensorNames(
    layers="transformer.h",
    linears={"attn.c_attn": "query key value", "attn.c_proj": "output"}
    | {"mlp.c_fc": "up", "mlp.c_proj": "down"},
    others={"wte": "embedding", "wpe": "positions", "ln_1": "attention_norm", "ln_2": "mlp_norm"}
    | {"ln_f": "final_norm", "lm_head": "head"},
    transposed=True,
)
_KEYS = {
    "context_length": "n_positions",
    "embedding_length": "n_embd",
    "feed_forward_length": "n_inner",
    "block_count": "n_layer",
    "attention.head_count": "n_head",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
}


def _config(given: Settings, context: int | None) -> ModelConfig:
    as_llama = {
        "vocab_size": given.size("vocab_size"),
        "hidden_size": given.size("n_embd"),
        "intermediate_size": given.size("n_inner", 4 * given.size("n_embd")),
        "num_attention_heads": given.size("n_head"),
        "num_hidden_layers": given.size("n_layer"),
        "max_position_embeddings": given.size("n_positions"),
        "rms_norm_eps": given.number("layer_norm_epsilon", 1e-5),
        "hidden_act": given.text("activation_function", "gelu_new"),
        "tie_word_embeddings": given.flag("tie_word_embeddings", True),
    }
    settings = Settings(as_llama)
    scale = {} if given.flag("scale_attn_weights", True) else {"scale": 1}
    mixers = attentions(settings, None, None, rope=None, qkv_bias=True, output_bias=True, **scale)
    layers = [Layer(mixer, mlp(settings, gated=False, bias=True)) for mixer in mixers]
    return decoder(settings, layers, norm="layer", learned_positions=True)


_GGUF = Gguf("gpt2", _KEYS, GGUF.also({"position_embd": "positions"}))
register(Family("gpt2", _config, names=_NAMES, gguf=_GGUF))
