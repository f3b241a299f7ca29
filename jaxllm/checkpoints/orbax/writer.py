"""Writes the folder that this package reads."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp
from tqdm import tqdm

from jaxllm.checkpoints.checkpoint import Checkpoint
from jaxllm.checkpoints.orbax import MANIFEST, TOKENIZER, VERSION, WEIGHTS
from jaxllm.checkpoints.reading import first_line
from jaxllm.checkpoints.weights import digest, plane_layout, planes_of
from jaxllm.errors import InputError
from jaxllm.files.locks import new_folder

_CHUNK_BYTES = 2**26


@dataclass(frozen=True)
class _Unread:
    """Stands in Orbax's tree for one plane of a tensor."""

    tensor: str
    plane: str


class _OneAtATime(ocp.type_handlers.NumpyHandler):
    """Orbax saves a whole tree at once. This reads each tensor only when the last is on disk."""

    def __init__(self, checkpoint: Checkpoint, bar: tqdm) -> None:
        super().__init__()
        self._checkpoint, self._bar = checkpoint, bar
        self.digests: dict[str, str] = {}

    def memory_size(self, values: Sequence[Any]) -> list[tuple[int, int]]:
        """The first releases of Orbax 0.12 ask for this, and would take each leaf for an array."""
        return [(0, 0)] * len(values)

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> Any:
        by_tensor: dict[str, dict[str, Any]] = {}
        for leaf, info in zip(values, infos, strict=True):
            by_tensor.setdefault(leaf.tensor, {})[leaf.plane] = info
        for name, plane_infos in by_tensor.items():
            await self._write(name, plane_infos)
        return []

    async def _write(self, name: str, infos: dict[str, Any]) -> None:
        tensor = self._checkpoint.read(name)
        self.digests[name] = digest(tensor).hex()
        for plane, array in planes_of(tensor).items():
            chunking = ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES)
            for write in await super().serialize([array], [infos[plane]], [chunking]):
                write.result()
            self._bar.update(array.nbytes)


def write(checkpoint: Checkpoint, destination: Path, progress: bool) -> None:
    if not checkpoint.settings:
        raise InputError("only a checkpoint that was opened from files can be converted")
    try:
        with new_folder(destination, ".converting-") as draft:
            digests = _write_weights(checkpoint, draft / WEIGHTS, progress)
            (draft / TOKENIZER).write_text(checkpoint.tokenizer.backend.to_str(), encoding="utf-8")
            (draft / MANIFEST).write_text(json.dumps(_manifest(checkpoint, digests), indent=1))
    except InputError:
        raise
    except ValueError as error:  # which is how TensorStore reports a full disk
        raise InputError(f"cannot write {destination}: {first_line(error)}") from error


def _write_weights(checkpoint: Checkpoint, path: Path, progress: bool) -> dict[str, str]:
    tree = {
        name: {plane: _Unread(name, plane) for plane in plane_layout(checkpoint.kinds[name], shape)}
        for name, shape in checkpoint.config.tensor_shapes().items()
    }
    hidden = None if progress else True  # None shows it on a terminal only
    bar = tqdm(
        desc="converting", total=checkpoint.nbytes, unit="B", unit_scale=True, disable=hidden
    )
    with bar:
        leaves = _OneAtATime(checkpoint, bar)
        handler = ocp.PyTreeCheckpointHandler(
            use_ocdbt=False,
            use_zarr3=False,  # the reader opens each array as a plain Zarr 2 folder
            use_compression=False,  # weights shrink little, and would load several times slower
            type_handler_registry=ocp.type_handlers.create_type_handler_registry((_Unread, leaves)),
        )
        with ocp.Checkpointer(handler) as checkpointer:
            checkpointer.save(path, args=ocp.args.PyTreeSave(tree))
    return leaves.digests


def _manifest(checkpoint: Checkpoint, digests: dict[str, str]) -> dict[str, Any]:
    tokenizer = checkpoint.tokenizer
    return {
        "version": VERSION,
        "settings": dict(checkpoint.settings),
        "recommended": dict(checkpoint.recommended),
        "tokenizer": {
            "end_tokens": sorted(tokenizer.end_tokens),
            "special_tokens": tokenizer.special_tokens,
            "chat_template": tokenizer.chat_template,
            **({"tool_template": tokenizer.tool_template} if tokenizer.tool_template else {}),
        },
        "tensors": {
            name: {"kind": checkpoint.kinds[name], "digest": value}
            for name, value in digests.items()
        },
    }
