"""Adapters that are loaded side by side, for each request to choose from."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxllm.checkpoints import Checkpoint, with_adapter
from jaxllm.errors import InputError, ModelError
from jaxllm.models.adapters import Adapter

log = logging.getLogger("jaxllm")


def open_adapters(
    base: Checkpoint, sources: Mapping[Any, Any], keep_tokenizer: bool, progress: bool
) -> dict[str, Adapter]:
    """All requests share the model's own tensors and its tokenizer, so none may change those."""
    adapters = {}
    for name, source in sources.items():
        if not (name and isinstance(name, str) and isinstance(source, str | os.PathLike)):
            raise InputError(f"lora takes a path for each name, not {name!r:.40}: {source!r:.40}")
        own = with_adapter(base, source, keep_tokenizer=keep_tokenizer, progress=progress)
        if changed := _changed(base, own):
            raise ModelError(f"the adapter {name!r} changes {changed}, so load it by itself")
        spoken = [(x.tokenizer.chat_template, x.tokenizer.end_tokens) for x in (base, own)]
        if spoken[0] != spoken[1]:
            log.warning(f"the adapter {name!r} gets the model's chat template and end tokens")
        assert own.adapter
        adapters[name] = own.adapter
    return adapters


def _changed(base: Checkpoint, adapted: Checkpoint) -> str | None:
    if adapted.tokenizer.backend is not base.tokenizer.backend:
        return "the tokenizer"
    for name in sorted(adapted.replaced):  # PEFT saves an adapted embedding whole, though unchanged
        if name not in base.config.tensors():
            return name
        old, new = base.read(name), adapted.read(name)
        if not (isinstance(old, np.ndarray) and np.array_equal(old, new)):  # type: ignore[arg-type]
            return name
    return None
