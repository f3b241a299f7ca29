"""Hugging Face folders: `config.json` and safetensors files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm.checkpoints.checkpoint import Inventory, Weights, usable_recommendations
from jaxllm.checkpoints.reading import read_json
from jaxllm.checkpoints.safetensors_file import list_tensors
from jaxllm.checkpoints.tensors import FLOATS, LazyTensor, split_rows, stacked
from jaxllm.errors import ModelError
from jaxllm.models.config import ModelConfig
from jaxllm.models.families import model_config, text_settings

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"

_LLAMA = {
    "embedding": "embed_tokens",
    "final_norm": "norm",
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
    "router": "mlp.gate",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_GEMMA = _LLAMA | {
    "attention_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}
_QKV = ("query", "key", "value")
_PHI3 = _LLAMA | dict.fromkeys(_QKV, "self_attn.qkv_proj")
_PHI3 |= dict.fromkeys(("gate", "up"), "mlp.gate_up_proj")
_GPT2 = dict.fromkeys(_QKV, "attn.c_attn") | {
    "embedding": "wte",
    "positions": "wpe",
    "final_norm": "ln_f",
    "attention_norm": "ln_1",
    "output": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}
_NAMES = {"gemma2": _GEMMA, "gemma3_text": _GEMMA, "phi3": _PHI3, "gpt2": _GPT2}
_MIXTRAL_EXPERT = {"gate": "w1", "down": "w2", "up": "w3"}
_WRAPPERS = ("model.", "language_model.", "model.", "transformer.")
_BUFFERS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")


def open_weights(folder: Path, context: int | None, file: Path | None = None) -> Weights:
    settings = text_settings(read_json(folder / "config.json"))
    config = model_config(settings, context)
    files = [file] if file and not (folder / INDEX).exists() else _weight_files(folder)
    found = {}
    for path in files:
        for name, tensor in list_tensors(path).items():
            for wrapper in _WRAPPERS:
                name = name.removeprefix(wrapper)
            found[name] = tensor
    finder = _Finder(Inventory(found, folder), config, settings["model_type"])
    tensors = {name: finder.find(name) for name in config.tensor_shapes()}
    finder.inventory.refuse_leftovers(
        lambda name: not name.startswith(("layers.", "h.")) or name.endswith(_BUFFERS)
    )
    recommended = _recommended(read_json(folder / "generation_config.json", optional=True))
    return Weights(settings, config, tensors, (folder / "config.json", *files), recommended)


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


def _recommended(generation: Mapping[str, Any]) -> dict[str, float]:
    values = {**generation, "repeat_penalty": generation.get("repetition_penalty")}
    return usable_recommendations(values)


def _plus_one(norm: LazyTensor) -> np.ndarray:
    return np.asarray(norm.read(), np.float32) + 1


class _Finder:
    """Finds each of a config's tensors under the family's own name and arrangement."""

    def __init__(self, inventory: Inventory, config: ModelConfig, family: str) -> None:
        self.inventory, self._config, self._family = inventory, config, family
        self._names = _NAMES.get(family, _LLAMA) | {"head": "lm_head"}

    def find(self, name: str) -> LazyTensor:
        *layer, role, leaf = name.split(".")
        config, prefix = self._config, ""
        if layer:
            prefix = f"{'h' if self._family == 'gpt2' else 'layers'}.{layer[1]}."
            if config.layers[int(layer[1])].sparse and role in ("router", "gate", "up", "down"):
                return self._mixture(prefix, role)
        stored = f"{prefix}{self._names[role]}.{leaf}"
        tensor = self._take(stored)
        if self._family == "gpt2" and layer:  # its Conv1D keeps [inputs, outputs]
            tensor = tensor.rearranged(tensor.shape[::-1], np.transpose)
        if self._family in ("gpt2", "phi3") and role in _QKV:
            sizes = [n * config.head_dim for n in (config.heads, config.kv_heads, config.kv_heads)]
            return split_rows(tensor, sizes, _QKV.index(role), stored)
        if self._family == "phi3" and role in ("gate", "up"):
            return split_rows(tensor, [config.ffn_size] * 2, int(role == "up"), stored)
        if self._family.startswith("gemma") and role.endswith("norm"):
            return LazyTensor("float32", tensor.shape, lambda: _plus_one(tensor))
        return tensor

    def _mixture(self, prefix: str, role: str) -> LazyTensor:
        assert self._config.experts
        count, width = self._config.experts.count, self._config.experts.ffn_size
        as_mixtral = f"{prefix}block_sparse_moe.gate.weight" in self.inventory
        prefix += "block_sparse_moe" if as_mixtral else "mlp"
        if role == "router":
            return self._take(f"{prefix}.gate.weight")
        if f"{prefix}.experts.down_proj" not in self.inventory:
            part = _MIXTRAL_EXPERT[role] if as_mixtral else f"{role}_proj"
            return stacked(
                [self._take(f"{prefix}.experts.{i}.{part}.weight") for i in range(count)]
            )
        # transformers 5 can also save experts as it holds them: stacked, with gate and up fused.
        if role == "down":
            return self._take(f"{prefix}.experts.down_proj")
        fused = self._take(f"{prefix}.experts.gate_up_proj")
        if fused.shape[:2] != (count, 2 * width):
            raise ModelError(f"tensor {prefix}.experts.gate_up_proj has the wrong shape")
        shape = (count, width, *fused.shape[2:])
        return fused.rearranged(shape, lambda both: np.split(both, 2, axis=1)[role == "up"])

    def _take(self, name: str) -> LazyTensor:
        tensor = self.inventory.take(name)
        if tensor.kind not in FLOATS:
            raise ModelError(f"tensor {name} has the unsupported type {tensor.kind}")
        return tensor
