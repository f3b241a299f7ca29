"""Saving the weights that an LLM runs, for transformers or for PEFT."""

import copy
from dataclasses import replace
from pathlib import Path

from jaxllm.checkpoints import Checkpoint, PathLike, open_checkpoint, peft
from jaxllm.checkpoints.digest import digest_of
from jaxllm.checkpoints.huggingface import writer
from jaxllm.engine.engine import Engine
from jaxllm.errors import InputError
from jaxllm.files.locks import new_folder


def save_model(engine: Engine, folder: PathLike, like: PathLike | None) -> None:
    checkpoint = pattern = _checkpoint(engine)
    if like is not None:
        pattern = open_checkpoint(like, context=engine.inputs.context)
        if pattern.config.canonical() != checkpoint.config.canonical():
            raise InputError(f"{like} has other settings than this model, so cannot be its pattern")
    if not pattern.original:
        raise InputError(
            "only a model that came in transformers' names and shapes can be written in them; "
            "give like= the Hugging Face folder or hub name of a model with the same settings"
        )
    with new_folder(Path(folder).expanduser()) as draft:
        writer.write_model(draft, checkpoint, pattern.original)


def save_adapter(engine: Engine, folder: PathLike) -> None:
    checkpoint = _checkpoint(engine)
    if not checkpoint.adapter:
        raise InputError("the model has no adapter; add one with llm.update(llm.model.with_lora())")
    if digest_of(replace(checkpoint, adapter=None)) != engine.weights.base_digest:
        raise InputError(
            "the weights under the adapter differ from the base model's, and an adapter would "
            "lose that; llm.save writes the whole model"
        )
    factors, magnitudes = peft.by_module(checkpoint)
    with new_folder(Path(folder).expanduser()) as draft:
        peft.write_adapter(draft, factors, None, checkpoint.name, magnitudes)


def _checkpoint(engine: Engine) -> Checkpoint:
    engine.notice_edits()
    checkpoint, tokenizer = engine.weights.checkpoint(), copy.copy(engine.inputs.tokenizer)
    tokenizer.chat_template = engine.inputs.chat_template
    return replace(checkpoint, tokenizer=tokenizer)
