"""Putting a checkpoint on the devices: the kernels that can run it, and then its weights."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from tqdm import tqdm

from jaxllm import kernels
from jaxllm.checkpoints.checkpoint import Checkpoint
from jaxllm.checkpoints.digest import Digest
from jaxllm.checkpoints.kept import KeptWeights
from jaxllm.checkpoints.weights import ORDERED
from jaxllm.display import is_watched
from jaxllm.kernels.interface import Needs, Zeros
from jaxllm.kernels.matrix import PLAIN_KINDS
from jaxllm.kernels.quantized import Tensor
from jaxllm.models import mtp, sharding
from jaxllm.models.adapters import Adapter
from jaxllm.models.build import from_packings
from jaxllm.models.model import Model
from jaxllm.models.packing import Packed, Packing, packings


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
    checkpoint: Checkpoint, chosen: kernels.Kernels, context: int, progress: bool
) -> tuple[Model, Digest]:
    """From the packed weights that an earlier process kept, or else keeping them for the next."""
    config, model = checkpoint.config, None

    def build(start: Callable[[str], Packing], in_place: bool = False) -> Model:
        with _progress(checkpoint, progress) as show:
            return from_packings(config, _watched(start, show), chosen, context, in_place=in_place)

    def afresh(hashed: Digest) -> Callable[[str], Packing]:
        def read(name: str) -> Tensor:
            hashed.add(tensor := checkpoint.read(name))
            return tensor

        return packings(config, read, chosen)

    if kept := KeptWeights.of(checkpoint, chosen):
        with contextlib.suppress(OSError), kept.reading() as (start, hashed):
            return build(start, in_place=True), hashed
        try:
            with kept.writing(hashed := Digest(checkpoint)) as keep:
                model = build(_watched(afresh(hashed), keep))
        except OSError as error:
            logging.getLogger("jaxllm").info(
                f"the packed weights are not kept in {kept.store.folder}: {error.strerror}"
            )
    if model is None:
        model = build(afresh(hashed := Digest(checkpoint)))
    return model, hashed


def _watched(
    start: Callable[[str], Packing], watch: Callable[[str, Packed], object]
) -> Callable[[str], Packing]:
    def finish(name: str, packing: Packing, zeros: Zeros) -> Packed:
        watch(name, packed := packing(zeros))
        return packed

    return lambda name: partial(finish, name, start(name))


@contextlib.contextmanager
def _progress(checkpoint: Checkpoint, shown: bool) -> Iterator[Callable[[str, Packed], object]]:
    with tqdm(
        desc="loading",
        total=checkpoint.nbytes,
        unit="B",
        unit_scale=True,
        leave=False,
        disable=not (shown and is_watched()),
    ) as bar:

        def show(name: str, packed: Packed) -> None:
            size = sum(array.nbytes for array in packed.arrays.values())
            bar.update(min(size, bar.total - bar.n))  # panels are padded

        yield show
