"""A model provider for Inspect AI: `inspect eval task.py --model jaxllm/NAME`.

Inspect imports this in every run, so JAX is imported only when a model is asked for.
"""

import inspect
import json
from collections import Counter
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from inspect_ai.log._samples import ActiveSample, sample_active
from inspect_ai.model import (
    ChatCompletionChoice,
    ChatMessage,
    GenerateConfig,
    ModelAPI,
    ModelOutput,
    ModelUsage,
    modelapi,
)
from inspect_ai.tool import ToolChoice, ToolInfo

import jaxllm
from jaxllm.errors import InputError, PromptTooLong
from jaxllm.integrations.inspect_ai import translation

if TYPE_CHECKING:
    from jaxllm.engine.results import Completion

_MAX_EPOCHS = 1 << 14


@modelapi(name="jaxllm")
class Provider(ModelAPI):
    """The model's arguments are those of `jaxllm.load`, or `llm`, a model that is loaded."""

    def __init__(
        self,
        model_name: str,
        base_url: str | None = None,
        api_key: str | None = None,
        config: GenerateConfig | None = None,
        llm: "jaxllm.LLM | None" = None,
        **arguments: Any,
    ) -> None:
        super().__init__(model_name, config=config or GenerateConfig())
        if base_url or api_key:
            raise InputError("jaxllm/ models run in this process; for a server, use openai-api/")
        known = () if llm else inspect.signature(jaxllm.load).parameters
        if unknown := arguments.keys() - known:
            raise InputError(f"the jaxllm provider cannot take the argument {min(unknown)!r}")
        arguments.setdefault("progress", False)
        self.llm = llm or jaxllm.load(model_name, **arguments)
        self._slots = self.llm.engine.stats().slots * len(self.llm.engine.weights.engines)
        self._drawn = WeakKeyDictionary[ActiveSample, Counter[str]]()

    def max_connections(self) -> int:
        return 2 * self._slots  # so that the next is ready when a slot is freed

    def connection_key(self) -> str:
        return str(id(self.llm))

    async def tokenize(self, text: str) -> list[int]:
        return self.llm.tokenizer.encode(text, add_special=False)

    async def count_text_tokens(self, text: str) -> int:
        return len(await self.tokenize(text))

    async def generate(
        self,
        input: list[ChatMessage],
        tools: list[ToolInfo],
        tool_choice: ToolChoice,
        config: GenerateConfig,
    ) -> ModelOutput:
        from jaxllm.options import merge, variant_settings

        llm, messages = self.llm, [translation.message(x) for x in input]
        given = translation.options(config, tools, tool_choice)
        options = merge({"seed": 0}, llm.recommended, llm.defaults, given)
        samples = self._samples(messages, config.num_choices or 1)
        try:
            prompts = [{"prompt": messages, "sample": x} for x in samples]
            completions = await llm.agenerate(prompts, **options)
        except PromptTooLong as error:
            return ModelOutput.from_content(self.model_name, str(error), "model_length")

        first = completions[0]
        choices = [self._choice(x, tools, config, options.get("max_tokens")) for x in completions]
        if config.prompt_logprobs:
            pair = first.prompt_ids[:1], first.prompt_ids[1:]
            variant = variant_settings(options)
            [score] = await llm.ascore([pair], top_logprobs=config.prompt_logprobs, **variant)
            for choice in choices:
                choice.prompt_logprobs = translation.logprobs(llm.tokenizer, score)
        made = sum(len(x.tokens) for x in completions)
        # Cache hits depend on the order of arrival. Left out, usage too repeats from run to run.
        usage = ModelUsage(
            input_tokens=first.prompt_tokens,
            output_tokens=made,
            total_tokens=first.prompt_tokens + made,
        )
        replay = {"fingerprint": first.fingerprint, "seed": first.seed, "samples": samples}
        metadata = replay | {"sampler": first.sampler}
        return ModelOutput(model=self.model_name, choices=choices, usage=usage, metadata=metadata)

    def _samples(self, messages: list[dict[str, Any]], count: int) -> list[int]:
        """A new sample number for each epoch, and for each time that it asks the same again."""
        if (active := sample_active()) is None:
            return list(range(count))
        if active.epoch > _MAX_EPOCHS:
            raise InputError(f"the jaxllm provider runs {_MAX_EPOCHS} epochs at most")
        drawn, key = self._drawn.setdefault(active, Counter()), json.dumps(messages)
        drawn[key] += count
        return [active.epoch - 1 + _MAX_EPOCHS * n for n in range(drawn[key] - count, drawn[key])]

    def _choice(
        self, out: "Completion", tools: list[ToolInfo], config: GenerateConfig, limit: int | None
    ) -> ChatCompletionChoice:
        reason: Any = out.finish_reason
        if reason == "length":
            reason = "max_tokens" if len(out.tokens) == limit else "model_length"
        wanted = config.logprobs or config.top_logprobs
        return ChatCompletionChoice(
            message=translation.reply(out, tools, self.model_name),
            stop_reason=reason,
            logprobs=translation.logprobs(self.llm.tokenizer, out) if wanted else None,
        )
