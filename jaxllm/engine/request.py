"""What a client asks of the engine."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from jaxllm.engine.pooling import Pooling
from jaxllm.engine.scheduler.shifts import ContextPolicy

if TYPE_CHECKING:
    from jaxllm.files.prompt_cache import Identity
    from jaxllm.kv.snapshot import Snapshot
    from jaxllm.options import Options
    from jaxllm.sampling.transforms import Traced
    from jaxllm.text.grammar import Grammar
    from jaxllm.text.reply import ReplyFormat


@dataclass(frozen=True, eq=False, kw_only=True)
class Request:
    """Made and checked by `InputProcessor`. To vary one, use `dataclasses.replace`."""

    tokens: tuple[int, ...]  # the prompt
    options: "Options"
    policy: ContextPolicy
    end_tokens: frozenset[int]
    limit: float  # of new tokens, by `max_tokens` and by the context
    reusable: int  # how many leading tokens may come from a cache
    transform: "Traced | None" = None  # that of `options`, as it was when the request was made
    reply: "ReplyFormat | None" = None  # of a chat that may hold a thought or tool calls
    reply_grammar: "Grammar | None" = None  # it includes that of `options`
    targets: tuple[int, ...] = ()  # tokens to score, which stand in the text from `score_from` on
    score_from: int = 0
    pooling: Pooling | None = None  # if an embedding is wanted
    variant: str = ""  # digests of its adapter and steering. Only equal variants share cells
    interactive: bool = False  # someone waits for each token, so bursts stay short
    on_demand: bool = False  # it runs only while someone reads its output

    # What `Engine.save` is to have.
    save_prompt: bool = False
    save_end: bool = False
    hold_back: bool = False  # the saved text will be continued, and so will its unshown ending

    # Where a saved text left off.
    snapshot: "Snapshot | None" = None  # cells that stand for the first `evaluated` tokens
    evaluated: int = 0
    made_for: "Identity | None" = None  # after an update, the snapshot is of no use
    prompt_length: int  # of the prompt that the text began with
    grammar_start: int  # the reply, and so its grammar, began at this token
    held: bytes = b""  # text not yet shown
    mu: float | None = None  # mirostat's

    @property
    def grammar(self) -> "Grammar | None":
        return self.reply_grammar or self.options.grammar

    def scoring(self, start: int, targets: Iterable[int]) -> "Request":
        """This request, which also scores the tokens of its text from index `start`, 1 or more."""
        reusable = min(self.reusable, start - 1)
        return replace(self, targets=tuple(targets), score_from=start, reusable=reusable)
