"""Anthropic's Messages: POST /v1/messages and /v1/messages/count_tokens."""

import json
import re
import secrets
import sys
from collections.abc import Iterator

from jaxllm.server.chat import Chat
from jaxllm.server.fields import REQUIRED, Fields
from jaxllm.server.options import Given, given
from jaxllm.server.protocols import conversation
from jaxllm.server.protocols.blocks import Block, BlockAnswer, Stage
from jaxllm.server.replies import Json
from jaxllm.server.service import Service

_BLOCK_TYPES = {
    "system": ("text",),
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # Clients send a thought back only if it has one.
# Claude Code opens its system prompt with a stamp that changes each time, and would void the cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:( \w+=[^;\s]*;)*\n?")


def read_chat(body: Fields) -> Chat:
    messages = [x for turn in conversation.turns(body, "messages") for x in _messages(turn)]
    if system := _BILLING.sub("", conversation.text(body, "system", "text", default="")):
        messages.insert(0, {"role": "system", "content": system})
    options = [*given(body, stop_sequences="stop"), *_tools(body), *_thinking(body), *_output(body)]
    return Chat("messages", messages, options)


def count_tokens(service: Service, body: Fields) -> Json:
    return {"input_tokens": len(read_chat(body).prompt(service, body).tokens)}


def _messages(turn: Fields) -> Iterator[Json]:
    """A turn's tool results are messages of their own, and come before its text."""
    role = turn.one_of("role", tuple(_BLOCK_TYPES))
    content = turn.get("content", (str, list), REQUIRED)
    texts, thoughts, calls, results = [content] if isinstance(content, str) else [], [], [], []
    for block in () if texts else turn.each("content"):
        match block.one_of("type", _BLOCK_TYPES[role]):
            case "text":
                texts.append(block.get("text", str, REQUIRED))
            case "thinking":
                thoughts.append(block.get("thinking", str, REQUIRED))
            case "tool_use":
                id, name = block.get("id", str, REQUIRED), block.get("name", str, REQUIRED)
                calls.append(conversation.call(id, name, block.get("input", dict, {})))
            case "tool_result":
                text = conversation.text(block, "content", "text", default="")
                results.append(conversation.result(block.get("tool_use_id", str, REQUIRED), text))
    yield from results
    if texts or not results:
        details = {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
        yield {"role": role, "content": "\n".join(texts)} | {k: x for k, x in details.items() if x}


def _tools(body: Fields) -> Iterator[Given]:
    functions = conversation.tools_of_type(body, "custom")
    if tools := conversation.tools(functions, "input_schema"):
        yield Given("tools", "tools", tools)
    if "tool_choice" not in body.values:
        return
    choice = body.inner("tool_choice")
    kind = choice.one_of("type", (*_TOOL_CHOICES, "tool"))
    wanted = conversation.named_tool(choice) if kind == "tool" else _TOOL_CHOICES[kind]
    yield Given("tool_choice", "tool_choice", wanted)
    if (single := choice.get("disable_parallel_tool_use", bool)) is not None:
        yield Given("tool_choice", "parallel_tool_calls", not single)


def _thinking(body: Fields) -> Iterator[Given]:
    if "thinking" in body.values:
        thinking = body.inner("thinking")
        kind = thinking.one_of("type", ("enabled", "adaptive", "between_tools", "disabled"))
        yield Given("thinking", "enable_thinking", kind != "disabled")
        yield from given(thinking, budget_tokens="reasoning_budget")


def _output(body: Fields) -> Iterator[Given]:
    config = body.inner("output_config", {})
    yield from given(config, effort="reasoning_effort")
    for fields, key in (config, "format"), (body, "output_format"):  # the second is the older
        if key in fields.values:
            wanted = fields.inner(key)
            wanted.one_of("type", ("json_schema",))
            yield Given(wanted.path, "json_schema", wanted.get("schema", dict, REQUIRED))


class MessageAnswer(BlockAnswer):
    def __init__(self, service: Service, body: Fields) -> None:
        super().__init__(service, body, read_chat(body))
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            **self.provenance(),
        }

    def reply(self) -> Json:
        content = list(map(_spelled, self.blocks))
        return self._head | {"content": content, **self._ending(), "usage": self._usage()}

    def opening_events(self) -> Iterator[Json]:
        usage = self._usage() | {"output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": self._head | empty}

    def block_events(self, stage: Stage, block: Block) -> Iterator[Json]:
        def event(kind: str, **details: Json) -> Json:
            return {"type": f"content_block_{kind}", "index": block.index, **details}

        if stage == Stage.OPENED:
            yield event("start", content_block=_spelled(block))
        elif stage == Stage.GREW:
            kind, key = _DELTAS[block.kind]
            yield event("delta", delta={"type": kind, key: block.pieces[-1]})
        else:
            if block.kind == "reasoning":
                yield event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
            yield event("stop")

    def closing_events(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _ending(self) -> Json:
        output = self.outputs[0]
        if output.finish_reason == "length":
            asked = len(output.chunks) == output.request.options.max_tokens
            reason = "max_tokens" if asked else "model_context_window_exceeded"
        elif output.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if output.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": output.stop_string}

    def _usage(self) -> Json:
        """Here `input_tokens` leaves out those that were cached."""
        output = self.outputs[0]
        return {
            "input_tokens": len(output.request.tokens) - output.cached,
            "cache_read_input_tokens": output.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(output.chunks),
        }


def _spelled(block: Block) -> Json:
    if block.kind == "reasoning":
        signature = _SIGNATURE if block.pieces else ""  # a stream sends it last
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block)}


def _input(block: Block) -> Json:
    """It has to be an object, so a call that was cut short has none."""
    most = sys.float_info.max  # 1e999 would be read as infinity, which JSON cannot spell
    try:
        return json.loads(block.text, parse_float=lambda x: max(-most, min(float(x), most)))
    except ValueError:
        return {}
