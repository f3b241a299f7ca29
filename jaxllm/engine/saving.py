"""From a request to the state that a file holds, and back."""

import logging
import os
from dataclasses import replace

from jaxllm.engine.inputs import InputProcessor
from jaxllm.engine.request import Request
from jaxllm.errors import InputError, argument
from jaxllm.files import prompt_cache
from jaxllm.files.prompt_cache import SavedState
from jaxllm.kv.snapshot import Snapshot
from jaxllm.options import CHAT_OPTIONS, Options
from jaxllm.text.prefix import common_prefix
from jaxllm.text.reply import ReplyFormat
from jaxllm.text.reply_stream import ReplyStream

log = logging.getLogger("jaxllm")


def saved_state(inputs: InputProcessor, request: Request, snapshot: Snapshot) -> SavedState:
    return SavedState(
        model=inputs.name,
        identity=inputs.identity.with_adapter(request.variant),
        tokens=request.tokens,
        evaluated=request.evaluated,
        snapshot=snapshot,
        text=inputs.tokenizer.decode(request.tokens, special=True),
        settings=request.options.stored_settings(),
        prompt_length=request.prompt_length,
        grammar_start=request.grammar_start,
        held=request.held,
        mu=request.mu,
        reply=request.reply.to_json() if request.reply else None,
    )


def read(inputs: InputProcessor, path: str | os.PathLike[str]) -> SavedState:
    """Refuses a file that this model, with the file's own adapter and steering, did not make."""
    state = prompt_cache.read(path)
    prompt_cache.check_source(path, state, inputs.identity_for(state.settings))
    return state


def matching(inputs: InputProcessor, request: Request, state: SavedState) -> int:
    """For how many of the prompt's tokens the saved cells can stand."""
    if state.identity != inputs.identity.with_adapter(request.variant):
        return 0
    count = min(common_prefix(request.tokens, state.snapshot.tokens), state.snapshot.prefix)
    wanted = min(count, request.reusable)
    usable = _usable_length(inputs, request, state.snapshot, wanted)
    return count if usable == wanted else usable


def restore(inputs: InputProcessor, request: Request, state: SavedState) -> Request:
    usable = _usable(inputs, state, request.options)
    count = min(matching(inputs, request, state), request.reusable) if usable else 0
    return with_cells(inputs, request, state.snapshot.head(count), count)


def resume(inputs: InputProcessor, state: SavedState, options: Options) -> Request:
    """Continues a saved text, as if it had never stopped."""
    identity = inputs.identity  # as it is before the cells are checked against it
    # The last token is evaluated again if its logits are needed.
    evaluated = min(state.evaluated, len(state.tokens) - 1)
    snapshot = state.snapshot.head(len(state.snapshot.tokens) - (state.evaluated - evaluated))
    if not _usable(inputs, state, options):
        evaluated, snapshot = 0, snapshot.head(0)
    if (held := len(snapshot.tokens)) > inputs.context:
        raise InputError(
            f"the saved text has {held} tokens and the context {inputs.context}: "
            f"load the model with {argument('context', held)} or more"
        )
    stored = Options.parse(state.settings)
    grouping = stored.group_factor, stored.group_width
    if stored.group_factor > 1 and (options.group_factor, options.group_width) != grouping:
        raise InputError("the saved text uses self-extend, whose settings cannot be changed")
    dropped = evaluated - held
    reply = _resumed_reply(inputs, state, stored, options)
    request = inputs.request(state.tokens, options, state.prompt_length, dropped, reply=reply)
    request = replace(request, held=state.held, made_for=identity)
    if (options.seed, options.sample) == (stored.seed, stored.sample):
        request = replace(request, mu=state.mu)
    if options.grammar == stored.grammar:
        request = replace(request, grammar_start=state.grammar_start)
    return with_cells(inputs, request, snapshot, evaluated)


def _resumed_reply(
    inputs: InputProcessor, state: SavedState, stored: Options, options: Options
) -> ReplyFormat | None:
    for name in CHAT_OPTIONS:
        if getattr(options, name) != getattr(stored, name):
            raise InputError(f"{name} shapes a prompt, so a saved text cannot take another", name)
    reply = ReplyFormat.from_json(state.reply) if state.reply else None
    if reply is None or options.grammar == stored.grammar:
        return reply
    stream = ReplyStream(inputs.tokenizer, reply)  # Another grammar starts where this one stands.
    stream.replay(state.tokens[state.grammar_start :])
    return replace(reply, place=stream.place)


def with_cells(
    inputs: InputProcessor, request: Request, snapshot: Snapshot, evaluated: int
) -> Request:
    """The request, from as much as it can use of cells for its first `evaluated` tokens."""
    length = len(snapshot.tokens)
    if not (usable := _usable_length(inputs, request, snapshot, length)):
        return request
    if not _fits(inputs, snapshot):
        raise InputError("the saved cells do not have this model's shape")
    return replace(request, snapshot=snapshot.head(usable), evaluated=evaluated - length + usable)


def _usable_length(inputs: InputProcessor, request: Request, snapshot: Snapshot, most: int) -> int:
    """The longest start of a snapshot from which every layer can go on."""

    def in_window(length: int) -> int:
        return inputs.window.usable(snapshot.held[:length], request) if inputs.window else length

    if not inputs.config.has_sequence_state:
        return in_window(most)
    return max((n for n in snapshot.states if n <= most and in_window(n) == n), default=0)


def _fits(inputs: InputProcessor, snapshot: Snapshot) -> bool:
    config = inputs.config
    counts = [snapshot.held.sum() if x else len(snapshot.held) for x in config.cell_windows]
    pools = [(n, *x.shape) for n, x in zip(2 * counts, inputs.file_layout, strict=True)]
    states = [x.shape for x in config.sequence_states]
    given = [snapshot.pools, *snapshot.states.values()]
    return [[x.shape for x in own] for own in given] == [pools] + [states] * len(snapshot.states)


def _usable(inputs: InputProcessor, state: SavedState, options: Options) -> bool:
    if not (same := state.identity == inputs.identity_for(vars(options))):
        causes = "release, device, update, adapter or steering"
        log.warning(f"the saved cells come from another {causes}; evaluating afresh")
    return same
