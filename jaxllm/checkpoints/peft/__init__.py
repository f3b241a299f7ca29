"""LoRA adapters in the folders that PEFT saves."""

import json
import re
import statistics
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy

from jaxllm.checkpoints import huggingface
from jaxllm.checkpoints.checkpoint import Checkpoint, Inventory
from jaxllm.checkpoints.peft.factors import FactorReader
from jaxllm.checkpoints.peft.joining import by_module
from jaxllm.checkpoints.peft.modules import Module, list_modules, names_of
from jaxllm.checkpoints.peft.saved_modules import with_saved_modules, with_tensors
from jaxllm.checkpoints.peft.settings import AdapterSettings
from jaxllm.checkpoints.weights import LazyTensor
from jaxllm.errors import InputError, ModelError
from jaxllm.files.disk import replacing
from jaxllm.models.adapters import Factors
from jaxllm.models.families import FAMILIES

__all__ = [
    "CONFIG",
    "WEIGHTS",
    "Module",
    "adapted",
    "by_module",
    "find",
    "list_modules",
    "write_adapter",
]

CONFIG, WEIGHTS = huggingface.ADAPTER_CONFIG, huggingface.ADAPTER_WEIGHTS[0]

_WRAPPER = "base_model.model."
# Text never passes through these.
_TOWERS = ("vision_", "visual.", "audio_tower.", "embed_vision.", "embed_audio.", "multi_modal_")


def find(path: Path) -> Path | None:
    """The folder, if this is an adapter or one of its files, and not also a whole model."""
    if path.name in (CONFIG, *huggingface.ADAPTER_WEIGHTS) and path.is_file():
        return path.parent
    whole = any((path / name).exists() for name in huggingface.WEIGHT_FILES)
    return path if (path / CONFIG).exists() and not whole else None


def read_settings(folder: Path) -> AdapterSettings:
    if not folder.is_dir():
        raise ModelError(f"{folder} is a file; an adapter is a folder with {CONFIG} and {WEIGHTS}")
    if not (folder / CONFIG).exists():
        raise ModelError(f"{folder} is not a PEFT adapter: it has no {CONFIG}")
    return AdapterSettings.read(folder / CONFIG)


def adapted(base: Checkpoint, folder: Path) -> Checkpoint:
    """The model with the adapter's factors, and with the tensors that the adapter holds whole."""
    if base.adapter:
        raise InputError("the model is an adapter already, and cannot take another")
    settings = read_settings(folder)
    paths = [folder / name for name in huggingface.ADAPTER_WEIGHTS]
    if not (path := next(filter(Path.exists, paths), None)):
        raise ModelError(f"{folder} is not a PEFT adapter: it has no {WEIGHTS}")
    stored = {x.removeprefix(_WRAPPER): t for x, t in huggingface.list_tensors(path).items()}
    unused = names_of(base).unused
    stored = {
        name: tensor
        for name, tensor in stored.items()
        if not huggingface.unwrapped(name).startswith(_TOWERS)
        and not unused(huggingface.unwrapped(name), base.config)
    }
    if not stored:
        raise ModelError(f"{path} holds no LoRA weights")

    low_rank = {name: tensor for name, tensor in stored.items() if ".lora_" in name}
    whole = {name: tensor for name, tensor in stored.items() if name not in low_rank}
    base, file = with_saved_modules(base, whole, settings, path), Inventory(low_rank, path)
    adapter, merged = FactorReader(folder, settings, file, base).read(low_rank)
    file.refuse_leftovers(lambda name: False)
    lazy = {name: LazyTensor("float32", x.shape, x.view) for name, x in merged.items()}
    return replace(with_tensors(base, base.config, lazy), adapter=adapter)


def write_adapter(
    folder: Path,
    factors: Mapping[str, Factors],
    alpha: float | None,
    base: str | None,
    magnitudes: Mapping[str, np.ndarray] = {},
) -> None:
    """`factors` are by module name, and not yet scaled by `alpha / rank`. None is no scale."""
    tensors = {
        f"{_WRAPPER}{name}.lora_{letter}.weight": np.ascontiguousarray(matrix)
        for name, pair in factors.items()
        for letter, matrix in zip("AB", pair, strict=True)
    }
    tensors |= {f"{_WRAPPER}{name}.lora_magnitude_vector": x for name, x in magnitudes.items()}
    # transformers renames the outermost module of some families as it loads them.
    ranks = {re.sub(r"^backbone\.", "", name): len(pair.down) for name, pair in factors.items()}
    rank = statistics.mode(ranks.values())
    others = {re.escape(name): own for name, own in ranks.items() if own != rank}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": rank if alpha is None else alpha,
        "rank_pattern": others,
        "alpha_pattern": others if alpha is None else {},
        "target_modules": sorted(ranks),
        "use_dora": bool(magnitudes),
        "fan_in_fan_out": any(
            x.names.transposed and max(ranks).startswith(x.names.layers) for x in FAMILIES.values()
        ),
    }
    with replacing(folder / WEIGHTS) as partial:
        partial.write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
    with replacing(folder / CONFIG) as partial:
        partial.write_text(json.dumps(settings, indent=1) + "\n")
