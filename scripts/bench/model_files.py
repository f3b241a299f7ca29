"""The files that benchmarks run on, made once and kept in the user's cache folder."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from jaxllm.files.disk import cache_folder, replacing
from tests.checkpoints.gguf_writer import write_gguf

FILE_TYPES = {"bf16": 32, "q8_0": 7, "q4_0": 2, "q4_k_m": 15}  # llama.cpp's numbers
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def folder_of(model: str) -> Path:
    """A Hugging Face folder: for a hub name, or with random weights for a shape in configs/."""
    if model.endswith(".json"):
        return _random_folder(Path(model))
    if Path(model).is_dir():
        return Path(model)
    files = ("config.json", "generation_config.json", *_TOKENIZER_FILES, "model.safetensors")
    return Path([hf_hub_download(model, name) for name in files][-1]).parent


def gguf_of(model: str, weights: str) -> Path:
    """A GGUF file, quantized by llama.cpp itself."""
    path = _home() / f"{Path(model).name.removesuffix('.json')}-{weights}.gguf"
    if path.exists():
        return path
    with replacing(path) as partial:
        if weights == "bf16":
            write_gguf(folder_of(model), partial)
            return path
        import llama_cpp
        from llama_cpp._logger import set_verbose

        set_verbose(False)
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = FILE_TYPES[weights]
        if llama_cpp.llama_model_quantize(bytes(gguf_of(model, "bf16")), bytes(partial), settings):
            raise RuntimeError(f"llama.cpp could not quantize {model}")
    return path


def _home() -> Path:
    home = cache_folder() / "bench"
    home.mkdir(parents=True, exist_ok=True)
    return home


def _random_folder(shape: Path) -> Path:
    import torch
    import transformers

    folder = _home() / shape.stem
    if (folder / "model.safetensors").exists():
        return folder
    config = transformers.AutoConfig.for_model(**json.loads(shape.read_text()))
    config.save_pretrained(folder)
    for name in _TOKENIZER_FILES:
        shutil.copyfile(hf_hub_download(TOKENIZER, name), folder / name)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    # A prime length keeps rows from repeating, without drawing billions of numbers.
    noise = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16)
    tensors = {
        name: np.resize(noise, x.shape) if x.ndim > 1 else np.ones(x.shape, noise.dtype)
        for name, x in model.named_parameters()
    }
    with replacing(folder / "model.safetensors") as partial:
        save_file(tensors, partial, {"format": "pt"})
    return folder
