"""Models from memory, and the folders that `LLM.save` and `LLM.save_adapter` write."""

import dataclasses
import json
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxllm
from jaxllm.checkpoints import convert, open_checkpoint
from jaxllm.checkpoints.huggingface import writer
from jaxllm.errors import InputError
from jaxllm.files.locks import new_folder
from tests.adapters.conftest import reference_logits, reference_model, save_adapter
from tests.checkpoints import test_families
from tests.checkpoints.helpers import refused
from tests.support import moved
from tests.tiers import tiered

TOKENS = test_families.TOKENS


def load(source, **settings):
    return jaxllm.load(source, context=len(TOKENS), progress=False, **settings)


def opened(folder):
    """transformers' model, which must have found each of its tensors, and no others."""
    import transformers

    nested = "text_config" in json.loads((folder / "config.json").read_text())
    kind = transformers.AutoModelForImageTextToText if nested else transformers.AutoModelForCausalLM
    settings = {"dtype": "float32", "attn_implementation": "eager", "output_loading_info": True}
    model, problems = kind.from_pretrained(folder, **settings)
    assert not any(problems.values())
    return model


def assert_same_logits(llm, reference):
    """With the programs that the families' own tests compile."""
    model = llm.model.replace(cache_type=None)
    _, out = jaxllm.prefill(model, model.new_cache(cache_type="f32"), TOKENS, all_logits=True)
    expected = reference_logits(reference, TOKENS.tolist())
    np.testing.assert_allclose(out.check().logits, expected, rtol=0, atol=1e-3)


def tensors(folder):
    files = folder.glob("*.safetensors")
    return {k: x for file in files for k, x in safetensors.numpy.load_file(file).items()}


# One for each arrangement of a file's tensors.
FAMILIES = ["llama-tied-biased", "smollm3", "mistral", "mixtral", "qwen2", "qwen3", "qwen3-moe"]
FAMILIES += ["gemma2", "gemma3", "phi3", "gpt2", "gpt-neox", "deepseek-v3", "glm4-moe-lite"]
FAMILIES += ["gemma4", "gemma4-moe", "gemma4-unified-nested", "qwen3.5-vision", "qwen3.5-moe"]
FAMILIES += ["qwen3-next", "granite", "granite4", "granite4-moe", "nemotron-h-moe", "lfm2"]
FAMILIES += ["gpt-oss", "olmo2", "olmo3", "ministral3-vision"]


@pytest.mark.parametrize("name", tiered(FAMILIES, ["gpt2"]))
def test_transformers_computes_with_the_saved_weights(tiny, tmp_path, name):
    llm = load(tiny(name))
    llm.save(tmp_path / "same")
    assert load(tmp_path / "same").fingerprint == llm.fingerprint
    llm.update(moved(llm.model))
    llm.save(tmp_path / "moved")
    saved, given = (tensors(folder) for folder in (tmp_path / "moved", tiny(name)))
    assert {k: x.shape for k, x in saved.items()} == {k: x.shape for k, x in given.items()}
    assert_same_logits(llm, opened(tmp_path / "moved"))


def test_a_saved_model_keeps_its_fingerprint_types_and_tokenizer(tiny, tmp_path, monkeypatch):
    import transformers

    monkeypatch.setattr(writer, "SHARD_BYTES", 100_000)
    llm = load(tiny(layers=1, dtype="bfloat16"), chat_template="<s>{{ messages[0].content }}!")
    llm.update(moved(llm.model))
    llm.save(tmp_path)
    again = load(tmp_path)
    assert again.fingerprint == llm.fingerprint and len([*tmp_path.glob("*.safetensors")]) > 1
    assert again.tokenizer.end_tokens == llm.tokenizer.end_tokens
    assert all(x.dtype == "bfloat16" for x in tensors(tmp_path).values() if x.ndim > 1)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids = theirs.apply_chat_template([{"role": "user", "content": "Hi"}])["input_ids"]
    assert ids == llm.encode_chat("Hi") == again.encode_chat("Hi")


def test_the_config_asks_for_float32_only_if_a_matrix_needs_it(tiny, tmp_path):
    llm = load(tiny(layers=1, dtype="bfloat16"))
    adapted = llm.model.with_lora("*.down.*", rank=4)
    adapted = adapted.with_params({k: x + 0.01 for k, x in adapted.params("*.lora_up").items()})
    for dtype, update in {"bfloat16": moved(llm.model), "float32": adapted}.items():
        llm.update(update)
        llm.save(tmp_path / dtype)
        assert json.loads((tmp_path / dtype / "config.json").read_text())["dtype"] == dtype


def test_saving_overwrites_nothing_and_leaves_nothing_half_written(tiny, tmp_path, monkeypatch):
    llm = load(tiny())
    with refused("already exists", InputError):
        llm.save(tiny())
    with refused("has no adapter", InputError):
        llm.save_adapter(tmp_path / "new")

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writer, "write_tokenizer", full)
    with refused("No space left", InputError):
        llm.save(tmp_path / "new")
    assert not [*tmp_path.iterdir()]


def test_an_empty_folder_stays_private_and_current(tmp_path, monkeypatch):
    (folder := tmp_path / "empty").mkdir(0o700)
    monkeypatch.chdir(folder)
    with new_folder(Path()) as draft:
        (draft / "config.json").write_text("{}")
    assert Path("config.json").read_text() == "{}" and folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.sweep
def test_a_model_of_another_format_is_saved_like_its_original(tiny, tmp_path):
    convert(open_checkpoint(tiny(), quantize="q8_0"), tmp_path / "orbax", progress=False)
    llm = load(tmp_path / "orbax")
    with refused("give like=", InputError):
        llm.save(tmp_path / "new")
    with refused("has other settings", InputError):
        llm.save(tmp_path / "new", like=tiny("llama3"))
    llm.save(tmp_path / "new", like=tiny())
    saved, given = tensors(tmp_path / "new"), tensors(tiny())
    import gguf

    for name, x in given.items():
        kind = gguf.GGMLQuantizationType.Q8_0 if x.ndim > 1 else gguf.GGMLQuantizationType.F32
        assert np.array_equal(saved[name], gguf.dequantize(gguf.quantize(x, kind), kind))


@pytest.mark.parametrize("kind", ["numpy", "jax", "torch"])
def test_tensors_in_memory_are_the_model_on_disk(tiny, kind):
    folder = tiny(layers=1, dtype="bfloat16")
    config, given = json.loads((folder / "config.json").read_text()), tensors(folder)
    if kind == "torch":
        theirs = reference_model(folder).bfloat16()
        config, given = theirs.config, theirs.state_dict()
    llm = load(config, tensors=jax.device_put(given) if kind == "jax" else given, tokenizer=folder)
    assert llm.fingerprint == load(folder).fingerprint


def test_tensors_in_memory_are_checked_and_copied(tiny):
    config, given = json.loads((tiny() / "config.json").read_text()), tensors(tiny())
    up, settings = "model.layers.0.mlp.up_proj.weight", {"tokenizer": tiny()}
    for cause, changed in {
        r"has shape \(64, 96\), but the model's settings call for \(96, 64\)": {up: given[up].T},
        "unsupported type float64": {up: np.float64(given[up])},
        "do not account for": {up.replace("0", "7"): given[up]},
    }.items():
        with refused(cause):
            load(config, tensors=given | changed, **settings)
    with refused("needs tokenizer=", InputError):
        load(config, tensors=given)
    with refused("beside tensors=", InputError):
        load(config)
    with refused("unsupported type float64"):
        load(config, tensors={"final_norm.weight": np.ones(64)}, **settings)
    checkpoint = open_checkpoint(tiny())
    with refused(r"has shape \(64, 320\), but must have \(320, 64\)"):
        load(dataclasses.replace(checkpoint, read=lambda name: checkpoint.read(name).T))

    llm, first = (load(config, tensors=given, quantize=x, **settings) for x in (None, "q8_0"))
    given[up][:], given["model.norm.weight"][:] = 0, 0
    assert llm.model.final_norm.weight.all()
    second = load(
        config, tensors=given | tensors(tiny()) | {up: given[up]}, quantize="q8_0", **settings
    )
    assert first.fingerprint != second.fingerprint


def peft_model(base, folder):
    from peft import PeftModel

    with warnings.catch_warnings(action="error", category=UserWarning):
        return PeftModel.from_pretrained(reference_model(base), folder)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3-next", "granite4", "gemma4"])
def test_peft_computes_with_a_saved_adapter_and_transformers_with_it_merged(tiny, tmp_path, name):
    llm, random = load(tiny(name)), np.random.default_rng(0)
    llm.update(llm.model.with_lora(rank=2))
    ups = llm.model.params("*.lora_up")
    llm.update({k: random.normal(0, 0.1, x.shape).astype("f4") for k, x in ups.items()})
    llm.save_adapter(tmp_path / "adapter")
    llm.save(tmp_path / "merged")
    assert_same_logits(llm, theirs := peft_model(tiny(name), tmp_path / "adapter"))
    assert_same_logits(llm, opened(tmp_path / "merged"))
    if name == "llama":
        assert_same_logits(again := load(tmp_path / "adapter"), theirs)
        assert again.fingerprint == llm.fingerprint


def test_an_adapter_is_saved_only_if_it_holds_all_that_has_changed(tiny, tmp_path):
    llm = load(tiny())
    base = llm.model
    llm.update(base.with_lora("layers.1.query.*"))
    llm.save_adapter(tmp_path / "adapter")
    assert load(tmp_path / "adapter").fingerprint == llm.fingerprint != load(tiny()).fingerprint
    llm.update(moved(base, patterns=["final_norm.*"]))
    with refused("an adapter would lose that", InputError):
        llm.save_adapter(tmp_path / "new")
    llm.update(base.with_lora("embedding.*"))
    with refused("embedding.weight cannot be written for PEFT", InputError):
        llm.save_adapter(tmp_path / "new")


@pytest.mark.sweep
def test_a_loaded_dora_is_saved_again(tiny, tmp_path, name="gpt-neox"):
    theirs = save_adapter(tiny(name), tmp_path / "first", use_dora=True)
    llm = load(tiny(name), lora=tmp_path / "first")
    loaded = llm.fingerprint
    llm.update(llm.model.params("*.lora_*"))
    assert llm.fingerprint == loaded
    llm.save_adapter(tmp_path / "second")
    llm.save(tmp_path / "merged")
    for reference in (
        theirs,
        peft_model(tiny(name), tmp_path / "second"),
        opened(tmp_path / "merged"),
    ):
        assert_same_logits(llm, reference)
