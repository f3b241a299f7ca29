"""The grammar of a whole reply: a free thought, and then text, a response format or tool calls."""

import json

from jaxllm.errors import located
from jaxllm.text import markup, schema
from jaxllm.text.calls.lark import ANY, Lark, without
from jaxllm.text.calls.syntax import CallSyntax
from jaxllm.text.calls.values import PairGrammar
from jaxllm.text.grammar import Grammar, to_lark
from jaxllm.text.reply import ReplyFormat
from jaxllm.text.template import tokens_of
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.text.tools import Tool, enforced_schema


def reply_grammar(
    reply: ReplyFormat, given: Grammar | None, tokenizer: Tokenizer
) -> Grammar | None:
    """`given` is the request's own grammar, for the content. None if the reply is free."""
    if not (given or reply.spellings or reply.budget is not None):
        return None
    lark, thought = Lark(tokenizer.special_ids), reply.thought
    content = lark.rule(f"%lark {{\n{to_lark(given)}\n}}") if given else None
    if thought and reply.place in ("start", "thought"):
        thinking = f"{lark.ending_in(ANY, thought.close)} {_answer(lark, reply, content)}"
        if not given and not reply.required:  # The reply may then end in the thought, too.
            thinking = lark.rule(thinking, lark.terminal(without(ANY, inside=[thought.close])))
        if reply.place == "start":
            opening = f"\n{thought.open.strip()}"
            direct = _answer(lark, reply, content, opening)
            thinking = f"{lark.ending_in('', opening)} {thinking} | {direct}"
        start = thinking
    else:
        start = _answer(lark, reply, content)

    json_calls = not any(syntax.pairs for syntax in reply.spellings if reply.tools)
    is_json = reply.required or (given is not None and given.kind == "json_schema")
    source = {
        "lark": "\n".join([f"start: {start}", *lark.lines]),
        "controls": sorted(tokenizer.special_ids[x] for x in reply.controls),
        "is_json": is_json and json_calls,
        "may_call": bool(reply.tools),
        "place": reply.place,
        "marks": [markup.plain(x).strip() for x in thought[:2]] if thought else ["", ""],
        "budget": reply.budget,
        "closing": tokens_of(thought.close, tokenizer) if thought else [],
    }
    return Grammar("reply", json.dumps(source))


def _answer(lark: Lark, reply: ReplyFormat, content: str | None, *never_first: str) -> str:
    """What follows the thought, or stands in its place."""
    triggers = [x.trigger for x in reply.spellings if x.trigger]
    untagged = [x.lead + x.start for x in reply.spellings if not x.trigger]
    text = without(ANY, inside=triggers, first=[*untagged, *never_first])
    answers = reply.thought.answers if reply.thought and reply.place != "content" else ()
    header = lark.rule(*map(lark.fixed, answers)) if answers else ""

    alternatives = [] if reply.required else [f"{header} {content or lark.terminal(text)}"]
    for syntax in reply.spellings if reply.tools else ():
        opener = syntax.trigger or syntax.start.rstrip()
        rest = f"{lark.fixed(syntax.start[len(opener) :])} {_calls(lark, reply, syntax)}"
        alternatives.append(f"{lark.ending_in('', syntax.lead + opener)} {rest}")
        if syntax.trigger and not content and not reply.required:
            alternatives.append(f"{header} {lark.ending_in(text, opener)} {rest}")
    return lark.rule(*alternatives)


def _calls(lark: Lark, reply: ReplyFormat, syntax: CallSyntax) -> str:
    call = lark.rule(*(_call(lark, syntax, tool) for tool in reply.tools))
    several = reply.parallel and syntax.between is not None
    more = f"({lark.fixed(syntax.between or '')} {call})*" if several else ""
    end = syntax.end.rstrip()
    spaces = " ".join(f"{lark.fixed(character)}?" for character in syntax.end[len(end) :])
    return lark.rule(f"{call} {more} {lark.fixed(end)} {spaces}")


def _call(lark: Lark, syntax: CallSyntax, tool: Tool) -> str:
    name, strict = tool["function"]["name"], bool(tool["function"].get("strict"))
    prepared = enforced_schema(tool)
    if syntax.pairs:
        pairs = PairGrammar(lark, syntax.pairs, prepared, name, strict)
        with located(f"tool {name}"):
            return f"{lark.fixed(name)} {pairs.arguments(syntax.middle)}"
    return f"{lark.fixed(name + syntax.middle)} {lark.rule(schema.expression(prepared))}"
