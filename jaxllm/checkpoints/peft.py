"""LoRA adapters in the folders that PEFT saves.

PEFT names a module as transformers does, where one may hold several of the decoder's matrices.
Every model format is read into transformers' order of rows, so one adapter fits them all.
"""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from jaxllm.checkpoints.checkpoint import Checkpoint, Inventory
from jaxllm.checkpoints.huggingface.safetensors_file import list_tensors
from jaxllm.checkpoints.reading import parsing, read_json
from jaxllm.checkpoints.weights import FLOATS
from jaxllm.errors import ModelError
from jaxllm.files.disk import replacing
from jaxllm.models.adapters import Adapter, Factors
from jaxllm.models.config import ModelConfig
from jaxllm.models.families import FAMILIES

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_WRAPPER = "base_model.model."
_TENSOR = re.compile(
    r"(?P<module>(?:(?:model|language_model|transformer)\.)*(?:layers|h)\.(?P<layer>\d{1,9})\."
    r"(?P<kind>\w+\.\w+))\.lora_[AB]\.weight"
)
# Any other setting that is switched on changes the mathematics, as use_dora does.
_UNDERSTOOD = (
    *("use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights", "eva_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "inference_mode", "auto_mapping", "runtime_config", "ensure_weight_tying"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and its kin alter the base


class Module(NamedTuple):
    """A linear layer of transformers' model."""

    name: str
    layer: int
    inputs: int
    outputs: dict[str, int]  # of each of the decoder's matrices in it, in order

    def split(self, factors: Factors, scale: float) -> dict[tuple[int, str], Factors]:
        """Its part of an `Adapter`."""
        parts, start = {}, 0
        for name, size in self.outputs.items():
            up = factors.up[start : start + size] * np.float32(scale)
            parts[self.layer, name] = Factors(factors.down, up)
            start += size
        return parts


def read_adapter(path: str | os.PathLike[str], config: ModelConfig) -> Adapter:
    folder = _adapter_folder(Path(os.path.expanduser(path)))  # noqa: PTH111
    settings = _read_settings(folder / CONFIG)
    tensors = {
        name.removeprefix(_WRAPPER): tensor
        for name, tensor in list_tensors(folder / WEIGHTS).items()
        if "vision_tower." not in name  # which text never passes through
    }
    inventory, shapes = Inventory(tensors, folder / WEIGHTS), config.tensor_shapes()

    def read(name: str, *shape: int) -> np.ndarray:
        tensor = inventory.take(name)
        if tensor.kind not in FLOATS or tensor.shape != shape:
            raise ModelError(
                f"{folder} does not fit this model: {name} is {tensor.kind} of shape "
                f"{tensor.shape}, but must be floats of shape {shape}"
            )
        if not np.isfinite(values := np.asarray(tensor.read(), np.float32)).all():
            raise ModelError(f"{folder} is damaged: {name} holds NaN or infinity")
        return values

    modules = {module.name: module for module in (_module_of(name, shapes) for name in tensors)}
    factors: dict[tuple[int, str], Factors] = {}
    for name, module in modules.items():
        with parsing(folder / CONFIG, "as an adapter's settings"):
            rank, scale = _rank_and_scale(settings, name)
        down = read(f"{name}.lora_A.weight", rank, module.inputs)
        up = read(f"{name}.lora_B.weight", sum(module.outputs.values()), rank)
        factors |= module.split(Factors(down, up), scale)
    if not factors:
        raise ModelError(f"{folder / WEIGHTS} holds no LoRA weights")
    return Adapter(factors)


def list_modules(checkpoint: Checkpoint, *, mlp: bool) -> list[Module]:
    """The linear layers of every layer's attention and, if asked and there are no experts, MLP."""
    shapes = checkpoint.config.tensor_shapes()
    names = FAMILIES[checkpoint.settings.get("model_type", "llama")].names
    layers = "model.language_model.layers" if "text_config" in checkpoint.settings else names.layers
    mlp = mlp and all(len(shape) < 3 for shape in shapes.values())
    return [
        _module_of(f"{layers}.{layer}.{kind}.lora_A.weight", shapes)
        for layer in range(len(checkpoint.config.layers))
        for kind in names.linears
        if mlp or not kind.startswith("mlp.")
    ]


def write_adapter(folder: Path, factors: Mapping[str, Factors], alpha: float, base: str) -> None:
    """`factors` are by module name, all of one rank, and not yet scaled by `alpha / rank`."""
    tensors = {
        f"{_WRAPPER}{name}.lora_{letter}.weight": np.ascontiguousarray(matrix)
        for name, pair in factors.items()
        for letter, matrix in zip("AB", pair, strict=True)
    }
    kinds = sorted({".".join(name.split(".")[-2:]) for name in factors})
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": len(next(iter(factors.values())).down),
        "lora_alpha": alpha,
        "target_modules": kinds,
        "fan_in_fan_out": any(
            x.names.transposed and kinds[0] in x.names.linears for x in FAMILIES.values()
        ),
    }
    with replacing(folder / WEIGHTS) as partial:
        partial.write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
    with replacing(folder / CONFIG) as partial:
        partial.write_text(json.dumps(settings, indent=1) + "\n")


def _adapter_folder(path: Path) -> Path:
    folder = path.parent if path.name in (CONFIG, WEIGHTS) else path
    if not os.path.isdir(folder):  # noqa: PTH112
        cause = "is a file" if os.path.exists(folder) else "does not exist"  # noqa: PTH110
        raise ModelError(f"{folder} {cause}; an adapter is a folder with {CONFIG} and {WEIGHTS}")
    if not (folder / WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
        raise ModelError(f"{folder} holds a pickle, adapter_model.bin; save it as safetensors")
    for name in (CONFIG, WEIGHTS):
        if not (folder / name).exists():
            raise ModelError(f"{folder} is not a PEFT adapter: it has no {name}")
    return folder


def _read_settings(path: Path) -> dict[str, Any]:
    settings = read_json(path)
    if (kind := settings.get("peft_type")) != "LORA":
        raise ModelError(f"{path}: peft_type is {kind!r:.40}, and only LORA is supported")
    for name, value in settings.items():
        if value and isinstance(value, bool | list | dict) and name not in _UNDERSTOOD:
            raise ModelError(f"{path}: the setting {name!r:.40} is not supported")
    if (start := settings.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise ModelError(
            f"{path}: init_lora_weights {start!r:.40} is not supported; "
            "have PEFT convert the adapter to a plain LoRA"
        )
    if not isinstance(settings.get("use_rslora", False), bool):
        raise ModelError(f"{path}: use_rslora must be true or false")
    return settings


def _rank_and_scale(settings: Mapping[str, Any], module: str) -> tuple[int, float]:
    def setting(name: str, patterns: str) -> Any:
        for pattern, value in (settings.get(patterns) or {}).items():
            # Python's matcher backtracks, and could take for ever.
            if len(re.findall(r"[(*+?{]", pattern)) > 4 or re.search(r"\)[*+{]", pattern):
                raise ValueError(f"{pattern!r:.40} in {patterns} has too many groups or repeats")
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return settings.get(name, 8)

    rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    if type(rank) is not int or rank < 1:
        raise ValueError(f"r must be a whole number above 0, not {rank!r:.40}")
    if type(alpha) not in (int, float) or not abs(alpha) < 1e9:
        raise ValueError(f"lora_alpha must be a number below 1e9, not {alpha!r:.40}")
    return rank, alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _module_of(tensor: str, shapes: Mapping[str, tuple[int, ...]]) -> Module:
    match = _TENSOR.fullmatch(tensor)
    known = {kind: roles for x in FAMILIES.values() for kind, roles in x.names.linears.items()}
    if not match or match["kind"] not in known:
        raise ModelError(
            f"the adapter's tensor {tensor!r:.120} is not supported: only LoRA on attention and "
            "plain MLPs is, not on embeddings, the output head, routers or experts"
        )
    layer, roles = int(match["layer"]), known[match["kind"]].split()
    found = {name: shapes.get(f"layers.{layer}.{name}.weight", ()) for name in roles}
    if any(len(shape) != 2 for shape in found.values()):
        raise ModelError(f"the adapter does not fit this model, which has no {match['module']}")
    inputs = next(iter(found.values()))[1]
    return Module(match["module"], layer, inputs, {name: shape[0] for name, shape in found.items()})
