"""A chat. Its only state is its messages: every turn renders them all, and reuses what matches."""

import bisect
import copy
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxllm.api.async_stream import AsyncStream
from jaxllm.api.signatures import takes_options
from jaxllm.api.stream import Stream
from jaxllm.display import brief
from jaxllm.engine import saving
from jaxllm.engine.engine import Engine
from jaxllm.engine.inputs import MAX_PROMPT_TOKENS
from jaxllm.engine.request import Request
from jaxllm.engine.results import Completion
from jaxllm.engine.scheduler.shifts import ContextShift
from jaxllm.errors import CacheFileError, InputError
from jaxllm.files import prompt_cache
from jaxllm.files.prompt_cache import SavedState
from jaxllm.options import Options, merge, variant_settings
from jaxllm.text.chat import continues
from jaxllm.text.messages import checked_messages
from jaxllm.text.prefix import common_prefix
from jaxllm.text.reply import ChatPrompt
from jaxllm.text.template import Message

WORTH_MOVING = 8  # tokens; a shorter match may be chance

log = logging.getLogger("jaxllm")


class Conversation:
    """Made by `LLM.chat`. Each method that replies takes the options of `LLM.generate`.

    `messages` is the history that is kept. When it outgrows the context, whole old turns are
    dropped, never the system prompt, and the rest is evaluated afresh; with `context_shift`, its
    cells are moved instead, unless the model has recurrent state.
    """

    def __init__(
        self,
        engine: Engine,
        messages: Iterable[Message],
        settings: Mapping[str, Any],
        defaults: Mapping[str, Any],
    ) -> None:
        self._engine = engine
        engine.inputs.template  # noqa: B018  A model without one is refused now.
        self._given = merge(settings)
        self._settings = merge(defaults, self._given)
        self._settings["seed"] = Options.parse(self._settings).seed
        self.messages: list[dict[str, Any]] = [dict(message) for message in messages]
        self._closed: list[dict[str, Any]] = []  # a copy of the last message, unless it was given
        self._sample = 0  # of the last reply
        self._saved: SavedState | None = None  # cells that the engine may not have

    def __repr__(self) -> str:
        last = self.messages[-1].get("content") if self.messages else None
        return brief(self, messages=len(self.messages), seed=self.seed, last=last)

    @property
    def seed(self) -> int:
        return self._settings["seed"]

    @takes_options()
    def send(self, text: str | None = None, **options: Any) -> Completion:
        """Adds a user's turn and the reply. Without text, goes on from `messages` as they are.

        A last assistant's message that you wrote is continued. After a reply of the model's own,
        a new turn opens, unless `continue_final_message` is true.
        """
        return self.stream(text, **options).completion()

    @takes_options()
    def stream(self, text: str | None = None, **options: Any) -> Stream:
        """Like `send`. A reply that is cut short stays in the history as far as it got."""
        new = [] if text is None else [{"role": "user", "content": text}]
        messages = [*self.messages, *new]
        return self._reply(messages, options, closed=messages[-1:] == self._closed)

    @takes_options()
    async def asend(self, text: str | None = None, **options: Any) -> Completion:
        """`send` for `await`. If cancelled, it ends once `messages` has the reply so far."""
        async with self.astream(text, **options) as stream:
            return await stream.completion()

    @takes_options()
    def astream(self, text: str | None = None, **options: Any) -> AsyncStream:
        """`stream` for `async for`."""
        return AsyncStream(self._engine, lambda: self.stream(text, **options))

    @takes_options()
    def retry(self, **options: Any) -> Stream:
        """Replaces the last reply by the next sample."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            raise InputError("there is no reply to retry")
        return self._reply(self.messages[:-1], {"sample": self._sample + 1, **options}, closed=True)

    def undo(self) -> None:
        """Takes back the user's last turn and all that followed."""
        if not (turns := _turns(self.messages)):
            raise InputError("there is no turn to undo")
        self._set_history(self.messages[: turns[-1]])
        self._sample = 0

    def reset(self) -> None:
        """Forgets all but the system prompt."""
        self.messages = self.messages[: min(_turns(self.messages), default=len(self.messages))]
        self._sample, self._saved = 0, None

    def fork(self) -> "Conversation":
        """An independent copy. The two share the cells of their common history."""
        twin = copy.copy(self)
        twin.messages = copy.deepcopy(self.messages)
        return twin

    def save(self, path: str | os.PathLike[str]) -> None:
        if not (turns := _turns(self.messages)):
            raise InputError("there is nothing to save yet")
        self._engine.notice_edits()
        options = Options.parse(self._settings | {"sample": self._sample})
        state = self._saved if options.context_shift else None
        inputs, variant = self._engine.inputs, variant_settings(self._settings)
        if state is None or state.identity != inputs.identity_for(variant):
            # The last turn's prompt is known to fit, and its cells are usually still there.
            tokens = self._prompt(self.messages[: turns[-1] + 1], options, True).tokens
            request = inputs.prefill(tokens[: inputs.context], **variant)
            if options.context_shift:  # so that it has every cell that a move can need
                request = replace(request, policy=ContextShift(inputs.context, keep=1, discard=1))
            with self._engine.submitted([replace(request, save_end=True)]) as [output]:
                state = self._engine.save(self._engine.wait(output).check())
        assert state is not None
        state = replace(
            state,
            messages=self.messages,
            settings=options.stored_settings(),
            text=self._prompt(self.messages, options, False).text,
        )
        prompt_cache.write(path, state)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Takes the history and settings of a saved conversation. Options given to `chat` win."""
        self._engine.notice_edits()
        state = saving.read(self._engine.inputs, path)
        if state.messages is None:
            raise CacheFileError(f"{path} is a prompt cache, not a saved conversation")
        stored = dict(state.settings)
        self._sample = stored.pop("sample")
        self._settings = merge(self._settings, {"lora": "", "steer": {}}, stored, self._given)
        self._settings["seed"] = Options.parse(self._settings).seed
        self._set_history(list(state.messages))
        self._saved = state

    def _set_history(self, messages: list[dict[str, Any]]) -> None:
        self.messages, self._closed = messages, copy.deepcopy(messages[-1:])

    def _reply(
        self, messages: list[dict[str, Any]], settings: Mapping[str, Any], closed: bool
    ) -> Stream:
        inputs = self._engine.inputs
        options = Options.parse(merge(self._settings, settings))
        if closed and options.chat.continue_final_message is None:
            options = replace(options, continue_final_message=False)
        kept, prompt = self._fit(messages, options)
        if options.context_shift and not options.keep:
            options = replace(options, keep=self._system_length(kept, options))
        moves = options.context_shift and not inputs.config.has_sequence_state
        request = replace(
            inputs.request(prompt.tokens, options, reply=prompt.reply), save_end=moves
        )
        identity = inputs.identity.with_adapter(request.variant)
        if moves and self._saved and self._saved.identity == identity:
            request = self._move_cells(request, self._saved, dropped=len(kept) < len(messages))
        elif self._saved:
            request = self._engine.restore(request, self._saved)
        if dropped := len(_turns(messages)) - len(_turns(kept)):
            log.warning(f"the context is full: dropped the oldest {dropped} of the turns")

        states: list[SavedState] = []

        def record(completion: Completion) -> None:
            if not completion.error:
                self._set_history(_with_reply(kept, completion, options))
                self._sample = options.sample
                self._saved = states.pop() if states else None

        return Stream(self._engine, request, on_saved=states.append, on_end=record)

    def _fit(
        self, messages: list[dict[str, Any]], options: Options
    ) -> tuple[list[dict[str, Any]], ChatPrompt]:
        """Leaves room for a reply. It frees half the context at once, so it is seldom needed."""
        context, turns = self._engine.inputs.context, _turns(messages)
        room = self._engine.inputs.room(options.context_shift)
        if messages and isinstance(last := messages[-1].get("content"), str):
            self._engine.inputs.check_size(last, room)  # That turn always stays.
        prompt_for = partial(
            self._engine.inputs.chat_prompt, options=options, room=MAX_PROMPT_TOKENS
        )
        prompt, for_reply = prompt_for(messages), min(options.max_tokens or context, context // 4)
        if len(prompt.tokens) + for_reply <= context or not turns:
            return messages, prompt

        def leaves_half(start: int) -> bool:
            return len(prompt_for(messages[: turns[0]] + messages[start:]).tokens) <= context // 2

        first = bisect.bisect_left(turns, True, hi=len(turns) - 1, key=leaves_half)
        kept = messages[: turns[0]] + messages[turns[first] :]
        return kept, prompt_for(kept)

    def _prompt(self, messages: list[dict[str, Any]], options: Options, opens: bool) -> ChatPrompt:
        """With every turn closed, and a new one opened or not."""
        options = replace(options, add_generation_prompt=opens, continue_final_message=False)
        return self._engine.inputs.chat_prompt(messages, options, MAX_PROMPT_TOKENS)

    def _system_length(self, messages: list[dict[str, Any]], options: Options) -> int:
        """How many tokens come before the text of the first turn."""
        head = messages[: min(_turns(messages), default=0)]
        a, b = (
            self._prompt([*head, {"role": "user", "content": x}], options, True).tokens
            for x in "a1"
        )
        return min(common_prefix(a, b), self._engine.inputs.context // 2)

    def _move_cells(self, request: Request, saved: SavedState, dropped: bool) -> Request:
        """Reuses the last turn's cells, shifted or not, closing the gap of dropped turns."""
        snapshot, tokens = saved.snapshot, np.array(request.tokens[: request.reusable])
        same = common_prefix(snapshot.tokens, tokens)
        if dropped and same < len(tokens) and snapshot.held.all():
            starts = np.flatnonzero(snapshot.tokens[same:] == tokens[same]) + same
            runs = [common_prefix(snapshot.tokens[start:], tokens[same:]) for start in starts]
            if runs and max(runs) >= WORTH_MOVING:
                snapshot = snapshot.without(same, starts[np.argmax(runs)])
                same += max(runs)
        return saving.with_cells(self._engine.inputs, request, snapshot.head(same), same)


def _with_reply(
    messages: list[dict[str, Any]], completion: Completion, options: Options
) -> list[dict[str, Any]]:
    """A reply that continued the last message becomes part of it."""
    [last], reply = checked_messages(messages[-1:]), completion.message
    if not continues(last, options.chat):
        return [*messages, reply]
    if completion.reasoning and last["content"]:  # The thought was begun in the content.
        reply |= {"reasoning_content": "", "content": completion.text}
    parts = {x: last.get(x, "") + reply.get(x, "") for x in ("reasoning_content", "content")}
    joined = reply | last | {name: text for name, text in parts.items() if text}
    return [*messages[:-1], joined]


def _turns(messages: list[dict[str, Any]]) -> list[int]:
    return [index for index, message in enumerate(messages) if message.get("role") == "user"]
