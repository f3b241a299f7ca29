"""From prompts as callers give them, in text, token ids or dicts, to requests."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from jaxllm.engine.inputs import InputProcessor
from jaxllm.engine.request import Request
from jaxllm.errors import InputError, concerning, located
from jaxllm.options import (
    CHAT_OPTIONS,
    VARIANT_OPTIONS,
    Option,
    Options,
    kinds,
    merge,
    variant_settings,
)
from jaxllm.text.continuation import continuation_tokens

MAX_SAMPLES = 4096
PROMPT_OPTIONS = {  # read here; the others are in `Options`
    "n": Option(1, kinds.between(1, MAX_SAMPLES), "How many samples to draw for each prompt."),
    "chat": Option(None, kinds.SWITCH, "Wrap a text as a user's turn."),
    "system_prompt": Option(None, kinds.NAME, "A system message to put first; it makes a chat."),
}
_TEXT_FIELDS = ("prompt", "chat", "system_prompt", *VARIANT_OPTIONS)
_PAIR_FIELDS = ("prompt", "continuation", "chat", "system_prompt", "top_logprobs", *VARIANT_OPTIONS)


def parse_options(settings: Mapping[str, Any]) -> Options:
    return Options.parse({name: x for name, x in settings.items() if name not in PROMPT_OPTIONS})


def for_prompt(inputs: InputProcessor, prompt: Any, settings: Mapping[str, Any]) -> list[Request]:
    """One request for each sample."""
    settings = merge(settings)
    with concerning("n"):
        samples = PROMPT_OPTIONS["n"].kind.checked("n", settings.get("n", 1))
    chat, system_prompt = settings.get("chat", False), settings.get("system_prompt")
    if (asked := [name for name in CHAT_OPTIONS if name in settings]) and "chat" not in settings:
        chat = isinstance(prompt, str)
    if messages := _messages(prompt, chat, system_prompt):
        return with_samples(inputs.chat(messages, parse_options(settings)), samples)
    if asked:
        raise InputError(f"{asked[0]} needs a chat: messages, or text for a user's turn", asked[0])
    options = parse_options(settings)
    tokens = encode(inputs, prompt, room=inputs.room(options.context_shift))
    return with_samples(inputs.request(tokens, options), samples)


def is_chat(prompt: Any) -> bool:
    """Whether it is a list of messages."""
    first = prompt[0] if isinstance(prompt, list | tuple) and prompt else None
    return isinstance(first, Mapping) and "role" in first


def with_samples(request: Request, count: int) -> list[Request]:
    samples = range(request.options.sample, request.options.sample + count)
    return [replace(request, options=replace(request.options, sample=x)) for x in samples]


def for_prompts(
    inputs: InputProcessor, prompts: Mapping[str, Any], shared: Mapping[str, Any]
) -> list[Request]:
    """Checks every prompt. An error names the one at fault by its key, if there are several."""
    transform = parse_options(shared).transform  # a fault here is no one prompt's
    shared = merge(shared, {"transform": inputs.traced(transform)})
    requests = []
    for label, prompt in prompts.items():
        with located(label) if len(prompts) > 1 or isinstance(prompt, Mapping) else nullcontext():
            if is_chat([prompt]):
                raise InputError("a message must stand in a list of messages")
            settings = merge(shared, prompt if isinstance(prompt, Mapping) else {"prompt": prompt})
            requests += for_prompt(inputs, settings.pop("prompt", None), settings)
    return requests


def for_pairs(
    inputs: InputProcessor, pairs: Mapping[str, Any], top_logprobs: int, **variant: Any
) -> list[Request]:
    """Checks every pair of a prompt and a continuation. An error names its key."""
    requests = []
    for label, pair in pairs.items():
        with located(label):
            requests.append(_for_pair(inputs, pair, top_logprobs, variant))
    return requests


def for_embeddings(
    inputs: InputProcessor, texts: Mapping[str, Any], pooling: str, point: str, **variant: Any
) -> list[Request]:
    """Checks every text. An error names its key."""
    inputs.embed([0], pooling, point, **variant)  # a fault here is no one text's
    requests = []
    for label, text in texts.items():
        with located(label):
            own = text if isinstance(text, Mapping) else {"prompt": text}
            tokens = _checked_prompt(inputs, own, "a text", _TEXT_FIELDS)
            requests.append(inputs.embed(tokens, pooling, point, **variant_settings(variant, own)))
    return requests


def encode(
    inputs: InputProcessor, prompt: Any, chat: Any = False, system_prompt: Any = None, room: int = 0
) -> list[int]:
    """A text is refused if its size shows that it overflows `room`, by default the context."""
    room = room or inputs.context
    if messages := _messages(prompt, chat, system_prompt):
        return inputs.chat_prompt(messages, Options(seed=0), room).tokens
    if isinstance(prompt, str):
        inputs.check_size(prompt, room)
        return inputs.tokenizer.encode(prompt)
    return _token_ids(prompt, "a prompt")


def _messages(prompt: Any, chat: Any, system_prompt: Any) -> list[Any]:
    """There are none if the prompt is to be continued as it is."""
    if not isinstance(chat, bool):
        raise InputError(f"chat must be true or false, not {chat!r:.40}", "chat")
    if prompt is None or (isinstance(prompt, str) and not prompt):
        raise InputError("the prompt is missing" if prompt is None else "the prompt is empty")
    if is_chat(prompt):
        return [*system(system_prompt), *prompt]
    if not chat and system_prompt is None:
        return []
    if not isinstance(prompt, str):
        raise InputError("a chat prompt must be text or a list of messages")
    return [*system(system_prompt), {"role": "user", "content": prompt}]


def system(prompt: str | None) -> list[dict[str, Any]]:
    return [] if prompt is None else [{"role": "system", "content": prompt}]


def _checked_prompt(
    inputs: InputProcessor, item: Mapping[str, Any], what: str, fields: tuple[str, ...]
) -> list[int]:
    if unknown := [name for name in item if name not in fields]:
        raise InputError(f"unknown field {unknown[0]!r}; {what} has {', '.join(fields)}")
    return encode(inputs, item.get("prompt"), item.get("chat", False), item.get("system_prompt"))


def _for_pair(
    inputs: InputProcessor, pair: Any, top_logprobs: int, variant: Mapping[str, Any]
) -> Request:
    if isinstance(pair, list | tuple) and len(pair) == 2:
        pair = {"prompt": pair[0], "continuation": pair[1]}
    if not isinstance(pair, Mapping):
        raise InputError(f"expected a prompt and a continuation, not {pair!r:.40}")
    prompt, ending = pair.get("prompt"), pair.get("continuation")
    head = _checked_prompt(inputs, pair, "a pair", _PAIR_FIELDS)
    if isinstance(ending, str):
        inputs.check_size(ending, inputs.context)
        text = prompt if isinstance(prompt, str) else None
        tail = continuation_tokens(inputs.tokenizer, inputs.checked_tokens(head), text, ending)
    else:
        tail = _token_ids(ending, "a continuation")
    top_logprobs = pair.get("top_logprobs", top_logprobs)
    return inputs.score(head, tail, top_logprobs, **variant_settings(variant, pair))


def _token_ids(given: Any, what: str) -> list[int]:
    tokens = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(tokens, list | tuple | range):
        raise InputError(f"{what} must be text or token ids, not {given!r:.40}")
    return list(tokens)
