"""From a conversation to its prompt, and to the format that the reply will have."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxllm.errors import InputError, concerning
from jaxllm.text import markup, reasoning
from jaxllm.text.calls.prompts import ToolPrompts, Turn
from jaxllm.text.least_prompt import LeastPrompt
from jaxllm.text.messages import checked_messages
from jaxllm.text.probes import CONTENT, NAMES, THOUGHT, USER, Prober, call
from jaxllm.text.repairs import repairs, with_one_system
from jaxllm.text.reply import Place, ReplyFormat
from jaxllm.text.template import ChatTemplate, Message, plain_data
from jaxllm.text.tools import Tool, choose

_NOT_VARIABLES = {"self", "messages", "tools", "add_generation_prompt", "range"}
_THINKING = reasoning.thinking(True)
_CUT = "\udc0f"  # Stands for the text to continue, which the template then cannot trim.


class ChatOptions(NamedTuple):
    """The options of a request that shape a chat. None leaves one to the template."""

    tools: list[Tool] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    reasoning_format: str | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class ChatFormat:
    """A chat template that takes thoughts, tools, calls and results, even if it knew none."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._probe = Prober(template)
        self._key = reasoning.find_key(self._probe)
        self.thought = reasoning.find_thought(self._probe, self._key)
        self._least = LeastPrompt(self._probe, self.thought)

    @functools.cached_property
    def tools(self) -> ToolPrompts:
        return ToolPrompts(self._probe, self.thought)

    def prompt(
        self,
        messages: Sequence[Message],
        options: ChatOptions,
        check_size: Callable[[str], None] = lambda text: None,
    ) -> tuple[str, ReplyFormat | None]:
        """The prompt as marked text, and the reply's format unless that is plain text."""
        with concerning("tool_choice"):
            choice = choose(options.tools or [], options.tool_choice)
        with concerning("chat_template_kwargs"):
            variables = self._variables(options)
        check_size(self._least.text(messages))  # before the work of checking and rendering them
        with concerning("messages"):
            turns = checked_messages(messages)
        goes_on = continues(turns[-1], options)
        tools, thinks = plain_data(options.tools or []), variables.get("enable_thinking")
        with concerning("messages"):
            if goes_on:
                text, place = self._continued(turns, tools, variables)
            else:
                opens = options.add_generation_prompt is not False
                text = self._render(turns, tools, variables, opens)
                place = self._place(text)

        budget = options.reasoning_budget
        if self.thought and thinks is False:
            if place == "thought":
                text, place = text + self.thought.close, "after"
            elif not self._heeds("enable_thinking", True, False):
                budget = 0
        if not tools and not self.thought:
            return text, None
        # A model that never learned tools tends to repeat its call for as long as it may.
        parallel = options.parallel_tool_calls
        parallel = bool(tools) and self.tools.is_native if parallel is None else parallel
        return text, ReplyFormat(
            thought=self.thought,
            place=place,
            budget=budget if self.thought and place in ("start", "thought") else None,
            splits_thought=options.reasoning_format != "none",
            spellings=self.tools.spellings if tools else (),
            tools=choice.allowed,
            required=choice.required,
            parallel=parallel and not choice.single,
        )

    def _variables(self, options: ChatOptions) -> dict[str, Any]:
        variables = plain_data(options.chat_template_kwargs or {})
        # A variable such as `bos_token` is trusted to hold a control token.
        for name in variables.keys() & {*_NOT_VARIABLES, *self.template.tokenizer.special_tokens}:
            raise InputError(f"chat_template_kwargs cannot set {name}")
        effort, thinks = options.reasoning_effort, options.enable_thinking
        if thinks is None:
            thinks = variables.get("enable_thinking", variables.get("thinking"))
        if thinks is None and (effort or options.reasoning_budget == 0):
            thinks = effort != "none" and options.reasoning_budget != 0
        if effort not in (None, "none"):
            variables["reasoning_effort"] = effort
            if not self._heeds("reasoning_effort", "low", "high"):
                _say_once(
                    "this model's template has no levels of reasoning_effort, so it only turns "
                    "thinking on; reasoning_budget limits a thought"
                    if self.thought
                    else "this model does not think, so reasoning_effort changes nothing"
                )
        return variables | reasoning.thinking(thinks) if isinstance(thinks, bool) else variables

    def _heeds(self, variable: str, *values: Any) -> bool:
        given = (reasoning.thinking(x is not False) | {variable: x} for x in values)
        return len({self._probe([USER], True, **variables) for variables in given}) > 1

    def _place(self, prompt: str) -> Place:
        """Where the end of a prompt leaves the reply."""
        if not (thought := self.thought):
            return "after"
        if prompt.rstrip().endswith(thought.open.strip()):
            return "thought"
        closed = prompt.rstrip().endswith(thought.close.strip()) and not thought.answers
        return "after" if closed else "start"

    def _continued(
        self, turns: list[Turn], tools: list[Tool], variables: dict[str, Any]
    ) -> tuple[str, Place]:
        *history, last = turns
        content, thought, closed = last["content"], last.get("reasoning_content"), False
        marks = self.thought if last["role"] == "assistant" else None
        if marks and thought is None:
            opening, closing = (markup.plain(x).strip() for x in marks[:2])
            if content.lstrip().startswith(opening):
                thought, mark, content = content.lstrip()[len(opening) :].partition(closing)
                thought, content = thought.lstrip("\n"), content.lstrip("\n")
                thought, closed = (thought.rstrip("\n"), True) if mark else (thought, False)
        if history and last["role"] == "assistant" and not content and thought is None:
            text = self._render(history, tools, variables, True)
            return text, self._place(text)
        if marks and history and thought is not None:
            text = self._render(history, tools, variables | _THINKING, True)
            if self._place(text) != "after":
                text += ("" if self._place(text) == "thought" else marks.open) + thought
                if not content and not closed:
                    return text, "thought"
                text += marks.close
            if not content:
                return text, "after"
            return text + "".join(marks.answers[:1]) + content, "content"
        text = self._render([*history, last | {"content": _CUT}], tools, variables, False)
        head, found, _ = text.rpartition(_CUT)
        if not found:
            raise InputError("the chat template leaves out the last message, so it cannot go on")
        closing = marks.close if marks and self._place(head) == "thought" else ""
        return head + closing + content, "content"

    def _render(
        self, turns: list[Turn], tools: list[Tool], variables: dict[str, Any], opens_turn: bool
    ) -> str:
        turns = [self._with_inline_thought(x, x is turns[-1] and not opens_turn) for x in turns]
        if any(x["role"] == "system" for x in turns[1:]) and self._loses_systems:
            turns = list(with_one_system(turns))
        uses_tools = tools or any("tool_calls" in x or x["role"] == "tool" for x in turns)

        def render(turns: list[Turn], tools: list[Tool]) -> str:
            inputs = self.tools.inputs(turns, tools) if uses_tools else {"messages": turns}
            inputs["messages"] = list(map(self._with_keyed_thought, inputs["messages"]))
            return self.template.marked(variables | inputs | {"add_generation_prompt": opens_turn})

        try:
            return render(turns, tools)
        except InputError:
            for mended in repairs(turns, tools):
                with contextlib.suppress(InputError):
                    return render(*mended)
            raise

    def _with_inline_thought(self, turn: Turn, is_last: bool) -> Turn:
        """A template with no key for a thought may keep it in the content, where it was written."""
        if "reasoning_content" not in turn or not self._keeps_inline("tool_calls" in turn, is_last):
            return turn
        return turn | {"content": self._inline(turn["reasoning_content"]) + turn["content"]}

    def _with_keyed_thought(self, turn: Turn) -> Turn:
        thought = turn.get("reasoning_content")
        if self._key and turn["content"] and "tool_calls" in turn and not self._speaks_before_calls:
            thought = "\n\n".join(filter(None, [thought, turn["content"]]))
            turn = turn | {"content": ""}
        return reasoning.with_thought(turn, self._key, thought) if self._key and thought else turn

    def _inline(self, thought: str) -> str:
        return self.thought.open + thought + self.thought.close if self.thought else ""

    def _keeps_inline(self, with_calls: bool, is_last: bool) -> bool:
        """Not if it drops the thought, or writes an empty one beside it."""
        if self._key or not self.thought:
            return False
        turn: Turn = {"role": "assistant", "content": self._inline(THOUGHT) + CONTENT}
        turn |= {"tool_calls": [call()]} if with_calls else {}
        turns = self.tools.inputs([USER, turn] + [USER] * (not is_last), [])["messages"]
        _, _, reply = self._probe(turns, **_THINKING).partition(USER["content"])
        return THOUGHT in reply and reply.count(self.thought.close.strip()) == 1

    @property
    def _loses_systems(self) -> bool:
        """Whether, of several system messages, it leaves some out without a word."""
        system, reply = {"role": "system", "content": CONTENT}, USER | {"role": "assistant"}
        text = self._probe([system, system, USER, reply, system, USER])
        return bool(text) and text.count(CONTENT) < 3

    @property
    def _speaks_before_calls(self) -> bool:
        """Harmony refuses content beside a thought and calls, and Gemma 4 ends its turn with it."""
        turn = {"role": "assistant", "content": CONTENT, "tool_calls": [call()]}
        text = self._probe([USER, reasoning.with_thought(turn, self._key or "", THOUGHT)])
        return bool(text) and CONTENT not in text.partition(NAMES[0])[2]


def continues(last: Turn, options: ChatOptions) -> bool:
    """Whether to go on with the last message: as in llama.cpp, unless vLLM's switches say."""
    asked, opens = options.continue_final_message, options.add_generation_prompt
    if asked is None:
        return opens is None and last["role"] == "assistant" and "tool_calls" not in last
    if asked and opens:
        raise InputError(
            "continue_final_message and add_generation_prompt cannot both be true",
            "continue_final_message",
        )
    if asked and "tool_calls" in last:
        raise InputError("a message with tool calls cannot be continued", "continue_final_message")
    return asked


@functools.cache
def _say_once(notice: str) -> None:
    logging.getLogger("jaxllm").warning(notice)
