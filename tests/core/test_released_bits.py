"""A fingerprint that a release has printed gives the same bits for ever, on the CPU kernels.

`released_bits.json` was recorded by running `record` on release 0.1.0. Add to it; never change it.
"""

import json
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tokenizers
import xxhash

import jaxllm
from jaxllm.checkpoints import Checkpoint, peft
from jaxllm.kernels.quantized import FORMATS, Quantized
from jaxllm.models.adapters import Factors
from jaxllm.models.families import model_config
from jaxllm.text.tokenizer import Tokenizer
from tests.tiers import tiered

RECORD = Path(__file__).with_name("released_bits.json")

# Rows of 256 are the shortest that every weight type can hold.
SHAPE = {
    "vocab_size": 64,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 64,
}
MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "smollm3": {"no_rope_layer_interval": 2},
    "mistral": {"sliding_window": 8},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": {},
    "qwen3_moe": MOE | {"mlp_only_layers": [1]},
    "gemma2": {"sliding_window": 8},
    "gemma3_text": {"sliding_window": 8, "sliding_window_pattern": 2},
    "phi3": {"partial_rotary_factor": 0.5},
    "gpt2": {"n_embd": 256, "n_inner": 256, "n_head": 4, "n_layer": 2, "n_positions": 64},
}
FLOATS = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
WEIGHT_TYPES = [*FLOATS, "q8_0", "q4_0", "q5_0", "q4_k", "q5_k", "q6_k"]
CACHE_TYPES = ["f32", "f16", "bf16", "q8_0"]

# Every pair of a family, a weight type and a cache type occurs.
MODELS = [
    f"{family} {weights} {CACHE_TYPES[(i + j + i // 2) % 4]}"
    for i, family in enumerate(FAMILIES)
    for j, weights in enumerate(WEIGHT_TYPES)
]
DIAGONAL = [MODELS[i * len(WEIGHT_TYPES) + i % len(WEIGHT_TYPES)] for i in range(len(FAMILIES))]

SHORT = {"factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = SHORT | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 16, "long_factor": [2.5] * 16}
VARIANTS = {
    "plain": ("llama", {"attention_bias": False, "mlp_bias": False}),
    "tied, with gelu": ("llama", {"tie_word_embeddings": True, "hidden_act": "gelu_new"}),
    "linear rope": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "llama3 rope": ("llama", {"rope_scaling": LLAMA3}),
    "yarn": ("llama", {"rope_scaling": SHORT | {"rope_type": "yarn"}}),
    "longrope": ("phi3", {"rope_scaling": LONGROPE, "original_max_position_embeddings": 16}),
    "windows without rope": ("smollm3", {"use_sliding_window": True, "sliding_window": 8}),
    "no window": ("mistral", {"sliding_window": None}),
    "qwen3 with biases": ("qwen3", {"attention_bias": True}),
    "experts in every layer": ("qwen3_moe", {"mlp_only_layers": [], "norm_topk_prob": True}),
    "experts in no layer": ("qwen3_moe", {"mlp_only_layers": [0, 1]}),
    "no caps": ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "unscaled attention": ("gpt2", {"scale_attn_weights": False}),
}


def settings_of(family, changes=()):
    return {"model_type": family} | SHAPE | FAMILIES[family] | dict(changes)


def noise(name, shape, scale):
    """From whole numbers and NumPy's frozen generator, so it is the same on every machine."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    return (random.randint(-1000, 1001, shape) * (scale / 1000)).astype(np.float32)


def tensor(name, shape, kind):
    if len(shape) == 1:
        return noise(name, shape, 0.25) + name.endswith("weight")
    if kind in FLOATS:
        return noise(name, shape, 0.125).astype(FLOATS[kind])
    form, planes = FORMATS[kind], {}
    for plane, (width, dtype) in form.planes(shape[-1]).items():
        size, label = (*shape[:-1], width), f"{name} {plane}"
        if dtype == np.float16:
            step = 0.25 / 2**form.bits / (32 if form.group < form.block else 1)
            planes[plane] = noise(label, size, step).astype(dtype)
        else:
            most = 64 if dtype == np.int8 else 2**32
            random = np.random.RandomState(zlib.crc32(label.encode()))
            planes[plane] = random.randint(most, size=size, dtype=np.int64).astype(dtype)
    return Quantized(kind, planes)


def checkpoint(family, kind):
    config = model_config(settings_of(family))
    shapes = config.tensor_shapes()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    return Checkpoint(
        config,
        Tokenizer(words, end_tokens=()),
        read=lambda name: tensor(name, shapes[name], kind),
        nbytes=1,
        settings=settings_of(family),
    )


def bits(llm, cache_type):
    cache = llm.model.new_cache(cache_type=cache_type)
    _, out = jaxllm.prefill(llm.model, cache, list(range(3, 51, 3)), all_logits=True)
    logits = np.asarray(out.check().logits)
    assert np.isfinite(logits).all() and logits.std() > 0.1
    return f"{llm.fingerprint} {xxhash.xxh3_64_hexdigest(logits.tobytes())}"


def load(base, **arguments):
    return jaxllm.load(base, context=16, slots=1, backend="cpu", progress=False, **arguments)


def model_bits(case):
    family, weights, cache_type = case.split()
    return bits(load(checkpoint(family, weights), cache_type=cache_type), cache_type)


def adapter_bits(family, folder):
    base = checkpoint(family, "float32")
    factors = {
        module.name: Factors(
            noise(f"{module.name} A", (2, module.inputs), 0.125),
            noise(f"{module.name} B", (sum(module.outputs.values()), 2), 0.125),
        )
        for module in peft.list_modules(base, mlp=True)
    }
    peft.write_adapter(folder, factors, 4.0, "base")
    return [bits(load(base, lora=folder), "f16"), *factors]


def hashed(variant):
    """The settings' text, and the tensors' names in the order that they are hashed in."""
    config = model_config(settings_of(*VARIANTS[variant]))
    return [config.canonical(), " ".join(config.tensor_shapes())]


ADAPTED = ["llama", "phi3", "gpt2"]


def record(folder):
    return {
        "models": {case: model_bits(case) for case in MODELS},
        "adapters": {family: adapter_bits(family, folder) for family in ADAPTED},
        "hashed": {variant: hashed(variant) for variant in VARIANTS},
    }


@pytest.fixture(scope="module")
def released():
    return json.loads(RECORD.read_text())


@pytest.mark.parametrize("case", tiered(MODELS, DIAGONAL))
def test_a_model_has_its_released_fingerprint_and_logits(released, case):
    assert model_bits(case) == released["models"][case]


@pytest.mark.parametrize("family", tiered(ADAPTED, ["llama"]))
def test_an_adapter_has_its_released_fingerprint_logits_and_names(released, family, tmp_path):
    assert adapter_bits(family, tmp_path) == released["adapters"][family]


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_fingerprint_hashes_what_it_did_at_release(released, variant):
    assert hashed(variant) == released["hashed"][variant]


def test_the_default_tier_has_every_family_weight_type_and_cache_type():
    families, weights, caches = map(set, zip(*map(str.split, DIAGONAL), strict=True))
    assert (families, weights, caches) == (set(FAMILIES), set(WEIGHT_TYPES), set(CACHE_TYPES))
