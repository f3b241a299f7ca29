"""The library's front door."""

import contextlib
import dataclasses
import numbers
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal, TypeVar

from jaxllm.engine import cache_file
from jaxllm.engine.cache_file import PromptCache
from jaxllm.engine.conversation import Conversation
from jaxllm.engine.engine import Engine
from jaxllm.engine.generation import Generation
from jaxllm.engine.results import Completion, Score
from jaxllm.engine.stream import Stream
from jaxllm.errors import InputError
from jaxllm.models.model import Model
from jaxllm.options import Options, merge, number
from jaxllm.text.continuation import continuation_tokens
from jaxllm.text.template import ChatTemplate, Message

T = TypeVar("T")
Prompt = str | Sequence[int]
Pair = tuple[Prompt, Prompt] | Mapping[str, Any]
MAX_SAMPLES = 4096
_PROMPT_OPTIONS = ("n", "chat", "system_prompt")  # read here; the others are the engine's
_PAIR_FIELDS = ("prompt", "continuation", "chat", "system_prompt", "top_logprobs")


class LLM:
    """A loaded model. Calls from several threads are safe, and are batched together.

    `options` are listed in docs/library.md. Those not given come from `defaults`, which is empty:
    set it to `recommended` to sample as the command line does.
    """

    def __init__(
        self, model: Model, engine: Engine, recommended: dict[str, Any], chat_template: str | None
    ) -> None:
        self.model = model
        self.tokenizer = engine.requests.tokenizer
        self.context = engine.requests.context
        self.fingerprint = engine.requests.identity.fingerprint
        self.recommended = recommended
        self.defaults: dict[str, Any] = {}
        self._engine = engine
        self._chat_template = chat_template

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt | Mapping[str, Any]] | None,
        *,
        errors: Literal["raise", "return"] = "raise",
        prompt_cache: PromptCache | str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> list[Completion]:
        """Continues each prompt `n` times, and returns the completions in order.

        A prompt is text, token ids, or a dict with a `prompt` and its own options. All are checked
        before any work starts. With `errors="return"`, one that fails later has the finish reason
        "error" and does not stop the others.
        """
        batch = _as_batch(prompts)
        if prompt_cache is not None:
            if len(batch) != 1 or isinstance(batch[0], Mapping):
                raise InputError("a prompt cache serves one prompt, given as text or token ids")
            return [self.stream(batch[0], prompt_cache=prompt_cache, **options).completion()]
        labelled = {f"prompt {index}": prompt for index, prompt in enumerate(batch)}
        return list(self._complete(self._prepare_all(labelled, options), errors))

    def stream(
        self,
        prompt: Prompt | None,
        *,
        prompt_cache: PromptCache | str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> Stream:
        """Continues one prompt, token by token. With no prompt, continues the cache's own text."""
        if options.get("n") not in (None, 1):
            raise InputError("a stream or a prompt cache serves one sample; leave out n")
        if isinstance(prompt, list | tuple) and any(isinstance(x, str) for x in prompt):
            raise InputError("a stream serves one prompt, not a list of them")
        if prompt_cache is None:
            return Stream(self._engine, self._prepare(prompt, options)[0])
        cache = prompt_cache if isinstance(prompt_cache, PromptCache) else PromptCache(prompt_cache)
        requests = self._engine.requests
        state = cache_file.read(cache, requests)
        if prompt is None and state is None:
            raise InputError(
                f"there is no prompt, and no text in {cache.path or cache.out} to continue"
            )
        if prompt is None and state:
            options = {name: x for name, x in options.items() if name not in _PROMPT_OPTIONS}
            generation = requests.resume(state, Options.parse(merge(state.settings, options)))
            matched = generation.prompt_tokens if generation.cached or len(state.tokens) == 1 else 0
        else:
            [generation] = self._prepare(prompt, options)
            matched = requests.offer(generation, state) if state else 0
        cache_file.attach(cache, generation, matched, state)
        return Stream(self._engine, generation, on_saved=partial(cache_file.write, cache))

    def chat(
        self, messages: Iterable[Message] = (), *, system_prompt: str | None = None, **options: Any
    ) -> Conversation:
        """Starts a conversation, empty or with a history. `options` hold for every turn."""
        history = [*_system(system_prompt), *messages]
        if not all(isinstance(message, Mapping) for message in history):
            raise InputError("messages must be dicts with a role and content; to talk, use send")
        return Conversation(self._engine, self._template, history, options, self.defaults)

    def score(self, pairs: Iterable[Pair], *, top_logprobs: int = 0) -> list[Score]:
        """How likely each continuation is after its prompt. What pairs share is evaluated once.

        A pair is `(prompt, continuation)`, each text or token ids, or a dict with those two keys.
        """
        if isinstance(pairs, str | bytes | Mapping) or not isinstance(pairs, Iterable):
            raise InputError("score takes a list of (prompt, continuation) pairs")
        labelled = {f"pair {index}": pair for index, pair in enumerate(pairs)}
        return list(self._score_all(labelled, top_logprobs))

    @cached_property
    def _template(self) -> ChatTemplate:
        if self._chat_template is None:
            raise InputError("this model has no chat template; give one with --chat-template-file")
        return ChatTemplate(self._chat_template, self.tokenizer)

    def _prepare_all(
        self, prompts: Mapping[str, Any], options: Mapping[str, Any]
    ) -> list[Generation]:
        """Checks every prompt. An error names the one at fault by its key, if there are several."""
        shared = merge(self.defaults, options)
        own = {name: x for name, x in shared.items() if name not in _PROMPT_OPTIONS}
        Options.parse(own)  # a fault here is no one prompt's
        generations = []
        for label, prompt in prompts.items():
            try:
                settings = (
                    merge(shared, prompt)
                    if isinstance(prompt, Mapping)
                    else {"prompt": prompt, **shared}
                )
                generations += self._prepare(settings.pop("prompt", None), settings)
            except InputError as error:
                named = len(prompts) > 1 or isinstance(prompt, Mapping)
                raise InputError(f"{label}: {error}" if named else str(error)) from error.__cause__
        return generations

    def _prepare(self, prompt: Any, options: Mapping[str, Any]) -> list[Generation]:
        settings = merge(self.defaults, options)
        samples = number("n", settings.pop("n", 1), 1, MAX_SAMPLES)
        tokens = self._encode(
            prompt, settings.pop("chat", False), settings.pop("system_prompt", None)
        )
        first = Options.parse(settings)
        return [
            self._engine.requests.start(
                tokens, dataclasses.replace(first, sample=first.sample + index)
            )
            for index in range(samples)
        ]

    def _score_all(
        self, pairs: Mapping[str, Any], top_logprobs: int = 0
    ) -> Generator[Score, None, None]:
        """Checks every pair at once, and scores them as they are read."""
        generations = []
        for label, pair in pairs.items():
            try:
                generations.append(self._prepare_pair(pair, top_logprobs))
            except InputError as error:
                raise InputError(f"{label}: {error}") from error.__cause__
        return self._finish(generations, Generation.score)

    def _prepare_pair(self, pair: Any, top_logprobs: int) -> Generation:
        if isinstance(pair, list | tuple) and len(pair) == 2:
            pair = {"prompt": pair[0], "continuation": pair[1]}
        if not isinstance(pair, Mapping):
            raise InputError(f"expected a prompt and a continuation, not {pair!r:.40}")
        if unknown := [name for name in pair if name not in _PAIR_FIELDS]:
            raise InputError(f"unknown field {unknown[0]!r}; a pair has {', '.join(_PAIR_FIELDS)}")
        prompt, ending = pair.get("prompt"), pair.get("continuation")
        requests = self._engine.requests
        head = self._encode(prompt, pair.get("chat", False), pair.get("system_prompt"))
        if isinstance(ending, str):
            text = prompt if isinstance(prompt, str) else None
            tail = continuation_tokens(self.tokenizer, requests.checked_tokens(head), text, ending)
        else:
            tail = _token_ids(ending, "a continuation")
        return requests.score(head, tail, pair.get("top_logprobs", top_logprobs))

    def _encode(self, prompt: Any, chat: Any = False, system_prompt: Any = None) -> list[int]:
        if not isinstance(chat, bool):
            raise InputError(f"chat must be true or false, not {chat!r:.40}")
        if prompt is None or (isinstance(prompt, str) and not prompt):
            raise InputError("the prompt is missing" if prompt is None else "the prompt is empty")
        if chat or system_prompt is not None:
            if not isinstance(prompt, str):
                raise InputError("a chat prompt must be text")
            turn = {"role": "user", "content": prompt}
            return self._template.encode([*_system(system_prompt), turn])
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        return _token_ids(prompt, "a prompt")

    def _complete(
        self, generations: list[Generation], errors: str
    ) -> Generator[Completion, None, None]:
        return self._finish(generations, Generation.completion, errors)

    def _finish(
        self,
        generations: list[Generation],
        result: Callable[[Generation], T],
        errors: str = "raise",
    ) -> Generator[T, None, None]:
        if errors not in ("raise", "return"):
            raise InputError(f'errors must be "raise" or "return", not {errors!r}')
        for generation in generations:
            generation.watched = False
        with contextlib.closing(self._engine.run(generations)) as finished:
            for generation in finished:
                if generation.error and errors == "raise":
                    raise generation.error
                yield result(generation)


def _as_batch(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [batch] if batch and isinstance(batch[0], numbers.Integral) else batch


def _token_ids(given: Any, what: str) -> list[int]:
    tokens = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(tokens, list | tuple | range):
        raise InputError(f"{what} must be text or token ids, not {given!r:.40}")
    return list(tokens)


def _system(prompt: str | None) -> list[Message]:
    return [] if prompt is None else [{"role": "system", "content": prompt}]
