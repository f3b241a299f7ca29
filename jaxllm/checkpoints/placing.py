"""Putting a checkpoint on the devices: the kernels that can run it, and then its weights."""

import math
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from jaxllm import kernels
from jaxllm.checkpoints.checkpoint import Checkpoint
from jaxllm.checkpoints.digest import Digest
from jaxllm.checkpoints.weights import ORDERED, planes_of
from jaxllm.display import is_watched
from jaxllm.kernels.interface import Needs
from jaxllm.kernels.matrix import PLAIN_KINDS
from jaxllm.kernels.quantized import Tensor
from jaxllm.models import mtp, sharding
from jaxllm.models.adapters import Adapter
from jaxllm.models.build import build_model
from jaxllm.models.model import Model


def kernels_for(
    checkpoint: Checkpoint,
    chosen: kernels.Kernels,
    devices: list[Any],
    cache_type: str,
    adapters: Iterable[Adapter] = (),
    head: Checkpoint | None = None,
) -> kernels.Kernels:
    config = checkpoint.config
    matrices = [
        (each.kinds.get(name, "float32").removesuffix(ORDERED), spec.shape)
        for each in filter(None, (checkpoint, head))
        for name, spec in each.config.tensors().items()
        if spec.part == "panels"
    ]
    for adapter in adapters:
        matrices += [(x.dtype.name, x.shape) for pair in adapter.factors.values() for x in pair]
    sizes = frozenset((PLAIN_KINDS.get(kind, kind), x[-2], x[-1]) for kind, x in matrices)
    recurrent = frozenset(shape for mixer in config.mixers.values() for shape in mixer.needs)
    needs = Needs(sizes, config.head_shapes, cache_type, recurrent)
    return sharding.spread(chosen, config, devices).checked(needs)


def unshared(head: Checkpoint) -> float:
    """How much of a multi-token head's weights are not the model's."""
    sizes = {name: math.prod(shape) for name, shape in head.config.tensor_shapes().items()}
    return 1 - sum(sizes.get(name, 0) for name in mtp.SHARED) / sum(sizes.values())


def place(
    checkpoint: Checkpoint,
    chosen: kernels.Kernels,
    context: int,
    progress: bool,
    digest: Digest | None = None,
) -> Model:
    bar = tqdm(
        desc="loading",
        total=checkpoint.nbytes,
        unit="B",
        unit_scale=True,
        leave=False,
        disable=not (progress and is_watched()),
    )

    def read(name: str) -> Tensor:
        tensor = checkpoint.read(name)
        if digest:
            digest.add(tensor)
        bar.update(sum(plane.nbytes for plane in planes_of(tensor).values()))
        return tensor

    with bar:
        return build_model(checkpoint.config, read, chosen, context)
