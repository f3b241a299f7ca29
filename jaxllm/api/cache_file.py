"""When a prompt cache is read and written."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from jaxllm.api.stream import Stream
from jaxllm.engine import prompts, saving
from jaxllm.engine.engine import Engine
from jaxllm.engine.request import Request
from jaxllm.errors import InputError
from jaxllm.files import prompt_cache
from jaxllm.files.prompt_cache import Identity, SavedState
from jaxllm.options import merge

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


def continue_prompt(
    engine: Engine, cache: PromptCache, prompt: Any, settings: Mapping[str, Any]
) -> Stream:
    [request], matched = prompts.for_prompt(engine.inputs, prompt, settings), 0
    _check(cache, state := _read(cache), engine.inputs.identity_for(settings))
    if state:
        matched = saving.matching(engine.inputs, request, state)
        request = engine.restore(request, state)
    return _stream(engine, cache, request, matched, state)


def continue_text(engine: Engine, cache: PromptCache, settings: Mapping[str, Any]) -> Stream:
    """Goes on with the file's own text, under its own settings unless others are given."""
    if (state := _read(cache)) is None:
        raise InputError(
            f"there is no prompt, and no text in {cache.path or cache.out} to continue"
        )
    settings = merge(state.settings, settings)
    _check(cache, state, engine.inputs.identity_for(settings))
    options = prompts.parse_options(settings)
    request = saving.resume(engine.inputs, state, options)
    matched = len(state.tokens) if request.evaluated or len(state.tokens) == 1 else 0
    return _stream(engine, cache, request, matched, state)


def _check(cache: PromptCache, state: SavedState | None, identity: Identity) -> None:
    if cache.target:
        # A conversation at `path` is not refused: `_stream` only reads it.
        spare = bool(cache.out)
        prompt_cache.check_target(cache.target, identity, spare_conversation=spare)
    if cache.path and state:
        prompt_cache.check_source(cache.path, state, identity)


def _read(cache: PromptCache) -> SavedState | None:
    if cache.path is None:
        return None
    if prompt_cache.is_absent(cache.path):
        if cache.target != Path(cache.path):  # so this run will not make it: perhaps a typo
            log.warning(f"prompt cache: {cache.path} does not exist, or is empty")
        return None
    return prompt_cache.read(cache.path)


def _stream(
    engine: Engine, cache: PromptCache, request: Request, matched: int, state: SavedState | None
) -> Stream:
    """Reports the match, and asks the engine for the states that are to be written."""
    if state:
        log.info(f"prompt cache: matches {matched}/{len(request.tokens)} tokens")
    if state and state.messages is not None and cache.target and not cache.out:
        log.info("prompt cache: this is a saved conversation, so it is only read")
    elif cache.target:
        request = replace(
            request,
            save_prompt=matched < len(request.tokens) or cache.out is not None,
            save_end=cache.save_all,
            hold_back=cache.save_all,
        )
        return Stream(engine, request, on_saved=partial(prompt_cache.write, cache.target))
    return Stream(engine, request)
