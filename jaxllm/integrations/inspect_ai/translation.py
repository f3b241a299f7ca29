"""Inspect AI's settings and messages in the library's terms, and results in Inspect's."""

import json
from typing import TYPE_CHECKING, Any

from inspect_ai.model import (
    ChatMessage,
    ChatMessageAssistant,
    Content,
    ContentReasoning,
    ContentText,
    GenerateConfig,
    Logprob,
    Logprobs,
    TopLogprob,
)
from inspect_ai.model._call_tools import parse_tool_call
from inspect_ai.tool import ToolChoice, ToolFunction, ToolInfo

from jaxllm.errors import InputError

if TYPE_CHECKING:
    from jaxllm.engine.results import Completion, Score
    from jaxllm.text.tokenizer import Tokenizer

_SAME = (
    *("max_tokens", "temperature", "top_p", "top_k", "seed", "logit_bias", "top_logprobs"),
    *("frequency_penalty", "presence_penalty", "parallel_tool_calls", "reasoning_effort"),
)
_OPTIONS = {name: name for name in _SAME} | {
    "stop_seqs": "stop",
    "reasoning_tokens": "reasoning_budget",
}
_READ_ELSEWHERE = (
    *("num_choices", "logprobs", "prompt_logprobs", "response_schema", "extra_body"),
    # Inspect acts on these itself, or they change no result.
    *("system_message", "reasoning_history", "max_tool_output", "internal_tools"),
    *("max_retries", "timeout", "attempt_timeout", "stream_idle_timeout", "fail_on_refusal"),
    *("max_connections", "adaptive_connections", "cache", "cache_prompt"),
)


def options(config: GenerateConfig, tools: list[ToolInfo], choice: ToolChoice) -> dict[str, Any]:
    """`extra_body` holds any other options of `LLM.generate`."""
    given = {name: value for name, value in config if value is not None}
    for name in given.keys() - {*_OPTIONS, *_READ_ELSEWHERE}:
        if given[name]:
            raise InputError(f"the jaxllm provider does not support the setting {name}", name)
    for name in (config.extra_body or {}).keys() & {"n", "sample"}:
        raise InputError(f"extra_body cannot set {name}: use num_choices, epochs or seed", name)
    settings = {option: given[name] for name, option in _OPTIONS.items() if name in given}
    if config.frequency_penalty or config.presence_penalty:  # Inspect means OpenAI's
        settings |= {"penalize_generated_only": True, "repeat_last_n": -1}
    if config.response_schema:
        settings["json_schema"] = _schema(config.response_schema.json_schema)
    if tools:
        settings["tools"] = [
            _function(name=x.name, description=x.description, parameters=_schema(x.parameters))
            for x in tools
        ]
        if isinstance(choice, ToolFunction):
            settings["tool_choice"] = _function(name=choice.name)
        else:
            settings["tool_choice"] = "required" if choice == "any" else choice
    return settings | (config.extra_body or {})


def message(given: ChatMessage) -> dict[str, Any]:
    parts = [] if isinstance(given.content, str) else given.content
    if others := {part.type for part in parts} - {"text", "reasoning"}:
        raise InputError(f"jaxllm's models read text, and a message holds {min(others)} content")
    turn: dict[str, Any] = {"role": given.role, "content": given.text}
    if thoughts := [part.reasoning for part in parts if part.type == "reasoning"]:
        turn["reasoning_content"] = "\n".join(thoughts)
    if given.role == "assistant" and given.tool_calls:
        turn["tool_calls"] = [
            {"id": x.id} | _function(name=x.function, arguments=json.dumps(x.arguments))
            for x in given.tool_calls
        ]
    if given.role == "tool":
        turn |= {"tool_call_id": given.tool_call_id, "name": given.function}
        if given.error:
            turn["content"] = f"Error: {given.error.message}"
    return turn


def reply(out: "Completion", tools: list[ToolInfo], model: str) -> ChatMessageAssistant:
    content: str | list[Content] = out.content
    if out.reasoning is not None:
        content = [ContentReasoning(reasoning=out.reasoning), ContentText(text=out.content)]
    calls = [parse_tool_call(x.id, x.name, x.arguments, tools) for x in out.tool_calls or ()]
    return ChatMessageAssistant(
        content=content, tool_calls=calls or None, model=model, source="generate"
    )


def logprobs(tokenizer: "Tokenizer", result: "Completion | Score") -> Logprobs:
    def fields(token: int, logprob: float) -> dict[str, Any]:
        data = tokenizer.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    content = [Logprob(**fields(*x)) for x in zip(result.tokens, result.logprobs, strict=True)]
    for entry, top in zip(content, result.top_logprobs or (), strict=False):
        entry.top_logprobs = [TopLogprob(**fields(*x)) for x in top]
    return Logprobs(content=content)


def _function(**fields: Any) -> dict[str, Any]:
    return {"type": "function", "function": fields}


def _schema(schema: Any) -> dict[str, Any]:
    return schema.model_dump(mode="json", exclude_none=True)
