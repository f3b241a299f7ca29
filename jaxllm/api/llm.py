"""The calls that run requests on a loaded model."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxllm.api import cache_file
from jaxllm.api.async_stream import AsyncStream
from jaxllm.api.awaiting import Dispatcher
from jaxllm.api.cache_file import PromptCache
from jaxllm.api.calls import (
    Calls,
    embeddings,
    generations,
    only_prompt,
    scorings,
    whole_embedding,
    whole_score,
)
from jaxllm.api.conversation import Conversation
from jaxllm.api.loaded import LoadedModel
from jaxllm.api.signatures import takes_options
from jaxllm.api.stream import Stream
from jaxllm.display import brief
from jaxllm.engine.engine import Engine
from jaxllm.engine.output import Output
from jaxllm.engine.prompts import PROMPT_OPTIONS, for_prompt, system
from jaxllm.engine.results import Completion, Score
from jaxllm.errors import InputError
from jaxllm.models.points import FINAL_NORM
from jaxllm.options import merge, variant_settings
from jaxllm.text.template import Message

Prompt = str | Sequence[int] | Sequence[Message]
Prompts = Prompt | Iterable[Prompt | Mapping[str, Any]]
CacheFile = PromptCache | str | os.PathLike[str]
Pair = tuple[Prompt, Prompt] | Mapping[str, Any]


class LLM(LoadedModel):
    """A loaded model. Calls from several threads are safe, and are batched together.

    `help(llm.generate)` lists the options. Those not given come from `defaults`, which is empty:
    set it to `recommended` to sample as the command line does.
    """

    def __init__(self, engine: Engine, recommended: dict[str, Any], progress: bool = False) -> None:
        super().__init__(engine, recommended)
        self._calls, self._tasks = Calls(engine, progress), Dispatcher(engine)

    def __repr__(self) -> str:
        inputs = self.engine.inputs
        more = {"adapters": self.adapters or None, "defaults": self.defaults or None}
        return brief(self, name=inputs.name, context=self.context, **more)

    @property
    def interrupted(self) -> list[Any]:
        """The results, whole or cut short, of the last `generate` or `score` that Ctrl-C ended."""
        return self._calls.interrupted

    @takes_options(PROMPT_OPTIONS)
    def generate(
        self,
        prompts: Prompts | None,
        *,
        errors: Literal["raise", "return"] = "raise",
        prompt_cache: CacheFile | None = None,
        progress: bool | None = None,
        **options: Any,
    ) -> list[Completion]:
        """Continues each prompt `n` times, and returns the completions in order.

        A prompt is text, token ids, a list of messages, or a dict with a `prompt` and its own
        options. All are checked before any work starts. With `errors="return"`, one that fails
        later has the finish reason "error" and does not stop the others.

        A long call shows a bar, unless `progress` is False. Ctrl-C leaves its results so far in
        `llm.interrupted`.
        """
        if prompt_cache is not None:
            start = partial(self.stream, only_prompt(prompts), prompt_cache=prompt_cache, **options)
            return self._calls.finish(start, progress)
        prepare = partial(generations, self.engine, prompts, errors, self.defaults, options)
        return self._calls.run(prepare, Output.completion, errors == "raise", progress)

    @takes_options(PROMPT_OPTIONS)
    async def agenerate(
        self,
        prompts: Prompts | None,
        *,
        errors: Literal["raise", "return"] = "raise",
        prompt_cache: CacheFile | None = None,
        **options: Any,
    ) -> list[Completion]:
        """`generate` for `await`. Tasks are batched together, and may be cancelled."""
        if prompt_cache is not None:
            prompt = only_prompt(prompts)
            async with self.astream(prompt, prompt_cache=prompt_cache, **options) as stream:
                return [await stream.completion()]
        prepare = partial(generations, self.engine, prompts, errors, self.defaults, options)
        outputs = await self._tasks.run(prepare)
        return [(x.check() if errors == "raise" else x).completion() for x in outputs]

    @takes_options(PROMPT_OPTIONS)
    def stream(
        self,
        prompt: Prompt | None,
        *,
        prompt_cache: CacheFile | None = None,
        **options: Any,
    ) -> Stream:
        """Continues one prompt, token by token. With no prompt, continues the cache's own text."""
        if options.get("n") not in (None, 1):
            raise InputError("a stream or a prompt cache serves one sample; leave out n")
        if isinstance(prompt, list | tuple) and any(isinstance(x, str) for x in prompt):
            raise InputError("a stream serves one prompt, not a list of them; use generate")
        settings = merge(self.defaults, options)
        if prompt_cache is None:
            return Stream(self.engine, for_prompt(self.engine.inputs, prompt, settings)[0])
        self.engine.notice_edits()  # before the file's identity is compared with the model's
        cache = prompt_cache if isinstance(prompt_cache, PromptCache) else PromptCache(prompt_cache)
        if prompt is None:
            return cache_file.continue_text(self.engine, cache, options)
        return cache_file.continue_prompt(self.engine, cache, prompt, settings)

    @takes_options(PROMPT_OPTIONS)
    def astream(
        self, prompt: Prompt | None, *, prompt_cache: CacheFile | None = None, **options: Any
    ) -> AsyncStream:
        """`stream` for `async for`. The prompt is checked when the first chunk is asked for."""
        start = partial(self.stream, prompt, prompt_cache=prompt_cache, **options)
        return AsyncStream(self.engine, start)

    @takes_options()
    def chat(
        self, messages: Iterable[Message] = (), *, system_prompt: str | None = None, **options: Any
    ) -> Conversation:
        """Starts a conversation, empty or with a history. `options` hold for every turn."""
        history = [*system(system_prompt), *messages]
        if not all(isinstance(message, Mapping) for message in history):
            raise InputError("messages must be dicts with a role and content; to talk, use send")
        return Conversation(self.engine, history, options, self.defaults)

    def score(
        self,
        pairs: Iterable[Pair],
        *,
        top_logprobs: int = 0,
        lora: str | None = None,
        steer: Mapping[str, ArrayLike] | None = None,
        progress: bool | None = None,
    ) -> list[Score]:
        """How likely each continuation is after its prompt. What pairs share is evaluated once.

        A pair is `(prompt, continuation)`, each text or token ids, or a dict with those two keys.
        The prompt may be a list of messages.
        """
        prepare = partial(scorings, self.engine, pairs, top_logprobs, self.defaults, lora, steer)
        return self._calls.run(prepare, whole_score, progress=progress)

    async def ascore(
        self,
        pairs: Iterable[Pair],
        *,
        top_logprobs: int = 0,
        lora: str | None = None,
        steer: Mapping[str, ArrayLike] | None = None,
    ) -> list[Score]:
        """`score` for `await`."""
        prepare = partial(scorings, self.engine, pairs, top_logprobs, self.defaults, lora, steer)
        outputs = await self._tasks.run(prepare)
        return [output.check().score() for output in outputs]

    def embed(
        self,
        texts: Prompts,
        *,
        pooling: Literal["mean", "last"] = "mean",
        point: str = FINAL_NORM,
        normalize: bool = False,
        lora: str | None = None,
        steer: Mapping[str, ArrayLike] | None = None,
        progress: bool | None = None,
    ) -> Float[np.ndarray, "texts hidden"]:
        """For each text, the mean over its tokens, or the last, of the values at a named point.

        >>> llm.embed(["a text", "another"]).shape == (2, llm.model.config.hidden_size)
        True
        """
        variant = variant_settings(self.defaults, {"lora": lora, "steer": steer})
        prepare = partial(embeddings, self.engine, texts, pooling, point, variant)
        result = partial(whole_embedding, normalize=normalize)
        vectors = self._calls.run(prepare, result, progress=progress)
        return np.array(vectors, np.float32).reshape(-1, self.engine.inputs.config.hidden_size)
