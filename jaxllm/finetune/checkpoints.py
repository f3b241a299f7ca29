"""What a training keeps in its folder, beside the adapter that it ends with:

training.json    the version, everything that decides the result, and the arithmetic last used
checkpoints/N/   an Orbax checkpoint of the factors and the optimizer after step N
"""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from jaxllm.checkpoints.orbax import quiet_orbax
from jaxllm.checkpoints.reading import first_line, parsing, read_json
from jaxllm.errors import InputError
from jaxllm.files.disk import replacing
from jaxllm.files.locks import lock
from jaxllm.files.prompt_cache import Identity

with quiet_orbax():
    import orbax.checkpoint as ocp

VERSION = 2
MANIFEST, CHECKPOINTS = "training.json", "checkpoints"


class Checkpoints:
    """The newest state of one training: a dict of arrays."""

    def __init__(self, manager: ocp.CheckpointManager) -> None:
        self._manager, self._folder = manager, Path(manager.directory)

    def restore(self, start: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        """The last step that was saved and its state, or else 0 and `start`."""
        if (step := self._manager.latest_step()) is None:
            return 0, start
        with parsing(self._folder / str(step), "as a checkpoint"):
            items = {"state": ocp.args.StandardRestore(start), "digest": ocp.args.JsonRestore()}
            saved = self._manager.restore(step, args=ocp.args.Composite(**items))
            if saved["digest"] != _digest(saved["state"]):
                raise ValueError("it is damaged or incomplete")
        return step, saved["state"]

    def save(self, step: int, state: dict[str, Any]) -> None:
        digest = ocp.args.JsonSave(_digest(state))
        try:
            items = ocp.args.Composite(state=ocp.args.StandardSave(state), digest=digest)
            self._manager.save(step, args=items)
        except ValueError as error:  # how TensorStore reports a full disk
            raise InputError(f"cannot write {self._folder}: {first_line(error)}") from error


@contextlib.contextmanager
def open_checkpoints(
    folder: Path, settings: Mapping[str, Any], model: Identity
) -> Iterator[Checkpoints]:
    """Claims a new or empty folder, or one whose training had just these settings and weights."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; name a new folder")
    with lock(folder), quiet_orbax():
        _agree_on(folder, {**settings, "model": model.weights}, model)
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        with ocp.CheckpointManager((folder / CHECKPOINTS).resolve(), options=options) as manager:
            yield Checkpoints(manager)


def _agree_on(folder: Path, settings: Mapping[str, Any], model: Identity) -> None:
    manifest = {"version": VERSION, **settings, "arithmetic": model.fingerprint}
    if (folder / MANIFEST).exists():
        saved = _migrated(folder, read_json(folder / MANIFEST), model)
        changes = [
            f"{name} was {saved.get(name)!r:.40} and is now {value!r}"
            for name, value in settings.items()
            if saved.get(name) != value
        ]
        if changes:
            raise InputError(f"cannot resume {folder}: {'; '.join(changes)}; name a new folder")
        if saved == manifest:
            return
        logging.getLogger("jaxllm").warning(
            f"{folder}: the arithmetic has changed from {saved.get('arithmetic')} to "
            f"{model.fingerprint}, so the adapter will differ slightly from an unbroken run's"
        )
    elif any(not path.name.startswith(".") for path in folder.iterdir()):
        raise InputError(f"{folder} holds other files; name a new folder")
    with replacing(folder / MANIFEST) as partial:
        partial.write_text(json.dumps(manifest, indent=1) + "\n")


def _migrated(folder: Path, saved: dict[str, Any], model: Identity) -> dict[str, Any]:
    """Version 1 had a forward pass of its own, and named the model by its fingerprint in that."""
    if saved.get("version") not in (1, VERSION):
        raise InputError(
            f"{folder} has format version {saved.get('version')!r:.20}, "
            f"and this jaxllm reads versions 1 and {VERSION}"
        )
    former = [
        dataclasses.replace(model, tokenizer=name, backend="training", revision="1").fingerprint
        for name in filter(None, (model.tokenizer, model.former_tokenizer))
    ]
    if saved["version"] == 1 and saved.get("model") in former:
        return saved | {"model": model.weights, "arithmetic": saved["model"]}
    return saved


def _digest(state: dict[str, Any]) -> dict[str, str]:
    return {name: xxhash.xxh3_64_hexdigest(array.tobytes()) for name, array in state.items()}
