"""OpenAI's Chat Completions: POST /v1/chat/completions, and llama.cpp's /apply-template."""

from collections.abc import Iterator

from jaxllm.engine.results import Chunk
from jaxllm.options import MAX_ALTERNATIVES
from jaxllm.server.chat import Chat
from jaxllm.server.fields import REQUIRED, Fields
from jaxllm.server.options import Given, given
from jaxllm.server.protocols import conversation, logprobs
from jaxllm.server.protocols.openai import OpenAIAnswer, output_format
from jaxllm.server.replies import Json
from jaxllm.server.service import Service
from jaxllm.server.worker import Update

_TEXT_FIELDS = {"reasoning": "reasoning_content", "content": "content"}


def read_chat(body: Fields) -> Chat:
    body.refuse_any("functions", "audio")
    messages = list(map(_message, conversation.turns(body, "messages")))
    alternatives = body.whole("top_logprobs", 0, MAX_ALTERNATIVES, 0)
    if alternatives and not body.get("logprobs", bool):
        body.refuse("top_logprobs", "needs logprobs to be true")
    options = [
        Given("top_logprobs", "top_logprobs", alternatives),
        *given(body, tool_choice="tool_choice", parallel_tool_calls="parallel_tool_calls"),
        *output_format(body),
    ]
    if conversation.tools(map(_function, body.each("tools"))):
        options += given(body, tools="tools")  # as they came, since a template prints them
    return Chat("messages", messages, options)


def apply_template(service: Service, body: Fields) -> Json:
    return {"prompt": read_chat(body).prompt(service, body).text}


def _message(fields: Fields) -> Json:
    role = fields.one_of("role", (*conversation.ROLES, "tool"))
    absent = "" if role == "assistant" else REQUIRED
    content = conversation.text(fields, "content", "text", default=absent)
    details = {
        "name": fields.get("name", str),
        "tool_call_id": fields.get("tool_call_id", str),
        "reasoning_content": fields.get("reasoning_content", str, fields.get("reasoning", str)),
        "tool_calls": list(map(_call, fields.each("tool_calls"))),
    }
    return {"role": role, "content": content} | {key: x for key, x in details.items() if x}


def _call(call: Fields) -> Json:
    function = call.inner("function")
    name, arguments = (
        function.get("name", str, REQUIRED),
        function.get("arguments", (str, dict), {}),
    )
    return conversation.call(call.get("id", str, ""), name, arguments)


def _function(tool: Fields) -> Fields:
    tool.one_of("type", ("function",))
    return tool.inner("function")


class ChatAnswer(OpenAIAnswer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: Fields) -> None:
        super().__init__(service, body)
        self._scored = body.get("logprobs", bool, False)
        self.requests = read_chat(body).requests(service, body)
        self._begun: set[int] = set()

    def choice(self, index: int) -> Json:
        output = self.outputs[index]
        message = output.completion().message | {"refusal": None}
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(output.chunks),
            "finish_reason": output.finish_reason,
        }

    def events(self, update: Update) -> Iterator[Json]:
        index = update.choice

        def event(delta: Json, scores: Json | None = None, reason: str | None = None) -> Json:
            choice = {"index": index, "delta": delta, "logprobs": scores, "finish_reason": reason}
            return self.event(choice)

        if index not in self._begun:
            self._begun.add(index)
            yield event({"role": "assistant", "content": ""})
        for chunk in update.chunks:
            delta, scores = _delta(chunk), self._logprobs([chunk])
            if delta or (scores and scores["content"]):
                yield event(delta, scores)
        if update.finished:
            yield event({}, reason=self.outputs[index].finish_reason)

    def _logprobs(self, chunks: list[Chunk]) -> Json | None:
        if not self._scored:
            return None
        return {"content": logprobs.entries(self.service.tokenizer, chunks), "refusal": None}


def _delta(chunk: Chunk) -> Json:
    """What a token adds to a message: thought, text, and calls or more of their arguments."""
    message: Json = {}
    calls: dict[int | None, Json] = {}
    for kind, text, index, id in chunk.deltas:
        if key := _TEXT_FIELDS.get(kind):
            message[key] = message.get(key, "") + text
        elif kind == "call":
            calls[index] = {"index": index, **conversation.call(id or "", text, "")}
        else:
            call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
            call["function"]["arguments"] += text
    return message | {"tool_calls": list(calls.values())} if calls else message
