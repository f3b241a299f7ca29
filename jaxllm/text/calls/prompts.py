"""Tools, calls and results in a prompt: in the template's own words where it has any, else ours."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import xxhash

from jaxllm.text import markup
from jaxllm.text.calls import learning
from jaxllm.text.probes import CONTENT, IDS, NAMES, TOOLS, USER, Prober, call
from jaxllm.text.reasoning import Thought
from jaxllm.text.tools import Tool, without_nulls

Turn = dict[str, Any]

_VARIABLES = ("tools", "xml_tools")  # in which templates look for the tools
_SYSTEM_KEYS = ("tools", "functions")  # or in the system message, as JSON text
_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write its name and its arguments like this:
{example}
You will then be told its result. If no tool is needed, answer in plain text."""
_EXAMPLE = {"function": {"name": "NAME", "arguments": {"ARGUMENT": "VALUE"}}}


class ToolPrompts:
    """A template may list tools, render calls and render results. We do those that it does not."""

    def __init__(self, probe: Prober, thought: Thought | None) -> None:
        template = probe.template
        system = {"role": "system", "content": CONTENT}
        self._instructor = "system" if CONTENT in probe([system, USER]) else "user"
        prompts = {("variable", x): probe([USER], False, **{x: TOOLS}) for x in _VARIABLES}
        for key in _SYSTEM_KEYS:
            prompts["system", key] = probe([system | {key: json.dumps(TOOLS)}, USER])
        self._listing = next((way for way, text in prompts.items() if NAMES[0] in text), None)
        null = TOOLS[0] | {"function": TOOLS[0]["function"] | {"description": None}}
        # Those that do not list tools as JSON would print "None", or fail.
        self._lists_nulls = '"description": null' in probe([USER], tools=[null])

        rendered = learning.rendered_syntax(probe, thought)
        syntax = rendered[0] if rendered else None
        self._passing = rendered[1] if rendered else None
        calling = {"role": "assistant", "content": "", "tool_calls": [call()]}
        if not syntax and self._listing and NAMES[0] not in probe([USER, calling]):
            syntax = learning.signalled_syntax(template, prompts[self._listing])
        if not syntax:  # The template's list of tools would ask for calls that we cannot read.
            self._listing = None
        self.is_native = syntax is not None
        self.syntax = syntax or learning.marked(template, learning.GENERIC)
        self.spellings = learning.spellings(template, self.syntax)

        def result(role: str, id: str = IDS[0]) -> str:
            turn = self._calling(calling | {"tool_calls": [call() | {"id": id}]})
            answer = {"role": role, "content": CONTENT, "tool_call_id": id, "name": NAMES[0]}
            return probe([USER, turn, answer], tools=TOOLS)

        roles = ("tool", "environment") if self.is_native else ()
        self._result_role = next((role for role in roles if CONTENT in result(role)), None)
        self._needs_short_ids = self._result_role == "tool" and not result("tool", "call_1")

    def inputs(self, messages: list[Turn], tools: list[Tool]) -> dict[str, Any]:
        """The template's `messages`, and the variable that holds the tools."""
        turns: list[Turn] = []
        after_result = False
        if self._passing and self.syntax.between is None:
            messages = list(_one_call_at_a_time(messages))
        messages = list(_with_named_results(messages))
        for turn in map(_with_short_ids, messages) if self._needs_short_ids else messages:
            is_result = turn["role"] == "tool" and not self._result_role
            if is_result:
                turn = {"role": "user", "content": f"The tool's result: {turn['content']}"}
            elif turn["role"] == "tool":
                turn = turn | {"role": self._result_role}
            if after_result and turn["role"] == "user":  # Some templates insist on taking turns.
                turn = _adding(turns.pop(), turn["content"])
            turns.append(self._calling(turn) if "tool_calls" in turn else turn)
            after_result = is_result
        if not tools:
            return {"messages": turns}
        place, key = self._listing or ("", "")
        if place == "variable":
            return {"messages": turns, key: tools if self._lists_nulls else without_nulls(tools)}
        role = "system" if place else self._instructor
        first = turns.pop(0) if turns[0]["role"] == role else {"role": role, "content": ""}
        functions = [tool["function"] for tool in tools]
        if place:
            return {"messages": [first | {key: json.dumps(functions, ensure_ascii=False)}, *turns]}
        listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
        example = self.syntax.write([_EXAMPLE]).replace(markup.ID, "a1b2c3d4e")
        instructions = _INSTRUCTIONS.format(
            tools=listed, example=example.replace(markup.INDEX, "0")
        )
        return {"messages": [_adding(first, instructions), *turns]}

    def _calling(self, turn: Turn) -> Turn:
        if self.syntax.pairs:
            turn = turn | {"tool_calls": list(map(_with_keyed_arguments, turn["tool_calls"]))}
        if self._passing:
            return self._passing.turn(turn)
        rest = {key: value for key, value in turn.items() if key != "tool_calls"}
        return _adding(rest, self.syntax.write(turn["tool_calls"]), self.syntax.lead)


def _adding(turn: Turn, text: str, separator: str = "\n") -> Turn:
    return turn | {"content": separator.join(filter(None, [turn["content"], text]))}


def _one_call_at_a_time(messages: list[Turn]) -> Iterator[Turn]:
    """Each call as a turn of its own, with its result. A history may come from another model."""
    rest = deque(messages)
    while rest:
        turn = rest.popleft()
        if len(calls := turn.get("tool_calls", [])) < 2:
            yield turn
            continue
        ids = {str(call["id"]) for call in calls}
        results = defaultdict[str | None, deque[Turn]](deque)
        while rest and rest[0]["role"] == "tool":
            id = str(rest[0].get("tool_call_id"))
            results[id if id in ids else None].append(rest.popleft())
        for each in calls:
            yield turn | {"tool_calls": [each]}
            turn = {"role": "assistant", "content": ""}
            if answers := results[str(each["id"])] or results[None]:
                yield answers.popleft()
        for unmatched in results.values():
            yield from unmatched


def _with_keyed_arguments(call: Turn) -> Turn:
    """Pairs can spell only an object, and some clients send `null` or `[]` for no arguments."""
    if not isinstance(arguments := call["function"]["arguments"], dict):
        arguments = {"value": arguments} if arguments else {}
    return call | {"function": call["function"] | {"arguments": arguments}}


def _with_named_results(messages: list[Turn]) -> Iterator[Turn]:
    """A result whose id is that of no call answers the next one. Templates need its tool's name."""
    calls: list[Turn] = []
    answered = 0
    for turn in messages:
        if turn["role"] != "tool":
            calls, answered = turn.get("tool_calls", []), 0
        elif answered < len(calls):
            if all(call["id"] != turn.get("tool_call_id") for call in calls):
                turn = {"name": calls[answered]["function"]["name"]} | turn
            answered += 1
        yield turn


def _with_short_ids(turn: Turn) -> Turn:
    """Mistral's templates take nine letters and digits, and a history may come from elsewhere."""

    def short(id: Any) -> str:
        fits = isinstance(id, str) and re.fullmatch("[A-Za-z0-9]{9}", id)
        return id if fits else xxhash.xxh3_64_hexdigest(str(id).encode())[:9]

    if "tool_calls" in turn:
        return turn | {"tool_calls": [x | {"id": short(x["id"])} for x in turn["tool_calls"]]}
    if turn["role"] == "tool":
        return turn | {"tool_call_id": short(turn.get("tool_call_id", ""))}
    return turn
