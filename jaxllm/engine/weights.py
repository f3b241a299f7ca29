"""The model that an engine runs, which an update can replace."""

import threading
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxllm.checkpoints.checkpoint import Checkpoint
from jaxllm.checkpoints.digest import digest_of
from jaxllm.checkpoints.fetching import fetched
from jaxllm.deferred import Deferred
from jaxllm.errors import InputError
from jaxllm.models import parameters
from jaxllm.models.model import Model

Update = Mapping[str, ArrayLike] | Model

_TENSORS = "embedding", "position_embedding", "layers", "final_norm", "head", "others"


class Weights:
    """Users get `shown`, which has the same arrays as `model` in dicts of its own.

    So nothing that they assign to reaches a step before the engine has noticed it. They may hold
    on to one of those dicts, so noticing an assignment never replaces them.
    """

    def __init__(self, model: Model, loaded: Checkpoint, digest: str) -> None:
        self.model, self.shown = _copy(model), _copy(model)
        self.loaded = loaded.without_values()
        # Of what `loaded.name` opens, which is all that a saved adapter can refer to.
        self.base_digest = None if loaded.name is None else digest.partition("+")[0]
        self.engines = weakref.WeakKeyDictionary[Any, None]()  # one for each replica, in order
        self._digests: list[weakref.ref[Deferred]] = []  # of the latest updates, oldest first
        self._lock = threading.Lock()

    @property
    def edited(self) -> bool:
        with self._lock:
            (ours, shape), (theirs, shown) = map(_flatten, (self.model, self.shown))
        return shape != shown or any(a is not b for a, b in zip(ours, theirs, strict=True))

    def checked(self, update: Update, may_adapt: bool) -> Model:
        """The model after an update, which may change values and the adapter, and nothing else."""
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(update)):
            raise InputError("an LLM cannot be updated under jit or grad; use model.with_params")
        if self.edited:
            try:
                self._require_fit(self.shown, may_adapt)
            except InputError as error:
                self._undo_edits()
                raise InputError(f"an assignment inside llm.model was undone: {error}") from None
        if not isinstance(update, Model):
            return self.shown.with_params(update)
        self._require_fit(update, may_adapt)
        return update

    def _require_fit(self, update: Model, may_adapt: bool) -> None:
        rest = [x.replace(**dict.fromkeys(_TENSORS)) for x in (self.model, update)]
        (ours, shape), (theirs, given) = map(_flatten, rest)
        if shape != given or not all(map(_same, ours, theirs)):
            raise InputError(
                "an LLM can take only its own model with other weights, as with_params and "
                "with_lora give; this one has edits, or other settings, context or devices"
            )
        parameters.require_alike(update, self.model)
        if not may_adapt and any(".lora_" in name for name in parameters.entries(update)):
            raise InputError("this LLM's requests choose their adapters, so its model takes none")

    def _undo_edits(self) -> None:
        dicts: Any = ((*x.layers, x.others, x.edits) for x in (self.model, self.shown))
        with self._lock:
            for ours, theirs in zip(*dicts, strict=True):
                theirs.clear()
                theirs.update(ours)

    def take(self, model: Model) -> Deferred:
        """Returns the digest of the new weights."""
        with self._lock:
            self.model, self.shown = _copy(model), model
            digest = Deferred(partial(_digest, self.model, self.loaded))
            self._digests.append(weakref.ref(digest))
        return digest

    def release_old(self) -> None:
        """A result whose fingerprint is unread keeps its weights alive, so only for one update."""
        with self._lock:
            old, self._digests = self._digests[:-2], self._digests[-2:]
        for digest in filter(None, (each() for each in old)):
            str(digest)

    def checkpoint(self) -> Checkpoint:
        return fetched(self.model, self.loaded)


def _digest(model: Model, loaded: Checkpoint) -> str:
    return digest_of(fetched(model, loaded))


def _flatten(model: Model) -> tuple[list[Any], Any]:
    return jax.tree.flatten(model)


def _copy(model: Model) -> Model:
    return jax.tree.map(lambda leaf: leaf, model)


def _same(ours: jax.Array, theirs: Any) -> bool:
    return ours is theirs or np.array_equal(ours, theirs)
