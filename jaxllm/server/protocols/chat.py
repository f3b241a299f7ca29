"""POST /v1/chat/completions"""

import secrets
from collections.abc import Iterator
from typing import Any

from jaxllm.engine.results import Chunk
from jaxllm.options import GRAMMAR_KINDS, MAX_ALTERNATIVES
from jaxllm.server.fields import Fields
from jaxllm.server.options import Given
from jaxllm.server.protocols import logprobs
from jaxllm.server.protocols.messages import read_messages, read_tools, template_variables
from jaxllm.server.protocols.openai import OpenAIAnswer, output_format
from jaxllm.server.refusal import blaming
from jaxllm.server.replies import Json
from jaxllm.server.service import Service
from jaxllm.server.worker import Update
from jaxllm.text.grammar import Grammar
from jaxllm.text.tool_calls import CallReader, Piece
from jaxllm.text.tool_prompts import ToolTemplate


class ChatAnswer(OpenAIAnswer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: Fields) -> None:
        super().__init__(service, body)
        body.refuse_any("functions", "audio")
        self._scored = body.get("logprobs", bool, False)
        alternatives = body.whole("top_logprobs", 0, MAX_ALTERNATIVES, 0)
        if alternatives and not self._scored:
            body.refuse("top_logprobs", "needs logprobs to be true")
        extra = [Given("top_logprobs", "top_logprobs", alternatives), *output_format(body)]

        messages, tools = read_messages(body), read_tools(body)
        variables = template_variables(body, service.tokenizer)
        with blaming("messages"):
            template = ToolTemplate.of(service.inputs.template)
            prompt = template.encode(messages, tools.offered, **variables)
        if tools.allowed:
            if len(extra) > 1 or any(body.values.get(kind) for kind in GRAMMAR_KINDS):
                body.refuse("tools", "cannot be used together with response_format or a grammar")
            # A model that never learned tools tends to repeat its call for as long as it may.
            parallel = template.is_native if tools.parallel is None else tools.parallel
            source = template.syntax.grammar(tools.allowed, tools.required, parallel)
            with blaming("tools"):
                extra.append(Given("tools", "grammar", Grammar("tool_calls", source)))
        self.requests = service.requests(body, [prompt], "messages", extra=extra)
        syntax = template.syntax if tools.allowed else None
        self._readers = [CallReader(syntax) for _ in self.requests]
        self._begun: set[int] = set()

    def choice(self, index: int) -> Json:
        output, reader = self.outputs[index], self._readers[index]
        pieces = [x for chunk in output.chunks for x in reader.push(chunk.text)]
        content, calls = _gather([*pieces, *reader.flush()])
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if calls:
            whole = [{name: x for name, x in call.items() if name != "index"} for call in calls]
            message |= {"content": content or None, "tool_calls": whole}
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(output.chunks),
            "finish_reason": self._finish_reason(index),
        }

    def events(self, update: Update) -> Iterator[Json]:
        index, reader = update.choice, self._readers[update.choice]

        def event(delta: Json, scores: Json | None = None, reason: str | None = None) -> Json:
            choice = {"index": index, "delta": delta, "logprobs": scores, "finish_reason": reason}
            return self.event(choice)

        if index not in self._begun:
            self._begun.add(index)
            yield event({"role": "assistant", "content": ""})
        for chunk in update.chunks:
            delta, scores = _delta(reader.push(chunk.text)), self._logprobs([chunk])
            if delta or (scores and scores["content"]):
                yield event(delta, scores)
        if update.finished:
            if delta := _delta(reader.flush()):
                yield event(delta)
            yield event({}, reason=self._finish_reason(index))

    def _logprobs(self, chunks: list[Chunk]) -> Json | None:
        if not self._scored:
            return None
        tokenizer = self.service.tokenizer
        shown = (chunk for chunk in chunks if chunk.token not in tokenizer.end_tokens)
        return {"content": [logprobs.entry(tokenizer, chunk) for chunk in shown], "refusal": None}

    def _finish_reason(self, index: int) -> str | None:
        reason = self.outputs[index].finish_reason
        return "tool_calls" if reason == "stop" and self._readers[index].made_calls else reason


def _delta(pieces: list[Piece]) -> Json:
    content, calls = _gather(pieces)
    return {name: x for name, x in (("content", content), ("tool_calls", calls)) if x}


def _gather(pieces: list[Piece]) -> tuple[str, list[Json]]:
    """The text, and each call with as much of its arguments as these pieces hold."""
    calls: dict[int, dict[str, Any]] = {}
    for call, name, text in pieces:
        if call is not None:
            entry = calls.setdefault(call, {"index": call, "function": {"arguments": ""}})
            entry["function"]["arguments"] += text
            if name:
                entry["function"]["name"] = name
                # Nine letters and digits: Mistral's templates accept no other id back.
                entry |= {"id": secrets.token_hex(5)[:9], "type": "function"}
    return "".join(piece.text for piece in pieces if piece.call is None), list(calls.values())
