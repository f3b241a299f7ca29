"""Writes a folder that transformers opens, in the names and arrangement that a model came in."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jaxllm.checkpoints.checkpoint import BANNED, Checkpoint, Inventory, Original
from jaxllm.checkpoints.fetching import place_of
from jaxllm.checkpoints.huggingface import WEIGHT_FILES, unwrapped
from jaxllm.checkpoints.names import Origin, find_origins
from jaxllm.checkpoints.tokenizers import TOOL_TEMPLATE
from jaxllm.checkpoints.weights import FLOATS, LazyTensor, narrowed
from jaxllm.checkpoints.weights.codes import values
from jaxllm.errors import InputError
from jaxllm.models.adapters import OUTSIDE, TABLES, Adapter
from jaxllm.models.families import FAMILIES
from jaxllm.text.tokenizer import Tokenizer

SHARD_BYTES = 2**31  # about so much is on the host at a time

_QUANTIZATION = "quantization_config", "compression_config"
_SAMPLING = {"repeat_penalty": "repetition_penalty"}


def write_model(folder: Path, checkpoint: Checkpoint, original: Original) -> None:
    """An adapter is merged into the weights."""
    shards, config = [], _unquantized(original.config)
    narrow = {name for name, x in original.tensors.items() if x.kind != "float32"}
    for number, shard in enumerate(_shards(_tensors(checkpoint, original)), 1):
        shards.append((f"model-{number:05}.safetensors", {k: x.nbytes for k, x in shard.items()}))
        (folder / shards[-1][0]).write_bytes(safetensors.numpy.save(shard, {"format": "pt"}))
        wide = (name for name, x in shard.items() if x.ndim > 1 and x.dtype == np.float32)
        if not narrow.isdisjoint(wide):
            config["dtype"] = "float32"  # or transformers would round what was kept whole
    if len(shards) == 1:
        (folder / shards[0][0]).rename(folder / WEIGHT_FILES[0])
    else:
        size = sum(sum(sizes.values()) for _, sizes in shards)
        places = {name: file for file, sizes in shards for name in sizes}
        _write(folder / WEIGHT_FILES[1], {"metadata": {"total_size": size}, "weight_map": places})
    _write(folder / "config.json", config)
    advice = {_SAMPLING.get(name, name): x for name, x in checkpoint.recommended.items()}
    advice |= {"do_sample": True} if advice.keys() - {BANNED} else {}
    ends = {"eos_token_id": sorted(checkpoint.tokenizer.end_tokens)}
    _write(folder / "generation_config.json", advice | ends)
    write_tokenizer(folder, checkpoint.tokenizer)


def write_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    (folder / "tokenizer.json").write_text(tokenizer.backend.to_str(), encoding="utf-8")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **tokenizer.special_tokens}
    _write(folder / "tokenizer_config.json", settings)
    if tokenizer.chat_template:
        (folder / "chat_template.jinja").write_text(tokenizer.chat_template, encoding="utf-8")
    if tokenizer.tool_template:
        (folder / TOOL_TEMPLATE).parent.mkdir(exist_ok=True)
        (folder / TOOL_TEMPLATE).write_text(tokenizer.tool_template, encoding="utf-8")


def _tensors(checkpoint: Checkpoint, original: Original) -> Iterator[tuple[str, np.ndarray]]:
    """The model's own tensors, and then those that it has no use for, such as a vision tower's."""
    config, names = checkpoint.config, FAMILIES[checkpoint.settings["model_type"]].names
    floats = {
        unwrapped(name): _as_floats(x, names.transposed_experts)
        for name, x in original.tensors.items()
    }
    names = replace(names, layers=unwrapped(names.layers))
    parts: dict[str, dict[str, Origin]] = defaultdict(dict)
    for name, origin in find_origins(config, names, Inventory(floats, "the model")).items():
        parts[origin.stored][name] = origin
    read, wrapped = _merging(checkpoint), {unwrapped(x): x for x in original.tensors}
    for stored, origins in parts.items():
        # The parts of a fused tensor are zero wherever another part has its values.
        bits: Any = 0
        for name, origin in origins.items():
            bits |= origin.undo(read(name)).view(np.uint32)
        whole = np.asarray(bits).view(np.float32)
        for expert, tensor in enumerate(whole) if "{}" in stored else [(0, whole)]:
            name = wrapped[stored.format(expert)]
            yield name, narrowed(tensor, FLOATS.get(original.tensors[name].kind, tensor.dtype))
    yield from ((name, _values(tensor)) for name, tensor in original.unused.items())


def _values(tensor: LazyTensor) -> np.ndarray:
    array = tensor.read()
    return array if isinstance(array, np.ndarray) else values(array)


def _as_floats(tensor: LazyTensor, transposed_experts: bool) -> LazyTensor:
    """A quantized stack of experts is [outputs, inputs] even where one of floats is not."""
    shape = tensor.shape
    if transposed_experts and tensor.kind not in FLOATS and len(shape) == 3:
        shape = shape[0], shape[2], shape[1]
    return replace(tensor, kind="float32", shape=shape)


def _merging(checkpoint: Checkpoint) -> Callable[[str], np.ndarray]:
    """Reads a tensor as float32, with its part of the adapter."""
    adapter = checkpoint.adapter or Adapter({})
    if checkpoint.config.tied and {(OUTSIDE, "embedding"), (OUTSIDE, "head")} & {*adapter.factors}:
        raise InputError("an adapter cannot be merged into a head or embedding that is tied")

    def read(name: str) -> np.ndarray:
        stem, _, leaf = name.rpartition(".")
        tensor, place = values(checkpoint.read(name)), place_of(stem)
        if leaf != "weight" or place not in adapter.factors:
            return tensor
        (down, up), scale = (
            adapter.factors[place],
            adapter.scales.get(place, np.ones(1, np.float32)),
        )
        if place[1] in TABLES:
            return (tensor + down @ up.T) * scale
        return (tensor + up @ down) * scale[:, None]

    return read


def _shards(tensors: Iterator[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, tensor in tensors:
        if shard and sum(x.nbytes for x in (tensor, *shard.values())) > SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = np.asarray(tensor, order="C")
    yield shard


def _unquantized(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: x for name, x in config.items() if name not in _QUANTIZATION}
    return kept | {name: _unquantized(x) for name, x in kept.items() if name == "text_config"}


def _write(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n")
