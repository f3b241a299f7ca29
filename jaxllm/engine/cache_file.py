"""When a prompt cache is read and written."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxllm.engine.generation import Generation
from jaxllm.engine.requests import Requests
from jaxllm.errors import InputError
from jaxllm.files import prompt_cache
from jaxllm.files.prompt_cache import SavedState

log = logging.getLogger("jaxllm")


@dataclass(frozen=True)
class PromptCache:
    """A file of evaluated tokens. It is written after the prompt, unless it held all of that."""

    path: str | os.PathLike[str] | None = None
    save_all: bool = False  # write again at the end, with the output
    read_only: bool = False
    out: str | os.PathLike[str] | None = None  # write here, and leave `path` as it is

    def __post_init__(self) -> None:
        if not (self.path or self.out):
            raise InputError("a prompt cache needs a file to read or to write")
        for path in self.path, self.out:
            if not isinstance(path, str | os.PathLike | None):
                raise InputError(f"a prompt cache is a path, not {path!r:.40}")

    @property
    def target(self) -> Path | None:
        chosen = self.out or (None if self.read_only else self.path)
        return None if chosen is None else Path(chosen)

    def describe(self) -> dict[str, Any]:
        """What the file holds: its model, fingerprint, counts, size in bytes and text."""
        path = Path(self.path or self.out or "")
        state = prompt_cache.read(path)
        return {
            "model": state.model,
            "fingerprint": state.identity.fingerprint,
            "kind": "prompt cache" if state.messages is None else "conversation",
            "tokens": len(state.tokens),
            "cells": len(state.snapshot.tokens),
            "bytes": path.stat().st_size,
            "text": state.text,
        }


def read(cache: PromptCache, requests: Requests) -> SavedState | None:
    if cache.target:
        # A conversation at `path` is not refused: `attach` only reads it.
        spare = bool(cache.out)
        prompt_cache.check_target(cache.target, requests.identity, spare_conversation=spare)
    if cache.path is None:
        return None
    if prompt_cache.is_absent(cache.path):
        if cache.target != Path(cache.path):  # so this run will not make it: perhaps a typo
            log.warning(f"prompt cache: {cache.path} does not exist, or is empty")
        return None
    return prompt_cache.read(cache.path, requests.identity)


def attach(
    cache: PromptCache, generation: Generation, matched: int, state: SavedState | None
) -> None:
    """Reports the match, and asks the generation for the states that are to be written."""
    if state:
        log.info(f"prompt cache: matches {matched}/{generation.prompt_tokens} tokens")
    if state and state.messages is not None and cache.target and not cache.out:
        log.info("prompt cache: this is a saved conversation, so it is only read")
    elif cache.target:
        generation.save_prompt = matched < generation.prompt_tokens or cache.out is not None
        generation.save_end = generation.hold_back = cache.save_all


def write(cache: PromptCache, state: SavedState) -> None:
    assert cache.target is not None
    prompt_cache.write(cache.target, state)
