"""Tiny random-weight models of every family and rope type, saved by transformers."""

import copy
import functools
import json
from pathlib import Path

import tokenizers

from tests.families.catalog import CATALOG

VOCAB_SIZE = 320
SPECIAL_TOKENS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
BOS, EOS, IM_START, IM_END = range(4)
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

_CORPUS = (
    "Once upon a time there was a small model that wrote the same words on every machine.\n\n"
    "The user and the assistant talked about the weather, the system and other things.\n\n"
    "It is what it is, and they were there for an hour or more in the morning with their friends."
)
_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
}
_GPT2_SHAPE = {"n_embd": 64, "n_head": 4, "n_positions": 256}
_ORIGINAL = {"original_max_position_embeddings": 64}
_GEMMA = {"sliding_window": 8, "query_pre_attn_scalar": 16}


def _rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10_000.0, **settings}}


_VARIANTS = {
    "llama": ("llama", {}),
    "llama-tied-biased": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama-linear": ("llama", _rope("linear", factor=4.0)),
    "llama3": (
        "llama",
        _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_ORIGINAL),
    ),
    "llama-yarn": ("llama", _rope("yarn", factor=4.0, **_ORIGINAL)),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "mistral": ("mistral", {"sliding_window": 8}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"num_attention_heads": 6}),  # heads that are wider in all than the model
    "qwen3-moe": (
        "qwen3_moe",
        {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "mlp_only_layers": [1],
        },
    ),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {
            "sliding_window_pattern": 2,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            },
        },
    ),
    "phi3": ("phi3", {"sliding_window": 8, "original_max_position_embeddings": 256}),
    # transformers takes the long factors only for inputs of over 64 tokens.
    "phi3-longrope": (
        "phi3",
        _ORIGINAL
        | _rope(
            "longrope",
            partial_rotary_factor=0.75,
            factor=4.0,
            short_factor=[1.0, 1.0, 1.1, 1.2, 1.3, 1.5],
            long_factor=[1.0, 1.3, 1.9, 2.6, 3.4, 4.0],
            **_ORIGINAL,
        ),
    ),
    "gpt2": ("gpt2", {}),
}
NAMES = tuple(_VARIANTS)  # the newer families are in `CATALOG`


def save(name, folder, *, layers=2, seed=0, dtype="float32", **config_overrides):
    """Saves the variant `name`, with its tokenizer, in `folder`, which is returned."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    family, settings = _VARIANTS.get(name) or (CATALOG[name].model_type, CATALOG[name].settings)
    settings = {
        **(_GPT2_SHAPE if family == "gpt2" else _SHAPE),
        "num_hidden_layers": layers,
        "vocab_size": VOCAB_SIZE,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
        **copy.deepcopy(settings),
        **config_overrides,
    }
    model = _older(family, settings, seed) if name in NAMES else _newer(name, settings, seed)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def _older(family, settings, seed):
    """Stored samples depend on these very weights."""
    import torch

    model, generator = build(family, settings), torch.Generator().manual_seed(seed)
    for key, parameter in model.named_parameters():
        # Outputs of about unit size, so that every weight, norm and bias moves the logits.
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.data = noise * 1.2 * model.config.hidden_size**-0.5
        else:
            is_factor = key.endswith("weight") and not family.startswith("gemma")
            parameter.data = 0.2 * noise + is_factor
    return model


def _newer(name, settings, seed):
    """Vectors stay near where transformers starts them, be that zero, one or a range of decays."""
    import torch

    torch.manual_seed(seed)
    model = build(CATALOG[name].model_type, settings, CATALOG[name].towers)
    for tensor in filter(torch.is_floating_point, model.state_dict().values()):
        noise = torch.randn(tensor.shape)
        is_matrix = tensor.ndim > 1
        tensor.copy_(noise * 1.2 * tensor.shape[-1] ** -0.5 if is_matrix else tensor + 0.2 * noise)
    # Gemma 4 leaves the scale of attention's scores to its norms. At 1 they would make softmax so
    # sharp that float32's rounding grows into errors of 1e-3, in PyTorch too.
    for key, tensor in model.state_dict().items():
        if name.startswith("gemma4") and key.endswith("k_norm.weight"):
            tensor *= len(tensor) ** -0.5
    return model


def build(model_type, settings, towers=None):
    import transformers

    if towers is None:
        config = transformers.AutoConfig.for_model(model_type, **settings)
        return transformers.AutoModelForCausalLM.from_config(config)
    config = transformers.AutoConfig.for_model(model_type, text_config=settings, **towers)
    return transformers.AutoModelForImageTextToText.from_config(config)


def save_tokenizer(folder, vocab_size=VOCAB_SIZE):
    """A larger vocabulary is filled with tokens that no text gives."""
    settings = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "TokenizersBackend"}
    Path(folder, "tokenizer.json").write_text(_tokenizer_json(vocab_size), encoding="utf-8")
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    Path(folder, "chat_template.jinja").write_text(CHAT_TEMPLATE)


@functools.cache
def _tokenizer_json(vocab_size):
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    assert tokenizer.get_vocab_size() == VOCAB_SIZE
    if vocab_size == VOCAB_SIZE:
        return tokenizer.to_str()
    whole = json.loads(tokenizer.to_str())
    whole["model"]["vocab"] |= {f"[{id}]": id for id in range(VOCAB_SIZE, vocab_size)}
    return json.dumps(whole)
