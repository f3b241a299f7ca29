"""GGUF models: llama.cpp's tensor names and row order, undone."""

import logging

from jaxllm.checkpoints.checkpoint import Inventory, Weights, usable_recommendations
from jaxllm.checkpoints.gguf_file import GgufFiles
from jaxllm.checkpoints.gguf_settings import translate
from jaxllm.checkpoints.tensors import FLOATS, LazyTensor, pairs_to_halves, split_rows, stacked
from jaxllm.errors import ModelError
from jaxllm.models.config import ModelConfig
from jaxllm.models.families import model_config

_NAMES = {
    "embedding": "token_embd",
    "positions": "position_embd",
    "final_norm": "output_norm",
    "head": "output",
    "attention_norm": "attn_norm",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "output": "attn_output",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "attention_post_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "router": "ffn_gate_inp",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "mlp_post_norm": "post_ffw_norm",
}
_QKV = ("query", "key", "value")
_ROTATES_NEIGHBOURS = ("llama", "smollm3")
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
}


def open_weights(files: GgufFiles, context: int | None) -> Weights:
    inventory = Inventory(files.tensors, files.paths[0])
    settings = translate(files.metadata, inventory)
    config = model_config(settings, context)
    architecture = files.metadata["general.architecture"]
    tensors = {}
    for name, shape in config.tensor_shapes().items():
        tensor = _find(name, inventory, config, architecture)
        if len(shape) == 1 and tensor.kind not in FLOATS:
            raise ModelError(f"tensor {name} is quantized, which only a matrix can be")
        if architecture in _ROTATES_NEIGHBOURS and name.split(".")[-2] in ("query", "key"):
            if settings["rope_scaling"]["partial_rotary_factor"] != 1:
                raise ModelError(f"{architecture} models must rotate the whole of each head")
            tensor = pairs_to_halves(tensor, config.head_dim)
        tensors[name] = tensor
    inventory.refuse_leftovers(
        lambda name: name.endswith(("attn_rot_embd", "attn_rot_embd.weight"))
    )
    advice = {
        name: files.metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()
    }
    weights = Weights(settings, config, tensors, files.paths, usable_recommendations(advice))
    if files.widened:
        changes = ", ".join(f"{name} as {kind}" for name, kind in sorted(files.widened.items()))
        logging.getLogger("jaxllm").warning(
            "loading %s: the values are the same, but take more memory", changes
        )
    return weights


def _find(name: str, inventory: Inventory, config: ModelConfig, architecture: str) -> LazyTensor:
    *layer, role, leaf = name.split(".")
    if not layer:
        return inventory.take(f"{_NAMES[role]}.{leaf}")
    block = f"blk.{layer[1]}"
    stem = f"{block}.{_NAMES[role]}"
    if role in _QKV and (fused := f"{block}.attn_qkv.{leaf}") in inventory:
        sizes = [n * config.head_dim for n in (config.heads, config.kv_heads, config.kv_heads)]
        return split_rows(inventory.take(fused), sizes, _QKV.index(role), fused)
    if architecture == "phi3" and role in ("gate", "up"):
        fused = f"{block}.ffn_up.{leaf}"
        return split_rows(inventory.take(fused), [config.ffn_size] * 2, int(role == "up"), fused)
    if config.experts and config.layers[int(layer[1])].sparse and role in ("gate", "up", "down"):
        if f"{stem}.0.{leaf}" not in inventory:
            return inventory.take(f"{stem}_exps.{leaf}")
        # The first Mixtral files have a tensor for each expert.
        return stacked([inventory.take(f"{stem}.{i}.{leaf}") for i in range(config.experts.count)])
    return inventory.take(f"{stem}.{leaf}")
