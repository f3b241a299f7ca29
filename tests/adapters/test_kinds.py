"""Each kind of adapter that PEFT saves, against PEFT."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

import jaxllm
from jaxllm.checkpoints import open_checkpoint, peft, with_adapter
from jaxllm.models.families import model_config
from tests.adapters.conftest import reference_logits, save_adapter
from tests.adapters.test_loading import TOKENS, logits
from tests.checkpoints.helpers import edit_json, refused
from tests.equality import assert_equal
from tests.parallel.test_devices import logits_and_shares
from tests.tiers import tiered

TIED, ENDS = "llama-tied-biased", ["embed_tokens", "lm_head"]
ONE = {"target_modules": ["up_proj"]}
KINDS = {
    "dora": (TIED, {"use_dora": True, "target_modules": [*ENDS, "v_proj", "down_proj"]}),
    "dora-fused": (
        "gpt2",
        {"use_dora": True, "fan_in_fan_out": True, "target_modules": ["c_attn", "wpe"]},
    ),
    "head-and-embedding": ("llama", {"target_modules": ENDS, "vocab_size": 323}),
    "scaled-embedding": ("gemma2", {"target_modules": ENDS[:1], "modules_to_save": ["norm"]}),
    "tied-factors": (TIED, {"target_modules": ENDS[:1], "ensure_weight_tying": True}),
    "saved-both": (TIED, ONE | {"modules_to_save": ENDS, "vocab_size": 323}),
    "saved-embedding": (TIED, ONE | {"modules_to_save": ENDS[:1]}),
    "saved-head": (TIED, ONE | {"modules_to_save": ENDS[1:]}),
    "saved-tied": (TIED, ONE | {"modules_to_save": ENDS[:1], "ensure_weight_tying": True}),
    "resized": (TIED, ONE | {"vocab_size": 323, "bias": "all"}),
    "experts": ("mixtral", {}),
    "experts-down": ("qwen3-moe", {"target_modules": [], "target_parameters": ["down_proj"]}),
    "experts-interleaved": (
        "gpt-oss",
        {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]},
    ),
    "latent": ("deepseek-v3", {}),
    "latent-dora": ("deepseek-v3", {"use_dora": True, "target_modules": ["kv_b_proj", "q_b_proj"]}),
    "interleaved-heads": ("gpt-neox", {"use_dora": True}),
    "per-layer-inputs": ("gemma4", {}),
    "delta-rule": ("qwen3-next", {}),
    "shared-expert": ("granite4-moe", {}),
    "mamba": ("nemotron-h-moe", {"target_modules": ["in_proj", "up_proj", "down_proj"]}),
}


@pytest.mark.parametrize("kind", tiered(KINDS, ["dora", "experts"]))
def test_logits_are_pefts_in_any_chunks(tiny, load, tmp_path, kind):
    name, settings = KINDS[kind]
    reference = save_adapter(tiny(name), tmp_path, **settings)
    llm = load(name, lora=tmp_path)
    whole = logits(llm)
    np.testing.assert_allclose(whole, reference_logits(reference, TOKENS), rtol=0, atol=1e-3)
    cache = llm.model.new_cache(cache_type="f32")
    cache, _ = jaxllm.prefill(llm.model, cache, TOKENS[:5], all_logits=True)
    assert_equal(jaxllm.prefill(llm.model, cache, TOKENS[5:], all_logits=True)[1].logits, whole[5:])


@pytest.mark.sweep
def test_several_devices_give_the_bits_of_one(on_four_devices, tiny, tmp_path):
    base, dora, experts = tiny("mixtral", layers=1), tmp_path / "dora", tmp_path / "experts"
    save_adapter(base, dora, use_dora=True, target_modules=[*ENDS, "v_proj"], vocab_size=323)
    save_adapter(base, experts)
    for lora in (dora, experts):
        one, four = (on_four_devices(logits_and_shares, base, n, {"lora": lora}) for n in (1, 4))
        assert one[:2] == four[:2]


def test_experts_saved_one_by_one_are_the_same_adapter(tiny, tmp_path):
    """That is how PEFT saves them with transformers 4."""
    fused, single = tmp_path / "fused", tmp_path / "single"
    save_adapter(tiny("mixtral"), fused, target_modules=[], target_parameters=["down_proj"])
    edit_json(shutil.copytree(fused, single) / peft.CONFIG, target_parameters=None)
    tensors = {}
    for name, x in safetensors.numpy.load_file(fused / peft.WEIGHTS).items():
        for expert in (0, 1, 3):
            own = x[5 * expert : 5 * expert + 5] if "lora_A" in name else x[:, expert::4]
            old = name.replace("mlp.experts", f"block_sparse_moe.experts.{expert}.w2")
            tensors[old] = np.ascontiguousarray(own)
    safetensors.numpy.save_file(tensors, single / peft.WEIGHTS)
    base = open_checkpoint(tiny("mixtral"))
    expected, actual = (with_adapter(base, x).adapter.factors for x in (fused, single))
    assert actual.keys() == expected.keys() == {(0, "down"), (1, "down")}
    for place in expected:
        for mine, theirs in zip(actual[place], expected[place], strict=True):
            assert_equal(mine, theirs * np.float32([1, 1, 0, 1])[:, None, None])


@pytest.mark.sweep
def test_a_gguf_file_with_reordered_heads_is_refused(tiny, tmp_path):
    save_adapter(tiny("qwen3.5"), tmp_path)
    base = open_checkpoint(tiny("qwen3.5"))
    tiled = model_config(base.settings | {"linear_tiled_heads": True})
    with refused("GGUF reorders the heads"):
        with_adapter(replace(base, config=tiled), tmp_path)
