"""lm-evaluation-harness's arguments, which are mostly those of transformers, as jaxllm's."""

import inspect
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxllm import loading
from jaxllm.api import LLM
from jaxllm.checkpoints import PathLike
from jaxllm.errors import InputError
from jaxllm.options import number

_LENGTH_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
# The harness passes these to every back end. The engine batches by itself, on JAX's device.
_IGNORED = ("batch_size", "max_batch_size", "device", "trust_remote_code")
_CACHE_TYPES = {"auto": None, "float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_FOR_SPEED = {"batch_size", "slots", "cells", "threads"}
_SLOTS = 16  # enough for the short endings of several questions to fill a step

log = logging.getLogger("jaxllm")


def load(
    pretrained: PathLike | LLM,
    max_length: int | None,
    batch_tokens: int | None,
    dtype: Any = "auto",
    revision: Any = "main",
    peft: PathLike | None = None,
    **arguments: Any,
) -> LLM:
    given = {name: x for name, x in arguments.items() if name not in _IGNORED}
    if unknown := given.keys() - inspect.signature(loading.load).parameters:
        raise InputError(f"the jaxllm back end has no argument {min(unknown)!r}")
    if (dtype := str(dtype).removeprefix("torch.")) not in _CACHE_TYPES:
        raise InputError(f"dtype is one of {', '.join(_CACHE_TYPES)}, not {dtype!r:.40}")
    renamed = {"cache_type": _CACHE_TYPES[dtype], "lora": peft, "batch_size": batch_tokens}
    for name, value in renamed.items():
        if value is not None and given.setdefault(name, value) != value:
            raise InputError(f"{name} is given twice, as {given[name]} and as {value}")
    if isinstance(pretrained, LLM):
        if late := given.keys() - _FOR_SPEED | {*["revision"] * (revision != "main")}:
            raise InputError(f"the model is loaded, so {min(late)} comes too late")
        if given:
            log.warning(f"the model is loaded, so it keeps its own {', '.join(given)}")
        return pretrained
    given.setdefault("slots", _SLOTS)
    if revision != "main":
        if Path(pretrained).exists() or "@" in str(pretrained):
            raise InputError(f"revision is for a hub name without one, and not for {pretrained}")
        pretrained = f"{pretrained}@{revision}"
    if max_length or "context" in given:
        given.setdefault("context", max_length)
        return loading.load(pretrained, **given)
    try:
        return loading.load(pretrained, context=0, **given)
    except InputError:  # Too little memory, or too few cells. Any other fault comes again.
        pass
    llm = loading.load(pretrained, **given)
    log.warning(
        f"there is no room for the model's whole context, so requests have {llm.context} tokens "
        "at most; max_length sets another limit"
    )
    return llm


def stop_strings(settings: Mapping[str, Any]) -> list[str]:
    until = settings.get("until") or []
    return [text for text in ([until] if isinstance(until, str) else until) if text]


def generation_options(
    settings: Mapping[str, Any], max_gen_toks: int, max_length: int
) -> dict[str, Any]:
    options = dict(settings)
    lengths = [options.pop(name) for name in _LENGTH_NAMES if name in options]
    length = lengths[0] if lengths else max_gen_toks
    options["max_tokens"] = number("max_gen_toks", length, 1, max_length - 1)
    options.pop("until", None)
    options["stop"] = stop_strings(settings)
    sampled = options.pop("do_sample", None)
    options.setdefault("temperature", 1.0 if sampled else 0.0)
    if sampled is False:
        options["temperature"] = 0.0
    if "repetition_penalty" in options:
        options |= {"repeat_penalty": options.pop("repetition_penalty"), "repeat_last_n": -1}
    if options.pop("num_beams", 1) != 1:
        raise InputError("the jaxllm back end has no beam search")
    return options
