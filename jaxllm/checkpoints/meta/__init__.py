"""Meta's own layout: `params.json` and one `consolidated.NN.pth` for each model-parallel rank."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm.checkpoints.checkpoint import Inventory, StoredModel
from jaxllm.checkpoints.reading import folder_of, leading_bytes, read_json
from jaxllm.checkpoints.tokenizers import find_tokenizer_file, read_tokenizer
from jaxllm.checkpoints.torch_file import ZIP_MAGIC, list_tensors
from jaxllm.checkpoints.weights import LazyTensor, concatenated
from jaxllm.errors import ModelError, argument
from jaxllm.models.families import model_config
from jaxllm.models.families.conversions import ROPE_PAIRS
from jaxllm.models.families.settings import Settings
from jaxllm.text.tokenizer import Tokenizer

TRACES = ("params.json",)

_SHARD = re.compile(r"consolidated\.\d\d\.pth")
_NAMES = {
    "embedding": "tok_embeddings",
    "final_norm": "norm",
    "head": "output",
    "attention_norm": "attention_norm",
    "query": "attention.wq",
    "key": "attention.wk",
    "value": "attention.wv",
    "output": "attention.wo",
    "mlp_norm": "ffn_norm",
    "gate": "feed_forward.w1",
    "down": "feed_forward.w2",
    "up": "feed_forward.w3",
}
_PARAMS = {
    *("dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "norm_eps"),
    *("multiple_of", "ffn_dim_multiplier", "max_seq_len", "max_batch_size"),
    *("rope_theta", "use_scaled_rope", "rope_scaling_factor"),
}
# params.json omits the rope factor. It is 8, except in Llama 3.2 1B and 3B: (dim, n_layers).
_ROPE_FACTORS = {(2048, 16): 32.0, (3072, 28): 32.0}


def find(path: Path) -> Path | None:
    found = _shards(path) if path.is_dir() else leading_bytes(path).startswith(ZIP_MAGIC)
    return path if found else None


def open_model(path: Path, context: int | None, params: Path | None = None) -> StoredModel:
    """`path` is the folder, or one of its shards."""
    folder = folder_of(path)
    files = _shards(folder) if path.is_dir() or _SHARD.fullmatch(path.name) else [path]
    for rank, file in enumerate(files):
        if _SHARD.fullmatch(file.name) and file.name != f"consolidated.{rank:02}.pth":
            raise ModelError(f"the shard {folder / f'consolidated.{rank:02}.pth'} is missing")
    if not files:
        raise ModelError(f"the shard {folder / 'consolidated.00.pth'} is missing")
    params = params or folder / "params.json"
    if not params.exists():
        raise ModelError(f"{params} is missing; name it with {argument('params', flag_too=True)}")

    shards = [Inventory(list_tensors(file), file) for file in files]
    settings = translate(Settings(read_json(params)), shards)
    config = model_config(settings)
    tensors = {}

    def to_halves(rows: np.ndarray) -> np.ndarray:
        return ROPE_PAIRS.move(rows, config.layers[0])

    for name, shape in config.tensor_shapes().items():
        *layer, role, leaf = name.split(".")
        parts = [shard.take(".".join([*layer, _NAMES[role], leaf])) for shard in shards]
        tensors[name] = _joined(parts, shape)
        if role in ("query", "key"):
            tensors[name] = tensors[name].rearranged(tensors[name].shape, to_halves)
    shards[0].refuse_leftovers(lambda name: name.endswith("rope.freqs"))
    return StoredModel(settings, config, tensors, (params, *files), partial(open_tokenizer, path))


def open_tokenizer(path: Path) -> Tokenizer:
    """Llama 1 and 2 keep one above the folders of all sizes."""
    return read_tokenizer(find_tokenizer_file(folder_of(path), folder_of(path).resolve().parent))


def translate(params: Settings, shards: Sequence[Inventory]) -> dict[str, Any]:
    """The settings, as a Hugging Face `config.json` would spell them."""
    if unknown := params.values.keys() - _PARAMS:
        raise ModelError(f"the setting {min(unknown)!r} in params.json is not supported")
    dim, depth, heads = params.size("dim"), params.size("n_layers"), params.size("n_heads")
    first = shards[0]
    rows = first.take("layers.0.attention.wq.weight").shape[:1]
    if rows and rows[0] * len(shards) < dim and dim % rows[0] == 0:
        raise ModelError(f"a shard is missing: the model has {dim // rows[0]}, not {len(shards)}")

    embedding = first.take("tok_embeddings.weight")
    if len(embedding.shape) != 2:
        raise ModelError(f"tensor tok_embeddings.weight has shape {embedding.shape}")
    vocab_size = embedding.shape[0] * (len(shards) if embedding.shape[1] == dim else 1)
    if params.values.get("vocab_size", -1) != -1:
        vocab_size = params.size("vocab_size")
    tied = "output.weight" not in first or first.take("output.weight") is embedding
    multiplier, multiple = params.number("ffn_dim_multiplier", 1), params.size("multiple_of")
    # Rounded to float32, a multiplier such as 1.3 could land on the other side of a whole number.
    width = int(params.values.get("ffn_dim_multiplier", multiplier) * (8 * dim // 3))
    settings = {
        "model_type": "llama",
        "vocab_size": vocab_size,
        "hidden_size": dim,
        "intermediate_size": -(-width // multiple) * multiple,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": params.size("n_kv_heads", heads),
        "rms_norm_eps": params.number("norm_eps"),
        "rope_theta": params.number("rope_theta", 10_000),
        "max_position_embeddings": params.size("max_seq_len", _trained_context(params)),
        "tie_word_embeddings": tied,
    }
    if params.flag("use_scaled_rope"):
        settings["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": params.number("rope_scaling_factor", _ROPE_FACTORS.get((dim, depth), 8.0)),
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        }
    elif "rope_scaling_factor" in params:
        raise ModelError("rope_scaling_factor in params.json needs use_scaled_rope")
    return settings


def _shards(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _SHARD.fullmatch(path.name))


def _trained_context(params: Settings) -> int:
    """params.json omits it, but each generation of Llama has a setting that gives it away."""
    if params.flag("use_scaled_rope"):
        return 131_072  # Llama 3.1 and later
    by_theta = {500_000.0: 8192, 1_000_000.0: 16_384}  # Llama 3, Code Llama
    llama_1_or_2 = 2048 if params.number("norm_eps") < 5e-6 else 4096
    return by_theta.get(params.number("rope_theta", 10_000), llama_1_or_2)


def _joined(parts: Sequence[LazyTensor], shape: tuple[int, ...]) -> LazyTensor:
    """Joins along the axis that was cut, which for the embedding differs between generations."""
    if len(shape) == 1 or len(parts[0].shape) != 2:
        return parts[0]  # each shard repeats the norms
    return concatenated(parts, axis=0 if parts[0].shape[1] == shape[1] else 1)
