"""The whole tensors in an adapter, which take the place of the model's own.

They are `modules_to_save`, trained biases, and the embeddings that PEFT saves when they are
adapted or resized.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from jaxllm.checkpoints.checkpoint import Checkpoint, FileTensors, Inventory
from jaxllm.checkpoints.huggingface import unwrapped
from jaxllm.checkpoints.names import find_present
from jaxllm.checkpoints.peft.modules import names_of
from jaxllm.checkpoints.peft.settings import AdapterSettings
from jaxllm.checkpoints.weights import LazyTensor
from jaxllm.errors import ModelError
from jaxllm.models.config import ModelConfig

_EMBEDDING, _HEAD = "embedding.weight", "head.weight"


def with_saved_modules(
    base: Checkpoint, stored: Mapping[str, LazyTensor], settings: AdapterSettings, source: Path
) -> Checkpoint:
    renamed = {
        unwrapped(name).replace(".base_layer.", ".").replace(".modules_to_save.", "."): tensor
        for name, tensor in stored.items()
        if ".original_module." not in name
    }
    file, names = Inventory(renamed, source), names_of(base)
    untied = replace(base.config, tied=False)
    tensors = find_present(untied, replace(names, layers=unwrapped(names.layers)), file)
    file.refuse_leftovers(lambda name: False)

    tied = base.config.tied
    if tied and _EMBEDDING in tensors and _HEAD in tensors:
        tied = np.array_equal(tensors[_EMBEDDING].read(), tensors[_HEAD].read())  # type: ignore[arg-type]
    elif tied and _EMBEDDING in tensors:  # a copy that was trained by itself leaves the head alone
        name = next(name for name in stored if stored[name] is tensors[_EMBEDDING])
        tied = not settings.lists("modules_to_save", name.removesuffix(".weight"))
        tensors[_HEAD] = _own(base, _EMBEDDING, base.config.tensor_shapes()[_EMBEDDING])
    elif _HEAD in tensors:
        tied = False
    sizes = [tensors[name].shape[:1] for name in (_EMBEDDING, _HEAD) if name in tensors]
    [vocab_size] = max(sizes, default=()) or [base.config.vocab_size]
    return with_tensors(base, replace(base.config, tied=tied, vocab_size=vocab_size), tensors)


def with_tensors(
    base: Checkpoint, config: ModelConfig, new: Mapping[str, LazyTensor]
) -> Checkpoint:
    if not new:
        return base
    old = {name: _own(base, name, shape) for name, shape in base.config.tensor_shapes().items()}
    tensors = {name: new.get(name) or old[name] for name in config.tensors()}
    for name, shape in config.tensor_shapes().items():
        if tensors[name].shape != shape:
            raise ModelError(
                f"the adapter does not fit this model: with it, {name} has shape "
                f"{tensors[name].shape}, but must have {shape}"
            )
    return replace(
        base,
        config=config,
        name=None,
        replaced=base.replaced | (new.keys() & tensors.keys()),
        read=FileTensors(tensors, base.read.files if isinstance(base.read, FileTensors) else {}),
        nbytes=sum(tensor.nbytes for tensor in tensors.values()),
        kinds={name: tensor.kind for name, tensor in tensors.items()},
    )


def _own(base: Checkpoint, name: str, shape: tuple[int, ...]) -> LazyTensor:
    return LazyTensor(base.kinds.get(name, "float32"), shape, partial(base.read, name))
