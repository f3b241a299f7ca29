"""What the routes share: the model, its worker, and the way from fields to requests."""

import dataclasses
import datetime
import json
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from jaxllm._version import __version__
from jaxllm.api import LLM
from jaxllm.engine.prompts import with_samples
from jaxllm.engine.request import Request
from jaxllm.engine.scheduler.shifts import ContextShift
from jaxllm.errors import InputError
from jaxllm.options import Options, merge
from jaxllm.server.adapters import chosen_adapter
from jaxllm.server.fields import REQUIRED, Fields
from jaxllm.server.notices import Notices
from jaxllm.server.options import Given, as_settings, blaming_option, given_options
from jaxllm.server.refusal import Refusal, blaming
from jaxllm.server.settings import (
    MAX_COMPLETIONS,
    MAX_PROMPT_VALUES,
    MAX_ROLLING_TOKENS,
    ServerSettings,
)
from jaxllm.server.worker import Worker

T = TypeVar("T")


class Service:
    def __init__(self, llm: LLM, worker: Worker, settings: ServerSettings) -> None:
        self.llm = llm
        self.worker = worker
        self.settings = settings
        self.inputs = llm.engine.inputs
        self.tokenizer = llm.tokenizer
        source = Path(self.inputs.name)
        self.name = settings.alias or (source.name if source.is_absolute() else self.inputs.name)
        self.started = int(time.time())
        self.notices = Notices()

    def fingerprint(self, variant: str = "") -> str | None:
        """Of all that decides a reply besides the request. Inexact kernels can promise nothing."""
        if self.inputs.identity.backend == "inexact":
            return None
        fingerprint = f"{self.inputs.identity.with_adapter(variant).fingerprint}-{self._digest}"
        if "strftime_now" in (self.inputs.chat_template or ""):  # the date is part of the prompt
            return f"{fingerprint}-{datetime.date.today():%Y%m%d}"
        return fingerprint

    @cached_property
    def _digest(self) -> str:
        llm, tokenizer = self.llm, self.tokenizer
        parts = [
            *(__version__, llm.context, self.inputs.chat_template, llm.recommended),
            *(sorted(tokenizer.end_tokens), tokenizer.special_tokens, self.settings.defaults),
            *filter(None, [tokenizer.tool_template]),
        ]
        return xxhash.xxh32_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())

    def check_defaults(self) -> None:
        """Refuses, before any request does, the flags that this model cannot honour."""
        if self.name in self.llm.adapters:
            raise InputError(f"an adapter cannot have the model's own name, {self.name}")
        self.options(Fields({}), [])
        if self.inputs.chat_template is not None:
            self.inputs.template  # noqa: B018 (it is compiled when first read)

    def read(self, route: str, body: bytes, reader: Callable[["Service", Fields], T]) -> T:
        """Has a route read a request, and logs what it left unread."""
        fields = Fields.parse(body)
        result = reader(self, fields)
        for what in fields.ignored():
            self.notices.give(f"{route} ignores {what}")
        return result

    def prompts(self, body: Fields, field: str = "prompt") -> list[list[int]]:
        """The field has text, a list of ids and texts, or a list of such prompts."""
        prompt = body.get(field, (str, list), REQUIRED)
        several = is_batch(prompt)
        if several and len(prompt) > MAX_COMPLETIONS:
            body.refuse(field, f"holds more than {MAX_COMPLETIONS} prompts")
        shifts = body.values.get("context_shift", self.settings.defaults.get("context_shift"))
        room, prompts = self.inputs.room(bool(shifts)), []
        with blaming(field):
            for each in prompt if several else [prompt]:
                if isinstance(each, list) and len(each) > room:
                    raise self.inputs.too_long(len(each))
                prompts.append(self.tokens(each, field, room))
                if len(prompts[-1]) > room:  # before the others are tokenized
                    raise self.inputs.too_long(len(prompts[-1]))
        return prompts

    def tokens(self, given: Any, field: str, room: int, **switches: bool) -> list[int]:
        """Only text at the very start gets what the model expects there, such as BOS."""
        pieces = given if isinstance(given, list) else [given]
        self.inputs.check_size("".join(x for x in pieces if isinstance(x, str)), room)
        tokens: list[int] = []
        for index, piece in enumerate(pieces):
            if isinstance(piece, str):
                how = switches | {"add_special": False} if index else switches
                tokens += self.tokenizer.encode(piece, **how)
            else:
                tokens.append(piece)
        return tokens and self.inputs.checked_tokens(tokens, field)

    def requests(
        self,
        body: Fields,
        prompts: list[list[int]],
        prompt_field: str,
        *,
        extra: list[Given],
        defaults: Mapping[str, Any] = {},
        scored: bool = False,
    ) -> list[Request]:
        """For prompts that are continued as they are. With `scored`, their tokens get scores."""
        options = self.options(body, [*given_options(body), *extra], defaults)
        with blaming(prompt_field):
            requests = [self.inputs.request(tokens, options) for tokens in prompts]
        if scored:
            requests = [request.scoring(1, request.tokens[1:]) for request in requests]
        return self.samples(body, requests, prompt_field)

    def samples(self, body: Fields, requests: list[Request], field: str) -> list[Request]:
        """`n` of each request, all under one seed."""
        most = min(MAX_COMPLETIONS, self.worker.capacity)
        count = body.whole("n", 1, most, 1)
        if count * len(requests) > most:
            body.refuse(field, f"and n ask for more than {most} completions")
        values = sum(len(x.tokens) + len(x.targets) * x.options.top_logprobs for x in requests)
        if count * values > MAX_PROMPT_VALUES:
            body.refuse(field, f"asks for more than {MAX_PROMPT_VALUES:,} tokens in all")
        discard = body.whole("n_discard", 0, 2**30, 0)
        return [x for each in requests for x in with_samples(_discarding(each, discard), count)]

    def options(
        self, body: Fields, given: list[Given], defaults: Mapping[str, Any] = {}
    ) -> Options:
        """The request's own, over the operator's, over the route's `defaults`."""
        given = [*given, *chosen_adapter(body, self.name, self.llm.adapters)]
        settings = merge(defaults, self.settings.defaults, as_settings(given))
        with blaming_option(given):
            options = self.inputs.request([0], Options.parse(settings)).options
        if len(options.logit_bias) > self.inputs.config.vocab_size:
            raise Refusal("logit_bias has more entries than there are tokens", "logit_bias")
        rolling = max(MAX_ROLLING_TOKENS, self.llm.context) if options.context_shift else None
        limits = options.max_tokens, self.settings.defaults.get("max_tokens"), rolling
        limit = min((x for x in limits if x is not None and x >= 0), default=None)
        return dataclasses.replace(options, max_tokens=limit)


def _discarding(request: Request, count: int) -> Request:
    """`n_discard` is a number of tokens, where the library's `discard` is a share."""
    if not count or not isinstance(policy := request.policy, ContextShift):
        return request
    policy = dataclasses.replace(policy, discard=min(count, policy.context - policy.keep))
    return dataclasses.replace(request, policy=policy)


def is_batch(prompt: str | list[Any]) -> bool:
    """A list with an id in it is one prompt."""
    return (
        isinstance(prompt, list) and bool(prompt) and all(isinstance(x, str | list) for x in prompt)
    )
