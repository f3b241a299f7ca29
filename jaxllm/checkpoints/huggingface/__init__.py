"""Hugging Face folders: `config.json` and safetensors files."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from jaxllm.checkpoints.checkpoint import Inventory, StoredModel, usable_recommendations
from jaxllm.checkpoints.huggingface.safetensors_file import is_safetensors, list_tensors
from jaxllm.checkpoints.names import find_tensors
from jaxllm.checkpoints.reading import folder_of, leading_bytes, read_json
from jaxllm.checkpoints.tokenizers import find_tokenizer_file, read_tokenizer
from jaxllm.errors import ModelError
from jaxllm.models.families import FAMILIES, model_config, text_settings
from jaxllm.text.tokenizer import Tokenizer

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
TRACES = ("config.json", "*.safetensors")

_WRAPPERS = ("model.", "language_model.", "model.", "transformer.")
_BUFFERS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")


def find(path: Path) -> Path | None:
    if path.is_dir():
        return path if all(any(path.glob(pattern)) for pattern in TRACES) else None
    return path if is_safetensors(leading_bytes(path)) else None


def open_model(path: Path, context: int | None) -> StoredModel:
    folder = folder_of(path)
    settings = text_settings(read_json(folder / "config.json"))
    config, names = model_config(settings, context), FAMILIES[settings["model_type"]].names
    files = [path] if path.is_file() and not (folder / INDEX).exists() else _weight_files(folder)
    found = {_unwrapped(name): x for file in files for name, x in list_tensors(file).items()}
    inventory, layers = Inventory(found, folder), _unwrapped(names.layers)
    tensors = find_tensors(config, replace(names, layers=layers), inventory)
    inventory.refuse_leftovers(lambda x: not x.startswith(f"{layers}.") or x.endswith(_BUFFERS))
    advice = read_json(folder / "generation_config.json", optional=True)
    advice = usable_recommendations(advice | {"repeat_penalty": advice.get("repetition_penalty")})
    sources = folder / "config.json", *files
    return StoredModel(settings, config, tensors, sources, partial(open_tokenizer, path), advice)


def open_tokenizer(path: Path, model_folder: Path | None = None) -> Tokenizer:
    return read_tokenizer(find_tokenizer_file(folder_of(path)), model_folder)


def shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name or not name.isprintable():
            raise ModelError(f"{index} names {name!r}, which is not a file beside it")
    return sorted(set(weight_map.values()))


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if (folder / INDEX).exists():
        shards = [folder / name for name in shard_names(folder / INDEX)]
        for shard in shards:
            if not shard.exists():
                raise ModelError(f"the shard {shard} is missing")
        return shards
    if files := sorted(folder.glob("*.safetensors")):
        return files
    hint = "; pytorch_model.bin is not supported" if any(folder.glob("pytorch_model*")) else ""
    raise ModelError(f"{folder} has no safetensors weights{hint}")


def _unwrapped(name: str) -> str:
    for wrapper in _WRAPPERS:
        name = name.removeprefix(wrapper)
    return name
