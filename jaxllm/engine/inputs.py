"""From tokens and options to a `Request`. None can fail later for a cause that is known here."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from jaxllm.engine.pooling import POOLINGS, Pooling
from jaxllm.engine.request import Request
from jaxllm.engine.runner.breakers import check_breakers
from jaxllm.engine.scheduler.shifts import ContextPolicy, ContextShift, SelfExtend
from jaxllm.engine.scheduler.window import Window
from jaxllm.errors import InputError, PromptTooLong, argument, concerning
from jaxllm.files.prompt_cache import STEERED, Identity
from jaxllm.kv.snapshot import CellLayout
from jaxllm.models import points
from jaxllm.models.adapters import Adapter
from jaxllm.models.config import ModelConfig
from jaxllm.options import Options, number, variant_settings
from jaxllm.sampling.transforms import Traced, Transform, traced
from jaxllm.text import markup
from jaxllm.text.chat import ChatFormat
from jaxllm.text.grammar import GrammarCompiler
from jaxllm.text.reply import ChatPrompt, ReplyFormat
from jaxllm.text.reply_grammar import reply_grammar
from jaxllm.text.size import SizeBound
from jaxllm.text.template import ChatTemplate, Message, tokens_of
from jaxllm.text.tokenizer import Tokenizer

MAX_PROMPT_TOKENS = 1 << 24
_SHORT_TEXT = 1 << 14  # characters that are simply tokenized, so an error has their exact count
_SLACK = 64  # tokens that a template's first rendering may have beyond its last


@dataclass(eq=False)
class InputProcessor:
    """What an engine knows of its model without a device. Any thread may use it, at any time."""

    name: str
    config: ModelConfig
    tokenizer: Tokenizer
    chat_template: str | None
    identity: Identity
    context: int
    file_layout: list[CellLayout]
    window: Window | None
    adapters: Mapping[str, Adapter] = field(default_factory=dict)  # that requests may name

    def __post_init__(self) -> None:
        self.grammars = GrammarCompiler(self.tokenizer, self.config.vocab_size)

    @cached_property
    def template(self) -> ChatTemplate:
        if self.chat_template is None:
            raise InputError(
                f"this model has no chat template; give one with {argument('chat_template')}"
            )
        return ChatTemplate(self.chat_template, self.tokenizer)

    @cached_property
    def size_bound(self) -> SizeBound:
        return SizeBound(self.tokenizer)

    def room(self, context_shift: bool) -> int:
        """The most tokens that a prompt may have."""
        return MAX_PROMPT_TOKENS if context_shift else self.context

    def check_size(self, text: str, room: int) -> None:
        """Refuses a long text that is sure to have more than `room` tokens, before tokenizing."""
        may_overflow = len(text) > max(_SHORT_TEXT, room // 4)  # A character has up to 4 bytes.
        if may_overflow and (fewest := self.size_bound.fewest(text, room + _SLACK)) > room + _SLACK:
            raise self.too_long(f"at least {fewest - _SLACK}")

    @cached_property
    def _chat(self) -> ChatFormat:
        return ChatFormat(self.template)

    @cached_property
    def _tool_chat(self) -> ChatFormat:
        """A model may have a second template for tools. One that the user gives replaces both."""
        tokenizer = self.tokenizer
        if not tokenizer.tool_template or self.chat_template != tokenizer.chat_template:
            return self._chat
        chat = ChatFormat(ChatTemplate(tokenizer.tool_template, tokenizer))
        return chat if chat.tools.is_native else self._chat

    def chat_prompt(
        self, messages: Sequence[Message], options: Options, room: int = MAX_PROMPT_TOKENS
    ) -> ChatPrompt:
        """The prompt for a reply to these messages, and the format that the reply will have."""
        chat = self._tool_chat if options.tools else self._chat
        check_size = partial(self.check_size, room=room)
        text, reply = chat.prompt(messages, options.chat, check_size)
        check_size(markup.plain(text))
        return ChatPrompt(markup.plain(text), tokens_of(text, self.tokenizer), reply)

    def chat(self, messages: Sequence[Message], options: Options) -> Request:
        prompt = self.chat_prompt(messages, options, self.room(options.context_shift))
        return self.request(prompt.tokens, options, reply=prompt.reply)

    def request(
        self,
        prompt: Collection[int],
        options: Options,
        first_length: int = 0,
        dropped: int = 0,
        *,
        reply: ReplyFormat | None = None,
    ) -> Request:
        """A saved text began as a prompt of `first_length`, and has `dropped` tokens since."""
        if len(prompt) - dropped > self.context and not options.context_shift:
            raise self.too_long(len(prompt) - dropped)
        tokens = tuple(self.checked_tokens(prompt))
        policy = self._policy(options, tokens[0], first_length or len(tokens))
        limit = math.inf if options.max_tokens is None else options.max_tokens
        if not isinstance(policy, ContextShift):
            limit = min(limit, self.context - len(tokens) + dropped + 1)
        least, most = options.numbers["min_tokens"], options.max_tokens
        if most is not None and least > most and not first_length:
            raise InputError(f"min_tokens is {least}, more than max_tokens of {most}", "min_tokens")
        if options.stop_token_ids:
            with concerning("stop_token_ids"):
                self.checked_tokens(options.stop_token_ids, "stop_token_ids")
        check_breakers(options.dry_sequence_breakers)
        with concerning("tools" if reply and reply.tools else "grammar"):
            whole = reply_grammar(reply, options.grammar, self.tokenizer) if reply else None
            if grammar := whole or options.grammar:
                self.grammars.matcher(grammar)
        options, variant = self._variant(options)
        return Request(
            variant=variant,
            tokens=tokens,
            options=self.with_bias_ids(options),
            transform=self.traced(options.transform),
            reply=reply,
            reply_grammar=whole,
            policy=policy,
            end_tokens=self.tokenizer.end_tokens.union(options.stop_token_ids),
            limit=limit,
            reusable=min(len(tokens) - 1, policy.room(0, 0)),  # the last one gives the logits
            prompt_length=first_length or len(tokens),
            grammar_start=len(tokens),
            made_for=self.identity,
        )

    def identity_for(self, settings: Mapping[str, Any]) -> Identity:
        """Of the model with the adapter and steering that these settings ask for."""
        _, variant = self._variant(Options.parse(variant_settings(settings)))
        return self.identity.with_adapter(variant)

    def too_long(self, tokens: int | str) -> PromptTooLong:
        return PromptTooLong(
            f"the prompt is too long: it has {tokens} tokens, "
            f"more than the context of {self.context}; {_more_context()}"
        )

    def prefill(self, tokens: Collection[int], top_logprobs: int = 0, **variant: Any) -> Request:
        """A request that only evaluates its tokens, with the `lora` and `steer` given."""
        settings = {"seed": 0, "max_tokens": 0, "top_logprobs": top_logprobs}
        return self.request(tokens, Options.parse(settings | variant))

    def embed(self, tokens: Collection[int], pooling: str, point: str, **variant: Any) -> Request:
        if pooling not in POOLINGS:
            choices = " or ".join(map(repr, POOLINGS))
            raise InputError(f"pooling must be {choices}, not {pooling!r:.40}", "pooling")
        with concerning("point"):
            known = points.of_floats(points.listed(self.config))
            if len(names := points.matching(known, [point], "pool")) > 1:
                raise InputError(f"an embedding pools one point, and {point!r:.60} is several")
        request = self.prefill(tokens, **variant)
        start = 0 if pooling == "mean" else request.reusable
        return replace(request, pooling=Pooling(names[0], start), reusable=start)

    def score(
        self, prompt: list[int], continuation: list[int], top_logprobs: int = 0, **variant: Any
    ) -> Request:
        """Scores the continuation. Its last token needs no cell, since nothing follows it."""
        prompt = self.checked_tokens(prompt)
        targets = self.checked_tokens(continuation, "the continuation")
        if (total := len(prompt) + len(targets)) > self.context + 1:
            raise PromptTooLong(
                f"the prompt and continuation have {total} tokens, "
                f"too many for the context of {self.context}; {_more_context()}"
            )
        request = self.prefill(prompt + targets[:-1], top_logprobs, **variant)
        return request.scoring(len(prompt), targets)

    def checked_tokens(self, tokens: Collection[int], what: str = "the prompt") -> list[int]:
        if not len(tokens):
            raise InputError(f"{what} is empty")
        if len(tokens) > MAX_PROMPT_TOKENS:
            raise InputError(f"{what} has more than {MAX_PROMPT_TOKENS:,} tokens")
        size = self.config.vocab_size
        return [
            x
            if type(x) is int and 0 <= x < size
            else number(f"a token id in {what}", x, 0, size - 1)
            for x in tokens
        ]

    def _variant(self, options: Options) -> tuple[Options, str]:
        """The options with each steered point spelled out, and their `Request.variant`."""
        digests = []
        if options.lora:
            if options.lora not in self.adapters:
                remedy = "load some with lora={NAME: PATH} (--lora-modules NAME=PATH)"
                known = f"there are {', '.join(self.adapters)}" if self.adapters else remedy
                raise InputError(f"there is no adapter {options.lora!r:.60}; {known}", "lora")
            digests.append(self.adapters[options.lora].digest)
        if options.steer:
            with concerning("steer"):
                options = replace(options, steer=(steer := options.steer.for_model(self.config)))
            digests.append(STEERED + steer.digest)
        return options, "+".join(digests)

    def _policy(self, options: Options, first_token: int, prompt_length: int) -> ContextPolicy:
        if options.group_factor == 1 and not options.context_shift:
            return ContextPolicy(self.context)
        # With a recurrent state, a context shift evaluates what stays afresh.
        grouped_state = self.config.has_sequence_state and options.group_factor > 1
        if self.config.learned_positions or grouped_state:
            what = "learned positions" if self.config.learned_positions else "recurrent state"
            option = "group_factor" if options.group_factor > 1 else "context_shift"
            raise InputError(f"this model has {what}, so its context cannot be shifted", option)
        if options.group_factor > 1:
            if options.context_shift:
                raise InputError(
                    "self-extend (group_factor) and context_shift cannot be used together",
                    "group_factor",
                )
            if options.group_width % options.group_factor:
                raise InputError("group_width must be a multiple of group_factor", "group_width")
            return SelfExtend(self.context, options.group_factor, options.group_width)
        bos = self.tokenizer.special_ids.get(self.tokenizer.special_tokens.get("bos_token", ""))
        # Attention leans on the first token, whatever it is, so that one always stays.
        keep = prompt_length if options.keep < 0 else max(options.keep + (first_token == bos), 1)
        if keep >= self.context:
            raise InputError(
                f"keep is {keep} tokens, which leaves no room in a context of {self.context}",
                "keep",
            )
        return ContextShift(
            self.context, keep, max(1, int((self.context - keep) * options.discard))
        )

    @concerning("logit_bias")
    def with_bias_ids(self, options: Options) -> Options:
        biases = []
        for token, bias in options.logit_bias:
            ids = (
                self.tokenizer.encode(token, add_special=False)
                if isinstance(token, str)
                else [token]
            )
            biases += [(id, bias) for id in self.checked_tokens(ids, "logit_bias")]
        return replace(options, logit_bias=tuple(biases))

    def traced(self, transform: Transform | None) -> Traced | None:
        return traced(transform, self.config.vocab_size, self.context)


def _more_context() -> str:
    return f"load the model with a larger {argument('context')}"
