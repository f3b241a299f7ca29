"""An adapter's low-rank factors, from PEFT's tensors."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jaxllm.checkpoints.checkpoint import Checkpoint, Inventory
from jaxllm.checkpoints.peft import arithmetic
from jaxllm.checkpoints.peft.modules import Module, Modules
from jaxllm.checkpoints.peft.settings import AdapterSettings
from jaxllm.checkpoints.weights import FLOATS
from jaxllm.checkpoints.weights.codes import values
from jaxllm.errors import ModelError
from jaxllm.models.adapters import OUTSIDE, TABLES, Adapter, Factors, Place, tensor_name

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:[AB]\.weight|embedding_[AB])")


class FactorReader:
    def __init__(
        self, folder: Path, settings: AdapterSettings, file: Inventory, base: Checkpoint
    ) -> None:
        self._folder, self._settings, self._file, self._base = folder, settings, file, base
        self._modules = Modules(base)
        self._factors: dict[Place, Factors] = {}
        self._scales: dict[Place, np.ndarray] = {}
        self._by_expert: dict[tuple[Place, int], dict[int, Factors]] = defaultdict(dict)
        self._merged: dict[str, np.ndarray] = {}

    def read(self, tensors: Iterable[str]) -> tuple[Adapter, dict[str, np.ndarray]]:
        """The adapter, and the few matrices that it had to be merged into."""
        for stem in dict.fromkeys(x["module"] for x in map(_FACTOR.fullmatch, tensors) if x):
            self._add(stem, self._module(stem))
        for (place, count), some in self._by_expert.items():
            self._factors[place] = _stacked(some, count)
        return Adapter(self._factors, self._scales), self._merged

    def _module(self, stem: str) -> Module:
        """PEFT wraps a module once for each of its parameters, so the first lies deepest."""
        name, depth = stem.replace(".base_layer", ""), stem.count(".base_layer")
        parameters = self._modules.stacks_in(name) or [f"{name}.weight"]
        chosen = [x for x in parameters if self._settings.lists("target_parameters", x)]
        module = self._modules.find(chosen[-1 - depth] if depth < len(chosen) else stem)
        if not module:
            raise ModelError(f"the adapter does not fit this model, which has no {name:.120}")
        layer = None if module.layer == OUTSIDE else self._base.config.layers[module.layer]
        if layer and getattr(layer.mixer, "tiled", False) and "linear_attn" in name:
            raise ModelError(
                f"GGUF reorders the heads of {name}, so its adapter needs the safetensors model"
            )
        return module

    def _add(self, stem: str, module: Module) -> None:
        rank, scale = self._settings.rank_and_scale(module.name)
        inputs, outputs = module.inputs, sum(module.outputs.values())
        if (role := next(iter(module.outputs))) in TABLES:
            down = self._floats(f"{stem}.lora_embedding_A", rank, outputs)
            up = self._floats(f"{stem}.lora_embedding_B", inputs, rank) * np.float32(scale)
            place = module.layer, role
            self._factors[place] = Factors(np.ascontiguousarray(down.T), up)
            if self._settings.dora:
                lengths = self._floats(f"{stem}.lora_magnitude_vector", inputs)
                weight = self._weight(place).T
                self._scales[place] = arithmetic.dora_scales(weight, Factors(down, up), lengths)
            return

        count = module.experts if module.experts and module.expert is None else 1
        down = self._floats(f"{stem}.lora_A.weight", count * rank, inputs)
        up = self._floats(f"{stem}.lora_B.weight", outputs, rank * count)
        if module.experts and module.expert is None:
            down = down.reshape(count, rank, inputs)
            up = np.ascontiguousarray(up.reshape(outputs, rank, count).transpose(2, 0, 1))
        if module.reshaped:
            self._merge(stem, module, Factors(down, up * np.float32(scale)))
            return
        parts = module.split(Factors(down, up), scale)
        if module.experts and self._settings.dora:
            raise ModelError(f"DoRA on experts, as on {module.name}, is not supported")
        if module.experts and module.expert is not None:
            for place, factors in parts.items():
                self._by_expert[place, module.experts][module.expert] = factors
            return
        self._factors |= parts
        if self._settings.dora:
            lengths = self._floats(f"{stem}.lora_magnitude_vector", outputs)
            for place, own in module.parts(lengths[:, None]).items():
                weight = self._weight(place)
                self._scales[place] = arithmetic.dora_scales(weight, parts[place], own[:, 0])

    def _merge(self, stem: str, module: Module, factors: Factors) -> None:
        """Latent attention's `kv_b_proj` is small, and is held head by head, partly transposed."""
        change, layer = arithmetic.product(factors), self._base.config.layers[module.layer]
        numbers = np.broadcast_to(np.arange(len(change))[:, None], change.shape)
        for role, (convert, *_) in (module.reshaped or {}).items():
            matrix = self._weight((module.layer, role)) + convert(change, layer)
            if self._settings.dora:
                lengths = self._floats(f"{stem}.lora_magnitude_vector", len(change))
                matrix = arithmetic.with_lengths(matrix, convert(numbers, layer), lengths)
            self._merged[tensor_name((module.layer, role))] = matrix.astype(np.float32, order="C")

    def _weight(self, place: Place) -> np.ndarray:
        shared = place == (OUTSIDE, "head") and self._base.config.tied
        return values(self._base.read("embedding.weight" if shared else tensor_name(place)))

    def _floats(self, name: str, *shape: int) -> np.ndarray:
        tensor = self._file.take(name)
        if tensor.kind not in FLOATS or tensor.shape != shape:
            raise ModelError(
                f"{self._folder} does not fit this model: {name} is {tensor.kind} of shape "
                f"{tensor.shape}, but must be floats of shape {shape}"
            )
        if not np.isfinite(floats := np.asarray(tensor.read(), np.float32)).all():
            raise ModelError(f"{self._folder} is damaged: {name} holds NaN or infinity")
        return floats


def _stacked(some: dict[int, Factors], count: int) -> Factors:
    """Zeros stand for the experts that were left alone, and fill the lower ranks."""
    rank, first = max(len(x.down) for x in some.values()), next(iter(some.values()))
    down = np.zeros((count, rank, first.down.shape[1]), np.float32)
    up = np.zeros((count, len(first.up), rank), np.float32)
    for expert, own in some.items():
        down[expert, : len(own.down)], up[expert, :, : len(own.down)] = own
    return Factors(down, up)
