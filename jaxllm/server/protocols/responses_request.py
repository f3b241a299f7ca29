"""Reading a request of OpenAI's Responses. Nothing is stored, so it brings its whole history."""

from collections.abc import Iterator

from jaxllm.server.chat import Chat
from jaxllm.server.fields import REQUIRED, Fields
from jaxllm.server.options import Given, given
from jaxllm.server.protocols import conversation
from jaxllm.server.protocols.openai import output_format
from jaxllm.server.replies import Json

UNENCRYPTED = "plain:"  # begins our own `encrypted_content`, which is all that some clients keep
_TEXT = ("input_text", "output_text", "text")
_STATELESS = "needs stored responses, and this server keeps none; send the whole conversation"


def read_chat(body: Fields) -> Chat:
    for key in "previous_response_id", "conversation", "prompt", "background":
        if body.get(key, object):
            body.refuse(key, _STATELESS)
    options = [
        *given(body, max_output_tokens="max_tokens", top_logprobs="top_logprobs"),
        *given(body.inner("reasoning", {}), effort="reasoning_effort"),
        *output_format(body.inner("text", {}), "format"),
        *_tools(body),
    ]
    return Chat("input", _messages(body), options)


def _messages(body: Fields) -> list[Json]:
    messages: list[Json] = []
    if isinstance(text := body.get("input", (str, list), REQUIRED), str):
        messages.append({"role": "user", "content": text})
    else:
        for item in conversation.turns(body, "input"):
            _add(messages, item)
    if instructions := body.get("instructions", str):
        # Many templates take one system message alone.
        if messages and messages[0]["role"] in ("system", "developer"):
            instructions += "\n\n" + messages.pop(0)["content"]
        messages.insert(0, {"role": "system", "content": instructions})
    return [{"content": ""} | message for message in messages]


def _add(messages: list[Json], item: Fields) -> None:
    def reply(lacking: str = "") -> Json:
        """A thought, a text and calls are an item each, but one turn of the model's."""
        if not messages or messages[-1]["role"] != "assistant" or lacking in messages[-1]:
            messages.append({"role": "assistant"})
        return messages[-1]

    match item.get("type", str, "message"):
        case "message":
            role = item.one_of("role", conversation.ROLES)
            text = conversation.text(item, "content", *_TEXT)
            if role == "assistant":
                reply("content")["content"] = text
            else:
                messages.append({"role": role, "content": text})
        case "reasoning":
            if thought := _thought(item):
                reply("reasoning_content")["reasoning_content"] = thought
        case "function_call":
            id, name = item.get("call_id", str, REQUIRED), item.get("name", str, REQUIRED)
            call = conversation.call(id, name, item.get("arguments", str, REQUIRED))
            reply().setdefault("tool_calls", []).append(call)
        case "function_call_output":
            text = conversation.text(item, "output", *_TEXT)
            messages.append(conversation.result(item.get("call_id", str, REQUIRED), text))
        case "item_reference" | "compaction":
            item.refuse("type", _STATELESS)
        case other:  # the use of a tool that was skipped
            item.all()
            item.pass_over(f"input of the type {other!r:.80}")


def _thought(item: Fields) -> str:
    """Clients send back whichever form of it they kept."""
    content = conversation.text(item, "content", "reasoning_text", "text", default="")
    summary = conversation.text(item, "summary", "summary_text", default="")
    _, _, carried = item.get("encrypted_content", str, "").partition(UNENCRYPTED)
    return content or carried or summary


def _tools(body: Fields) -> Iterator[Given]:
    if tools := conversation.tools(conversation.tools_of_type(body, "function")):
        yield Given("tools", "tools", tools)
    yield from given(body, parallel_tool_calls="parallel_tool_calls")
    if isinstance(body.get("tool_choice", (str, dict)), dict):
        yield Given("tool_choice", "tool_choice", _choice(body.inner("tool_choice")))
    else:
        yield from given(body, tool_choice="tool_choice")


def _choice(choice: Fields) -> Json:
    if choice.one_of("type", ("function", "allowed_tools")) == "function":
        return conversation.named_tool(choice)
    tools = list(map(conversation.named_tool, conversation.tools_of_type(choice, "function")))
    mode = choice.one_of("mode", ("auto", "required"), "auto")
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
