"""Writes a Hugging Face folder as GGUF, the way llama.cpp's converter lays it out.

It shares no code with the reader: tensor names come from the `gguf` package, and settings from
transformers.
"""

import json
import re
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (teaches NumPy, and so safetensors, bfloat16)
import numpy as np
from safetensors import safe_open

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "mixtral": gguf.MODEL_ARCH.LLAMA,
    "smollm3": gguf.MODEL_ARCH.SMOLLM3,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "gemma2": gguf.MODEL_ARCH.GEMMA2,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "phi3": gguf.MODEL_ARCH.PHI3,
    "gpt2": gguf.MODEL_ARCH.GPT2,
}
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(.*)")


def write_gguf(folder, path, dtype="bf16", *, split_tensors=0, edit=None):
    """Returns the path of the (first) file. `edit` may change the writer before it writes."""
    import transformers

    folder = Path(folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = ARCHITECTURES[config.model_type]
    name = gguf.MODEL_ARCH_NAMES[architecture]
    writer = gguf.GGUFWriter(path, name, split_max_tensors=split_tensors)
    _add_shape(writer, config)
    if config.model_type != "gpt2":
        _add_rope(writer, config)
    _add_tokenizer(writer, folder, config)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    if config.model_type == "qwen3_moe":  # the package has no names for its dense layers
        names.mapping |= gguf.get_tensor_name_map(
            gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers
        ).mapping
    for key, tensor in _tensors(folder, config):
        _add_tensor(writer, names.get_name(key, try_suffixes=(".weight", ".bias")), tensor, dtype)
    if edit:
        edit(writer)
    finish(writer)
    return writer.format_shard_names(Path(path))[0]


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _head_dim(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _add_shape(writer, config):
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_dim(config))
    writer.add_value_length(_head_dim(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    optional = {
        "sliding_window": writer.add_sliding_window,
        "num_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
    }
    for name, add in optional.items():
        if value := getattr(config, name, None):
            add(value)
    if config.model_type == "smollm3":
        writer.add_array("smollm3.attention.rope_pattern", list(map(bool, config.no_rope_layers)))
    if config.model_type == "gemma3_text":
        writer.add_sliding_window_pattern([t == "sliding_attention" for t in config.layer_types])


def _add_rope(writer, config):
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    if "full_attention" in rope:
        writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    kind, dims = rope["rope_type"], int(_head_dim(config) * rope.get("partial_rotary_factor", 1))
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(dims)
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if kind == "longrope":
        writer.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS[kind](config)[1])
        writer.add_tensor("rope_factors_long.weight", np.float32(rope["long_factor"]))
        writer.add_tensor("rope_factors_short.weight", np.float32(rope["short_factor"]))
    if kind == "llama3":
        turns = rope["original_max_position_embeddings"] / (2 * np.pi)
        turns /= rope["rope_theta"] ** (np.arange(0, dims, 2) / dims)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        writer.add_tensor("rope_freqs.weight", np.float32(1 / ((1 - kept) / rope["factor"] + kept)))


def _add_tokenizer(writer, folder, config):
    text = (folder / "tokenizer.json").read_text(encoding="utf-8")
    tokenizer = json.loads(text)
    pieces = [f"[PAD{id}]" for id in range(config.vocab_size)]
    types = [gguf.TokenType.UNUSED] * config.vocab_size
    for piece, id in tokenizer["model"]["vocab"].items():
        pieces[id], types[id] = piece, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        pieces[added["id"]] = added["content"]
        types[added["id"]] = gguf.TokenType["CONTROL" if added["special"] else "USER_DEFINED"]
    splits_digits = "Digits" in json.dumps(tokenizer["pre_tokenizer"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if splits_digits else "gpt-2")
    writer.add_token_list(pieces)
    writer.add_token_types(types)
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token("TemplateProcessing" in json.dumps(tokenizer["post_processor"]))
    settings = json.loads((folder / "tokenizer_config.json").read_text(encoding="utf-8"))
    jinja = folder / "chat_template.jinja"
    if template := jinja.read_text() if jinja.exists() else settings.get("chat_template"):
        writer.add_chat_template(template)


def _tensors(folder, config):
    family, experts = config.model_type, {}
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "numpy") as tensors:
            for key in tensors.offset_keys():
                tensor = tensors.get_tensor(key).astype(np.float32)
                if match := _EXPERT.fullmatch(key):
                    experts.setdefault(f"{match[1]}.{match[3]}", {})[int(match[2])] = tensor
                    continue
                if family == "gpt2" and key.endswith(".attn.bias"):
                    continue
                if family == "gpt2" and ".c_" in key:
                    tensor = tensor.T
                if family.startswith("gemma") and key.endswith("norm.weight"):
                    tensor = tensor + 1
                if family in ("llama", "mistral", "mixtral", "smollm3") and re.search(
                    "[qk]_proj", key
                ):
                    tensor = interleave_halves(tensor, _head_dim(config))
                yield key, tensor
    for key, parts in experts.items():
        if family == "mixtral":  # the package knows these only by Meta's names
            key = key.removeprefix("model.").replace("block_sparse_moe", "feed_forward")
        yield key, np.stack([parts[index] for index in sorted(parts)])


def interleave_halves(rows, head_dim):
    """From Hugging Face's order of Q or K rows to Meta's."""
    half = head_dim // 2
    order = [
        start + j + side
        for start in range(0, len(rows), head_dim)
        for j in range(half)
        for side in (0, half)
    ]
    return rows[order]


def _add_tensor(writer, name, tensor, dtype):
    stays_float = tensor.ndim == 1 or "ffn_gate_inp" in name or "position_embd" in name
    kind = gguf.GGMLQuantizationType["F32" if stays_float else dtype.upper()]
    writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(tensor), kind), raw_dtype=kind)
