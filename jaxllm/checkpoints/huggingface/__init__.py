"""Hugging Face folders: `config.json`, and the weights as safetensors or as PyTorch saves them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from jaxllm.checkpoints import torch_file
from jaxllm.checkpoints.checkpoint import (
    Inventory,
    Original,
    StoredModel,
    dropped,
    usable_recommendations,
)
from jaxllm.checkpoints.huggingface import safetensors_file
from jaxllm.checkpoints.huggingface.quantization import MODELOPT_CONFIG, read_scheme
from jaxllm.checkpoints.huggingface.unpacking import is_empty_bias, unpacked
from jaxllm.checkpoints.mtp import with_mtp
from jaxllm.checkpoints.names import find_tensors
from jaxllm.checkpoints.reading import folder_of, leading_bytes, read_json
from jaxllm.checkpoints.tokenizers import find_tokenizer_file, read_tokenizer
from jaxllm.checkpoints.weights import KINDS, LazyTensor
from jaxllm.errors import ModelError
from jaxllm.models.families import FAMILIES, model_config, text_settings
from jaxllm.text.tokenizer import Tokenizer

# One file, or an index of shards. The best come first.
WEIGHT_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
TRACES = ("config.json", "*.safetensors")

_WRAPPERS = ("model.", "language_model.", "model.", "transformer.", "backbone.")
_TIED = "tie_word_embeddings"
_BUFFERS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")


def find(path: Path) -> Path | None:
    if path.is_dir():
        return path if all(any(path.glob(pattern)) for pattern in TRACES) else None
    fits = safetensors_file.is_safetensors(leading_bytes(path)) or path.match("pytorch_model*.bin")
    return path if fits else None


def open_model(path: Path, context: int | None) -> StoredModel:
    folder = folder_of(path)
    given = read_json(folder / "config.json")
    scheme = read_scheme(given, folder / MODELOPT_CONFIG)
    model_config(text_settings(given), context)  # an unknown model is refused before its files
    files = _weight_files(path)
    found = unpacked({k: x for file in files for k, x in list_tensors(file).items()}, scheme)
    model = stored_model(given, found, folder, context, partial(open_tokenizer, path))
    advice = read_json(folder / "generation_config.json", optional=True)
    advice = usable_recommendations(advice | {"repeat_penalty": advice.get("repetition_penalty")})
    sources = folder / "config.json", folder / MODELOPT_CONFIG, *files
    return replace(model, files=sources, recommended=advice)


def stored_model(
    given: Mapping[str, Any],
    stored: Mapping[str, LazyTensor],
    source: Path | str,
    context: int | None,
    tokenizer: Callable[[], Tokenizer],
) -> StoredModel:
    """From the content of a config.json, and tensors by transformers' names."""
    settings, found = text_settings(given), {unwrapped(name): x for name, x in stored.items()}
    if given.get(_TIED) not in (None, settings.get(_TIED)):  # a multimodal config says both
        settings = {**settings, _TIED: "lm_head.weight" not in found}
    config, names = model_config(settings, context), FAMILIES[settings["model_type"]].names
    inventory, names = Inventory(found, source), replace(names, layers=unwrapped(names.layers))
    tensors = find_tensors(config, names, inventory)
    empty = {name for name in found.keys() - inventory.taken if is_empty_bias(name, found)}
    inventory.discard(empty.__contains__)
    inventory.refuse_leftovers(
        lambda x: not x.startswith(f"{names.layers}.") or x.endswith(_BUFFERS)
    )

    used, unused = {}, {}
    for name, tensor in stored.items():
        is_head = names.others.get(unwrapped(name).removesuffix(".weight")) == "head"
        if unwrapped(name) in inventory.taken:
            used[name] = replace(tensor, read=dropped)
        elif tensor.kind in KINDS and unwrapped(name) not in empty and not is_head:
            unused[name] = tensor
    original = Original(given, used, unused)
    model = StoredModel(settings, config, tensors, (), tokenizer, original=original)
    return with_mtp(model, names, found)


def open_tokenizer(path: Path, model_folder: Path | None = None) -> Tokenizer:
    return read_tokenizer(find_tokenizer_file(folder_of(path)), model_folder)


def list_tensors(path: Path) -> dict[str, LazyTensor]:
    return (torch_file if path.suffix == ".bin" else safetensors_file).list_tensors(path)


def shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name or not name.isprintable():
            raise ModelError(f"{index} names {name!r}, which is not a file beside it")
    return sorted(set(weight_map.values()))


def _weight_files(path: Path) -> list[Path]:
    """`path` is the folder, or one of the files."""
    folder = folder_of(path)
    pickled = path.suffix == ".bin" if path.is_file() else not any(folder.glob("*.safetensors*"))
    whole, index = (folder / name for name in (WEIGHT_FILES[2:] if pickled else WEIGHT_FILES[:2]))
    if path.is_file() and not index.exists():
        return [path]
    if whole.exists():
        return [whole]
    if index.exists():
        shards = [folder / name for name in shard_names(index)]
        for shard in shards:
            if not shard.exists():
                raise ModelError(f"the shard {shard} is missing")
        return shards
    if files := sorted(folder.glob("*.safetensors")):
        return files
    raise ModelError(f"{folder} has no safetensors weights, and no pytorch_model.bin")


def unwrapped(name: str) -> str:
    """Less the names of the classes that hold the text model."""
    for wrapper in _WRAPPERS:
        name = name.removeprefix(wrapper)
    return name
