"""GGUF models: one file, or a split set."""

import contextlib
import logging
import re
from functools import partial
from pathlib import Path

from jaxllm.checkpoints.checkpoint import BANNED, Inventory, StoredModel, usable_recommendations
from jaxllm.checkpoints.gguf.settings import family_of, translate
from jaxllm.checkpoints.gguf.tokenizer import build_tokenizer
from jaxllm.checkpoints.mtp import with_mtp
from jaxllm.checkpoints.names import find_tensors
from jaxllm.checkpoints.reading import leading_bytes
from jaxllm.errors import ModelError
from jaxllm.models.families import model_config
from jaxllm.text.tokenizer import Tokenizer

TRACES = ()

_SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>(?!0{5})\d{5})\.gguf")
_COMPANIONS = ("mmproj", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-")
_TOWERS = ("v.", "a.", "mm.")  # vision, audio, and their projectors
_SAMPLING = {"temperature": "temp", "repeat_penalty": "penalty_repeat"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}


def find(path: Path) -> Path | None:
    if path.is_file():
        return path if leading_bytes(path).startswith(b"GGUF") else None
    models = set()
    for file in filter(Path.is_file, path.iterdir()):
        with contextlib.suppress(ModelError):  # a clone often has one real file among LFS pointers
            models |= {split_names(file.name)[0]} if find(file) else set()
    models = {name for name in models if not is_companion(name)} or models
    if len(models) > 1:
        raise ModelError(f"{path} holds several GGUF models; name one, such as {min(models)}")
    return path / models.pop() if models else None


def open_model(path: Path, context: int | None) -> StoredModel:
    from jaxllm.checkpoints.gguf.file import read_files

    files = read_files([path.with_name(name) for name in split_names(path.name)])
    metadata, inventory = files.metadata, Inventory(files.tensors, files.paths[0])
    model_type, gguf = family_of(metadata)
    settings = translate(metadata, gguf, inventory)
    settings["model_type"] = model_type
    config = model_config(settings, context)
    rope = settings.get("rope_scaling") or {}
    if gguf.names.rope_pairs and rope.get("partial_rotary_factor", 1) != 1:
        raise ModelError(f"{gguf.architecture} models must rotate the whole of each head")
    tensors = find_tensors(config, gguf.names, inventory)
    inventory.refuse_leftovers(lambda name: name.startswith(_TOWERS) or "attn_rot_embd" in name)
    given = {name: metadata.get(f"general.sampling.{x}") for name, x in _SAMPLING.items()}
    advice = usable_recommendations(given | {BANNED: metadata.get(f"tokenizer.ggml.{BANNED}")})
    tokenizer = partial(build_tokenizer, metadata, path, config.vocab_size)
    model = StoredModel(settings, config, tensors, files.paths, tokenizer, advice)
    if changes := ", ".join(f"{x} ({n:.2f} times)" for x, n in sorted(files.widened.items())):
        logging.getLogger("jaxllm").warning(
            "some types keep their values, but take more memory than in the file: %s", changes
        )
    return with_mtp(model, gguf.names, files.tensors)


def open_tokenizer(path: Path) -> Tokenizer:
    from jaxllm.checkpoints.gguf.file import read_file

    return build_tokenizer(read_file(path.with_name(split_names(path.name)[0])).metadata, path)


def is_companion(name: str) -> bool:
    """Whether llama.cpp takes this file for one that goes with a model, such as its vision part."""
    return any(word in Path(name).name for word in _COMPANIONS)


def split_names(name: str) -> list[str]:
    """Every file of the set that `name` belongs to, in order; just `name` if it is in none."""
    if not (match := _SPLIT.fullmatch(name)):
        return [name]
    stem, count = match["stem"], int(match["count"])
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]
