"""The files that benchmarks run on, made once and kept in the user's cache folder."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download

from jaxllm.files.disk import cache_folder, replacing
from jaxllm.models.families import text_settings
from scripts.bench.converter import Converter
from tests import tiny_models
from tests.checkpoints.gguf_writer import ARCHITECTURES, write_gguf

# llama.cpp's numbers.
FILE_TYPES = {"bf16": 32, "q8_0": 7, "q4_0": 2, "q4_k_m": 15, "q4_1": 3, "q5_1": 9, "q2_k": 10}
FILE_TYPES |= {"q3_k_m": 12, "iq3_s": 26, "iq4_nl": 25, "iq4_xs": 30}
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
    path = stored(model, f"-{weights}.gguf")
    if path.exists():
        return path
    with replacing(path) as partial:
        if weights == "bf16":
            _write_bf16(folder_of(model), partial)
            return path
        import llama_cpp
        from llama_cpp._logger import set_verbose

        set_verbose(False)
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = FILE_TYPES[weights]
        if llama_cpp.llama_model_quantize(bytes(gguf_of(model, "bf16")), bytes(partial), settings):
            raise RuntimeError(f"llama.cpp could not quantize {model}")
    return path


def stored(model: str, suffix: str = "") -> Path:
    """Where a file or folder that was made from the model is kept."""
    home = cache_folder() / "bench"
    home.mkdir(parents=True, exist_ok=True)
    return home / (Path(model).name.removesuffix(".json") + suffix)


def _write_bf16(folder: Path, path: Path) -> None:
    """The newer families need llama.cpp's converter."""
    if json.loads((folder / "config.json").read_text())["model_type"] in ARCHITECTURES:
        write_gguf(folder, path)
    else:
        with Converter() as converter:
            converter.convert(folder, path, "MOSTLY_BF16")


def _random_folder(shape: Path) -> Path:
    import torch

    folder = stored(str(shape))
    if (folder / "tokenizer_config.json").exists():
        return folder
    settings = dict(text_settings(json.loads(shape.read_text())))
    with torch.device("meta"):
        model = tiny_models.build(settings.pop("model_type"), settings).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    # A prime length keeps rows from repeating, without drawing billions of numbers.
    noise = 0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))
    for tensor in model.state_dict().values():
        noise = noise.roll(1)  # OpenVINO would keep equal tensors once, and so read less
        for part in tensor.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)] if tensor.ndim > 1 else torch.ones(len(part)))
    model.save_pretrained(folder, max_shard_size="2GB")
    tiny_models.save_tokenizer(folder, model.config.vocab_size)
    return folder
