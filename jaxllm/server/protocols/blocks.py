"""A reply as a list of blocks, each a thought, a text or a call: Responses and Messages."""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from jaxllm.engine.results import Chunk
from jaxllm.server.chat import Chat
from jaxllm.server.fields import Fields
from jaxllm.server.replies import Answer, Json
from jaxllm.server.service import Service
from jaxllm.server.worker import Update

Stage = enum.Enum("Stage", "OPENED GREW CLOSED")


@dataclass
class Block:
    index: int
    kind: str  # "reasoning", "content" or "call"
    name: str = ""  # of a call's tool
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)  # of its text, or a call's arguments
    chunks: list[list[Chunk]] = field(default_factory=list)  # the tokens behind each piece
    cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockAnswer(Answer):
    """Streamed or not, the same deltas build the same blocks. A protocol only spells them."""

    named_events = True

    def __init__(self, service: Service, body: Fields, chat: Chat) -> None:
        super().__init__(service, body)
        body.whole("n", 1, 1)
        self.requests = chat.requests(service, body)
        self.blocks: list[Block] = []
        self._unshown: list[Chunk] = []
        self._begun = False

    def reply(self) -> Json:
        raise NotImplementedError

    def opening_events(self) -> Iterator[Json]:
        raise NotImplementedError

    def block_events(self, stage: Stage, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def begin(self) -> Iterator[Json]:
        """The opening events, unless they have been sent."""
        if not self._begun:
            self._begun = True
            yield from self.opening_events()

    def whole(self, slots: dict[int, int]) -> Json:
        list(self._build(self.outputs[0].chunks, finished=True))
        return self.reply()

    def events(self, update: Update) -> Iterator[Json]:
        yield from self.begin()
        for stage, block in self._build(update.chunks, update.finished):
            yield from self.block_events(stage, block)

    def _build(self, chunks: Iterable[Chunk], finished: bool) -> Iterator[tuple[Stage, Block]]:
        blocks = self.blocks
        for chunk in chunks:
            self._unshown.append(chunk)
            for delta in chunk.deltas:
                kind = "call" if delta.kind == "arguments" else delta.kind
                if delta.kind == "call" or not blocks or blocks[-1].kind != kind:
                    yield from ((Stage.CLOSED, block) for block in blocks[-1:])
                    names = (delta.text, delta.id or "") if kind == "call" else ("", "")
                    blocks.append(Block(len(blocks), kind, *names))
                    self._unshown = self._unshown[-1:]  # the rest were markers
                    yield Stage.OPENED, blocks[-1]
                if delta.kind != "call":
                    blocks[-1].pieces.append(delta.text)
                    blocks[-1].chunks.append(self._unshown)
                    self._unshown = []
                    yield Stage.GREW, blocks[-1]
        if finished and blocks:
            blocks[-1].cut_short = self.outputs[0].finish_reason == "length"
            yield Stage.CLOSED, blocks[-1]
