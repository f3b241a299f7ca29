"""OpenAI's Responses: POST /v1/responses and /v1/responses/input_tokens."""

import itertools
import json
import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Any

from jaxllm.engine.results import Chunk
from jaxllm.server.fields import Fields
from jaxllm.server.protocols import logprobs
from jaxllm.server.protocols.blocks import Block, BlockAnswer, Stage
from jaxllm.server.protocols.openai import reasoning_tokens
from jaxllm.server.protocols.responses_request import UNENCRYPTED, read_chat
from jaxllm.server.refusal import Refusal
from jaxllm.server.replies import Json
from jaxllm.server.service import Service

# For each kind of block: how its item's id begins, and what its events are called.
_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_STREAMS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}
# What a response repeats of its request, and the defaults.
_ECHOED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "reasoning")),
    "metadata": {},
    "text": {"format": {"type": "text"}},
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
}


def count_tokens(service: Service, body: Fields) -> Json:
    tokens = read_chat(body).prompt(service, body).tokens
    return {"object": "response.input_tokens", "input_tokens": len(tokens)}


class ResponseAnswer(BlockAnswer):
    def __init__(self, service: Service, body: Fields) -> None:
        super().__init__(service, body, read_chat(body))
        options = self.requests[0].options
        included = body.get("include", list, [])
        self._scored = options.top_logprobs or "message.output_text.logprobs" in included
        self._id = secrets.token_hex(12)
        self._numbers = itertools.count()
        self._head = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            **self.provenance(),
            **_echoed(body),
            **{name: options.numbers[name] for name in ("temperature", "top_p")},
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            "store": False,
            "status": "in_progress",
            "output": [],
        }

    def reply(self) -> Json:
        output = self.outputs[0]
        read, written = len(output.request.tokens), len(output.chunks)
        cut_short = output.finish_reason == "length"
        return self._head | {
            "status": "incomplete" if cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "output": list(map(self._item, self.blocks)),
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": output.cached, "cache_write_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens(output.chunks)},
                "total_tokens": read + written,
            },
        }

    def opening_events(self) -> Iterator[Json]:
        yield self._event("created", response=self._head)
        yield self._event("in_progress", response=self._head)

    def block_events(self, stage: Stage, block: Block) -> Iterator[Json]:
        index, stream, is_call = block.index, _STREAMS[block.kind], block.kind == "call"
        place: Json = {"item_id": self._item_id(block), "output_index": index}
        place |= {} if is_call else {"content_index": 0}
        if stage == Stage.OPENED:
            item = self._item(block) | {"status": "in_progress"}
            item |= {} if is_call else {"content": []}
            yield self._event("output_item.added", output_index=index, item=item)
            if not is_call:
                yield self._event("content_part.added", **place, part=self._part(block))
        elif stage == Stage.GREW:
            scores = self._scores(block, block.chunks[-1])
            yield self._event(f"{stream}.delta", **place, delta=block.pieces[-1], **scores)
        else:
            if is_call:
                yield self._event(f"{stream}.done", **place, name=block.name, arguments=block.text)
            else:
                part = self._part(block)
                scores = self._scores(block, itertools.chain(*block.chunks))
                yield self._event(f"{stream}.done", **place, text=part["text"], **scores)
                yield self._event("content_part.done", **place, part=part)
            yield self._event("output_item.done", output_index=index, item=self._item(block))

    def closing_events(self) -> Iterator[Json]:
        response = self.reply()
        yield self._event(response["status"], response=response)

    def failure_events(self, error: Json) -> Iterator[Json]:
        yield from self.begin()
        details = error["error"]
        # Some clients read the event's own fields, and others its `error`.
        yield details | error | {"type": "error", "sequence_number": next(self._numbers)}
        cause = {"code": "server_error", "message": details["message"]}
        yield self._event("failed", response=self._head | {"status": "failed", "error": cause})

    def _event(self, kind: str, **details: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **details}

    def _item_id(self, block: Block) -> str:
        return f"{_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _item(self, block: Block) -> Json:
        status = "incomplete" if block.cut_short else "completed"
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call", **call}
        item["content"] = [self._part(block)]
        if block.kind == "reasoning":
            carried = UNENCRYPTED + block.text if block.pieces else None
            return item | {"type": "reasoning", "summary": [], "encrypted_content": carried}
        return item | {"type": "message", "role": "assistant"}

    def _part(self, block: Block) -> Json:
        part: Json = {"type": _STREAMS[block.kind], "text": block.text}
        if block.kind == "content":
            part |= {"annotations": [], **self._scores(block, itertools.chain(*block.chunks))}
        return part

    def _scores(self, block: Block, chunks: Iterable[Chunk]) -> Json:
        """Only text has log-probabilities, and it has the field even if none were asked for."""
        if block.kind != "content":
            return {}
        wanted = chunks if self._scored else ()
        return {"logprobs": logprobs.entries(self.service.tokenizer, wanted)}


def _echoed(body: Fields) -> Json:
    echoed = {key: body.values.get(key, default) for key, default in _ECHOED.items()}
    try:
        json.dumps(echoed, allow_nan=False)
    except ValueError:
        raise Refusal("the body holds a number that is too large") from None
    return echoed
