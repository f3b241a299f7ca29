"""Writes a Hugging Face Llama in Meta's layout, with torch."""

import json
import re
import shutil

import safetensors.torch
import torch

from tests.checkpoints.gguf_writer import interleave_halves

# Each tensor's name, and the axis along which model parallelism cuts it.
_LAYOUT = {
    "model.norm": ("norm", None),
    "lm_head": ("output", 0),
    "input_layernorm": ("attention_norm", None),
    "post_attention_layernorm": ("ffn_norm", None),
    "self_attn.q_proj": ("attention.wq", 0),
    "self_attn.k_proj": ("attention.wk", 0),
    "self_attn.v_proj": ("attention.wv", 0),
    "self_attn.o_proj": ("attention.wo", 1),
    "mlp.gate_proj": ("feed_forward.w1", 0),
    "mlp.down_proj": ("feed_forward.w2", 1),
    "mlp.up_proj": ("feed_forward.w3", 0),
}
TINY_PARAMS = {
    "dim": 64,
    "n_layers": 2,
    "n_heads": 4,
    "n_kv_heads": 2,
    "vocab_size": -1,
    "norm_eps": 1e-5,
    "multiple_of": 32,
    "ffn_dim_multiplier": 0.5,
    "max_seq_len": 256,
}


def write_meta(source, folder, *, shards=2, embedding_axis=0):
    """`source` holds the tiny "llama"."""
    layout = _LAYOUT | {"model.embed_tokens": ("tok_embeddings", embedding_axis)}
    states = [{"rope.freqs": torch.ones(8)} for _ in range(shards)]
    for key, tensor in safetensors.torch.load_file(source / "model.safetensors").items():
        layer, stem = re.fullmatch(r"(?:model\.(layers\.\d+\.))?(.*)\.weight", key).groups("")
        name, axis = layout[stem]
        if name in ("attention.wq", "attention.wk"):
            tensor = interleave_halves(tensor, head_dim=16)
        parts = [tensor] * shards if axis is None else tensor.clone().chunk(shards, axis)
        for state, part in zip(states, parts, strict=True):
            state[f"{layer}{name}.weight"] = part  # a strided view, as torch saves it
    folder.mkdir(parents=True)
    for rank, state in enumerate(states):
        torch.save(state, folder / f"consolidated.{rank:02}.pth")
    (folder / "params.json").write_text(json.dumps(TINY_PARAMS))
    shutil.copy(source / "tokenizer.json", folder)
    return folder
