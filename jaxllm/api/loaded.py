"""The part of an `LLM` that runs no request: its weights, and what the pure functions need."""

import os
from collections.abc import Iterable
from typing import Any

from jaxllm.api import export
from jaxllm.engine.engine import Engine
from jaxllm.engine.runner.samplers import sampler_params
from jaxllm.engine.weights import Update
from jaxllm.errors import InputError
from jaxllm.models.model import Model
from jaxllm.options import CHAT_OPTIONS, Options, merge
from jaxllm.sampling import SamplerParams
from jaxllm.text.template import Message


class LoadedModel:
    def __init__(self, engine: Engine, recommended: dict[str, Any]) -> None:
        self.engine = engine
        self.tokenizer = engine.inputs.tokenizer
        self.context = engine.inputs.context
        self.adapters = list(engine.inputs.adapters)  # the names that `lora=` takes
        self.recommended = recommended
        self.defaults: dict[str, Any] = {}
        self.loaded_with: dict[str, Any] = {}  # what a run records, for its replay to load

    @property
    def model(self) -> Model:
        """The weights as a pytree, for the pure functions. Assigning to it is an `update`."""
        return self.engine.weights.shown

    @model.setter
    def model(self, model: Model) -> None:
        self.update(model)

    @property
    def fingerprint(self) -> str:
        """A name for all that decides the bits. After an update, reading it hashes the weights."""
        self.engine.notice_edits()
        return self.engine.inputs.identity.fingerprint

    def update(self, weights: Update) -> None:
        """Takes some or all of `model.params()`, or a model from `with_params` or `with_lora`.

        Running requests first finish on the old weights, and then all cached cells are dropped.

        >>> loaded, weights = llm.fingerprint, llm.model.params("final_norm.*")
        >>> llm.update({name: 2 * x for name, x in weights.items()})
        >>> llm.fingerprint == loaded
        False
        >>> llm.update(weights)
        >>> llm.fingerprint == loaded
        True
        """
        self.engine.update(weights)

    def save(
        self, folder: str | os.PathLike[str], *, like: str | os.PathLike[str] | None = None
    ) -> None:
        """Writes a new folder that transformers opens, with any adapter merged into the weights.

        A model that did not come in transformers' format takes its names from the one it is `like`.
        """
        export.save_model(self.engine, folder, like)

    def save_adapter(self, folder: str | os.PathLike[str]) -> None:
        """Writes the model's adapter to a new folder, for PEFT and for `load(lora=...)`."""
        export.save_adapter(self.engine, folder)

    def encode_chat(
        self,
        messages: str | Iterable[Message],
        *,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> list[int]:
        """A conversation, or a user's one turn, as token ids.

        `variables` are a chat's options, such as `tools`. Any others go to the chat template.

        >>> llm.encode_chat("Hi") == llm.generate("Hi", chat=True, max_tokens=1)[0].prompt_ids
        True
        """
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        options = {name: variables.pop(name) for name in CHAT_OPTIONS if name in variables}
        options["chat_template_kwargs"] = variables | (options.get("chat_template_kwargs") or {})
        if not options.get("continue_final_message"):
            options["add_generation_prompt"] = add_generation_prompt
        return self.engine.inputs.chat_prompt(list(turns), Options.parse(options)).tokens

    def sampler_params(self, **options: Any) -> SamplerParams:
        """For the pure functions: the sampler that `generate` would make of these options.

        >>> params = llm.sampler_params(temperature=0.8, logit_bias={"a": -2}, dry_multiplier=0.8)
        >>> float(params.logit_bias.min())
        -2.0
        """
        inputs, parsed = self.engine.inputs, Options.parse(options)
        known = {*parsed.sampler_settings(), *parsed.numbers}
        for name in sorted(merge(options).keys() - known):
            raise InputError(f"{name} is not one of a sampler's settings", name)
        settings = {name: x for name, x in merge(self.defaults, options).items() if name in known}
        parsed = inputs.with_bias_ids(Options.parse(settings))
        return sampler_params(self.tokenizer, inputs.config.vocab_size, parsed)
