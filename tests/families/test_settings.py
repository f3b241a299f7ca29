"""Settings as the published files spell them, and those that are refused."""

import json
import math
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy

import jaxllm
from jaxllm.checkpoints import open_checkpoint
from jaxllm.checkpoints.gguf.tokenizer import build_tokenizer
from jaxllm.models.families import model_config, text_settings
from tests.checkpoints.gguf_writer import finish, write_gguf
from tests.checkpoints.helpers import assert_same_model, edit_json, refused

E2B = json.loads((Path(__file__).parents[2] / "configs/models/gemma-4-e2b.json").read_text())
GAIN = 1 + 0.1 * math.log(4)  # YaRN's own magnitude at a factor of 4
CANCELLING = 0.8782488562869419  # DeepSeek-R1-0528-Qwen3-8B's attn_factor


def magnitude(config):
    return config.layers[0].mixer.rope.magnitude


@pytest.mark.parametrize(("attn_factor", "expected"), [(CANCELLING, 1.0), (1.0, GAIN)])
def test_yarns_attn_factor_multiplies_its_magnitude(tiny, attn_factor, expected):
    settings = json.loads((tiny("llama-yarn") / "config.json").read_text())
    settings["rope_parameters"]["attn_factor"] = attn_factor
    assert magnitude(model_config(settings)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("yarn_attn_factor", CANCELLING, 1.0),
        ("yarn_attn_factor", 1.25, 1.25),  # from an attention_factor, as OLMo 3 has
        ("attn_factor", 1.25, 1.25 * GAIN),
    ],
)
def test_yarns_factors_in_gguf(tiny, tmp_path, key, value, expected):
    def edit(writer):
        writer.add_float32(f"llama.rope.scaling.{key}", value)

    path = write_gguf(tiny("llama-yarn"), tmp_path / "model.gguf", edit=edit)
    assert magnitude(open_checkpoint(path).config) == pytest.approx(expected, rel=1e-6)


def test_gemma3_in_gguf_with_a_vision_tower_and_no_rope_keys(tiny, tmp_path):
    def as_ollama_writes_it(writer):
        for key in [key for key in writer.kv_data[0] if key.startswith("gemma3.rope.")]:
            del writer.kv_data[0][key]
        writer.add_uint32("gemma3.mm.tokens_per_image", 256)
        writer.add_uint32("gemma3.vision.block_count", 27)
        writer.kv_data[0]["tokenizer.ggml.tokens"].value.append("<image_soft_token>")
        writer.kv_data[0]["tokenizer.ggml.token_type"].value.append(gguf.TokenType.USER_DEFINED)
        for name in ("v.blk.0.attn_q.weight", "mm.mm_input_projection.weight"):
            writer.add_tensor(name, np.zeros((4, 4), np.float32))

    path = write_gguf(tiny("gemma3"), tmp_path / "model.gguf", "f32", edit=as_ollama_writes_it)
    assert_same_model(open_checkpoint(path), open_checkpoint(tiny("gemma3")))


@pytest.mark.parametrize("model", ["gemma4", "llama"])
def test_gemma4s_tokenizer_follows_its_merges_under_either_name(model):
    given = {"model": model, "pre": "gemma4", "bos_token_id": 0, "eos_token_id": 1}
    given |= {"tokens": ["<bos>", "<eos>", "\u2581", "a", "b", "c", "ab", "bc"]}
    given |= {"token_type": [3, 3, *[1] * 6], "scores": list(range(8)), "merges": ["a b", "b c"]}
    tokenizer = build_tokenizer({f"tokenizer.ggml.{k}": x for k, x in given.items()}, Path("model"))
    assert tokenizer.encode("abc") == [0, 6, 5]


@pytest.mark.sweep
@pytest.mark.parametrize("reordered", [True, False])
def test_qwen3_5_as_ollama_writes_it(as_gguf, tmp_path, reordered):
    reader = gguf.GGUFReader(usual := as_gguf("qwen3.5"))
    expected, writer = open_checkpoint(usual), gguf.GGUFWriter(tmp_path / "model.gguf", "qwen35")
    for key, field in reader.fields.items():
        if key.startswith(("qwen35.", "tokenizer.")) and not key.endswith("head_count_kv"):
            writer.add_key_value(key, field.contents(), *field.types)
    writer.add_head_count_kv([getattr(x.mixer, "kv_heads", 0) for x in expected.config.layers])
    writer.add_bool("qwen35.ssm.v_head_reordered", reordered)
    writer.add_bool("qwen35.rope.mrope_interleaved", True)
    for key in ("mrope_sections", "rope.mrope_section"):
        writer.add_array(f"qwen35.{key}", [11, 11, 10])
    for key in ("image_token_id", "vision_start_token_id", "vision.block_count"):
        writer.add_uint32(f"qwen35.{key}", 7)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name.replace("ssm_dt.bias", "ssm_dt"), tensor.data)
    writer.add_tensor("mtp.fc.weight", np.zeros((4, 4), np.float32))
    finish(writer)

    found = open_checkpoint(tmp_path / "model.gguf")
    assert found.config.layers[0].mixer.tiled == reordered
    if reordered:
        assert_same_model(found, expected)


def test_one_rope_for_all_of_olmo_3_stretches_only_its_global_layers(tiny):
    modern = json.loads((tiny("olmo3") / "config.json").read_text())
    flat = modern | {"rope_parameters": modern["rope_parameters"]["full_attention"]}
    assert model_config(flat) == model_config(modern)


def test_suppressed_tokens_are_banned_in_the_recommended_settings(tiny, tmp_path):
    def edit(writer):
        writer.add_array("tokenizer.ggml.suppress_tokens", [7, -1, 9, 100_000])

    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"suppress_tokens": [7, "8", 9, 100000]}')
    for path in folder, write_gguf(folder, tmp_path / "model.gguf", edit=edit):
        llm = jaxllm.load(path, context=64, progress=False)
        bias = llm.sampler_params(**llm.recommended).logit_bias
        assert np.flatnonzero(np.isneginf(bias)).tolist() == [7, 9]
        assert llm.recommended["top_k"] == 40


def test_gemma4_e2b_has_its_published_shape():
    config = model_config(text_settings({"model_type": "gemma4", "text_config": E2B}))
    assert [x.head_dim for x in config.cell_heads] == [256, 256, 256, 256, 512] * 3
    assert [x.source for x in config.mixers.values()][15:] == [13, 13, 13, 13, 14] * 4
    sizes = {name: math.prod(shape) for name, shape in config.tensor_shapes().items()}
    looked_up = sizes["embedding.weight"] + sizes["layer_embedding.weight"]
    assert (round(looked_up / 1e9, 2), round(sum(sizes.values()) / 1e9, 2)) == (2.75, 4.63)


@pytest.mark.parametrize("more", [{}, {"attention_k_eq_v": True, "num_key_value_heads": 4}])
def test_gemma4s_first_configs_mean_what_transformers_makes_of_them(more):
    import transformers

    first = E2B | {"num_global_key_value_heads": 2} | more
    modern = json.loads(transformers.AutoConfig.for_model(**first).to_json_string())
    assert "per_layer_config" in modern
    assert model_config(first) == model_config(modern)


def test_gemma4s_unused_key_and_value_matrices_are_passed_over(tiny, tmp_path):
    file = shutil.copytree(tiny("gemma4"), tmp_path / "model") / "model.safetensors"
    tensors, spare = safetensors.numpy.load_file(file), np.zeros((4, 4), np.float32)
    tensors |= {
        f"model.layers.3.self_attn.{x}.weight": spare for x in ("k_proj", "v_proj", "k_norm")
    }
    safetensors.numpy.save_file(tensors, file)
    assert_same_model(open_checkpoint(file), open_checkpoint(tiny("gemma4")))

    safetensors.numpy.save_file(tensors | {"model.layers.1.self_attn.v_norm.weight": spare}, file)
    with refused("v_norm.* do not account for"):
        open_checkpoint(file)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_kv_shared_layers": 33}, "last 33 layers have no earlier ones"),
        ({"num_kv_shared_layers": 36}, "num_kv_shared_layers is 36"),
        ({"per_layer_config": {"34": {"head_dim": 64}}}, "layer 34 is unlike"),
        ({"per_layer_config": {"3": {"rms_norm_eps": 0.1}}}, "rms_norm_eps cannot differ"),
        ({"per_layer_config": {"last": {}}}, "by layer number"),
        ({"per_layer_config": {"3": 5}}, "a table of settings"),
        ({"model_type": "llama", "per_layer_config": {"3": {"head_dim": 64}}}, "cannot differ"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"enable_moe_block": True}, "lack moe_intermediate_size"),
    ],
)
def test_what_cannot_be_honoured_is_refused(change, message):
    with refused(message):
        model_config(E2B | change)


@pytest.mark.parametrize("has_head", [False, True])
def test_the_tensors_decide_where_a_multimodal_config_both_ties_and_unties(
    tiny, tmp_path, has_head
):
    folder = shutil.copytree(tiny("ministral3", tie_word_embeddings=not has_head), tmp_path / "m")
    expected, text = open_checkpoint(folder), json.loads((folder / "config.json").read_text())
    text["tie_word_embeddings"] = has_head
    whole = {"model_type": "mistral3", "tie_word_embeddings": not has_head, "text_config": text}
    (folder / "config.json").write_text(json.dumps(whole))
    assert_same_model(open_checkpoint(folder), expected)


def test_a_tensor_that_a_conversion_does_not_fit_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny("gpt-neox"), tmp_path / "model")
    edit_json(folder / "config.json", head_dim=24)
    with refused("query_key_value.weight has shape"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("gpt-neox", {"rotary_pct": 0.25, "rotary_emb_base": 10_000}),
        ("olmo3", {"rope_theta": 1e4, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
    ],
)
def test_the_spelling_of_transformers_4_means_the_same(tiny, name, older):
    modern = json.loads((tiny(name) / "config.json").read_text())
    older |= {"rope_parameters": None, "original_max_position_embeddings": 64}
    assert model_config(modern | older) == model_config(modern)
