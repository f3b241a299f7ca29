"""Real clients and agent frameworks, at their default settings, against scripted replies.

Each client is a function that holds a conversation: it offers a tool, runs the call, and returns
the last reply, as text or as the `wanted` type.
"""

import asyncio
import functools
import json
import os
import re

import pydantic
import pytest

from tests.scripted import scripted
from tests.server.conftest import CONTEXT, calling, thinking
from tests.test_docs import examples

pytestmark = pytest.mark.sweep

QUESTION = "How warm is Oslo?"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


class Report(pydantic.BaseModel):
    city: str
    degrees: int


def weather(city: str) -> str:
    """The temperature."""
    return f"9 degrees in {city}"


def openai_chat(question, stream, wanted):
    import openai

    chat, messages = openai.OpenAI().chat.completions, [{"role": "user", "content": question}]
    tool = {"name": "weather", "parameters": SCHEMA, "strict": True}
    request = {"model": "any", "tools": [{"type": "function", "function": tool}]}
    request |= {"response_format": wanted} if wanted else {}
    while True:
        if stream:
            with chat.stream(messages=messages, **request) as events:
                reply = events.get_final_completion()
        else:
            reply = (chat.parse if wanted else chat.create)(messages=messages, **request)
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.parsed if wanted else message.content
        [call] = message.tool_calls
        result = weather(**json.loads(call.function.arguments))
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]


def openai_responses(question, stream, wanted):
    import openai

    responses, items = openai.OpenAI().responses, [{"role": "user", "content": question}]
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}, {"type": "web_search"}]
    request = {"model": "any", "tools": tools} | ({"text_format": wanted} if wanted else {})
    while True:
        if stream:
            with responses.stream(input=items, **request) as events:
                reply = events.get_final_response()
        else:
            reply = (responses.parse if wanted else responses.create)(input=items, **request)
        if (call := reply.output[-1]).type != "function_call":
            return reply.output_parsed if wanted else reply.output_text
        result = weather(**json.loads(call.arguments))
        items += reply.output
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})


def anthropic_messages(question, stream, wanted):
    import anthropic

    api, messages = anthropic.Anthropic().messages, [{"role": "user", "content": question}]
    request = {"model": "any", "max_tokens": 200}
    request["tools"] = [{"name": "weather", "input_schema": SCHEMA}]
    request |= {"output_format": wanted} if wanted else {}
    while True:
        if stream:
            with api.stream(messages=messages, **request) as events:
                reply = events.get_final_message()
        else:
            reply = (api.parse if wanted else api.create)(messages=messages, **request)
        last = reply.content[-1]
        if reply.stop_reason != "tool_use":
            return reply.parsed_output if wanted else last.text
        result = {"type": "tool_result", "tool_use_id": last.id, "content": weather(**last.input)}
        messages.append({"role": "assistant", "content": reply.content})
        messages.append({"role": "user", "content": [result]})


def pydantic_ai(model, question, stream, wanted):
    from pydantic_ai import Agent

    agent = Agent(model, tools=[weather], output_type=wanted or str)

    async def run():
        if not stream:
            return (await agent.run(question)).output
        async with agent.run_stream(question) as result:
            return await result.get_output()

    return asyncio.get_event_loop().run_until_complete(run())


def langchain(question, stream, wanted, **settings):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="any", **settings)
    agent = create_agent(model, tools=[weather], response_format=wanted)
    request = {"messages": [{"role": "user", "content": question}]}
    if stream:
        *_, (_, state) = agent.stream(request, stream_mode=["messages", "values"])
    else:
        state = agent.invoke(request)
    return state["structured_response"] if wanted else state["messages"][-1].text


def agents_sdk(question, stream, wanted):
    from agents import Agent, Runner, function_tool

    agent = Agent("Forecaster", model="any", tools=[function_tool(weather)], output_type=wanted)

    async def run():
        if not stream:
            return (await Runner.run(agent, question)).final_output
        result = Runner.run_streamed(agent, question)
        assert "raw_response_event" in [event.type async for event in result.stream_events()]
        return result.final_output

    return asyncio.get_event_loop().run_until_complete(run())


# Each client, and the tool through which it takes a structured reply, if it does so.
CLIENTS = {
    "openai chat": (openai_chat, None),
    "openai responses": (openai_responses, None),
    "anthropic": (anthropic_messages, None),
    "pydantic-ai": (functools.partial(pydantic_ai, "openai:any"), "final_result"),
    "pydantic-ai chat": (functools.partial(pydantic_ai, "openai-chat:any"), "final_result"),
    "pydantic-ai anthropic": (functools.partial(pydantic_ai, "anthropic:any"), "final_result"),
    "langchain": (langchain, "Report"),
    "langchain responses": (functools.partial(langchain, use_responses_api=True), "Report"),
    "agents": (agents_sdk, None),
}


@pytest.fixture(scope="module")
def loop():
    """Frameworks keep their connections from one run to the next, and so need one loop."""
    with asyncio.Runner() as runner:
        yield runner.get_loop()


@pytest.fixture(autouse=True)
def environment(thinker, loop, monkeypatch, tmp_path):
    asyncio.set_event_loop(loop)
    for name in filter(re.compile("OPENAI|ANTHROPIC|LANG(CHAIN|SMITH)").match, list(os.environ)):
        monkeypatch.delenv(name)
    settings = {
        "OPENAI_BASE_URL": f"{thinker.url}/v1",
        "ANTHROPIC_BASE_URL": thinker.url,
        "OPENAI_API_KEY": thinker.key,
        "ANTHROPIC_API_KEY": thinker.key,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
        "no_proxy": "*",
        "XDG_DATA_HOME": str(tmp_path),
        "XDG_CACHE_HOME": str(tmp_path),
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("wanted", [None, Report], ids=["text", "structured"])
@pytest.mark.parametrize("name", CLIENTS)
def test_a_conversation_with_a_tool(thinker, submitted, name, wanted, stream):
    (converse, output_tool), report = CLIENTS[name], Report(city="Oslo", degrees=9)
    structured = calling(output_tool, **dict(report)) if output_tool else json.dumps(dict(report))
    call = thinking("Look it up.") + calling("weather", city="Oslo")
    with scripted(thinker.llm, call, thinking("Now say.") + (structured if wanted else "Mild.")):
        assert converse(QUESTION, stream, wanted) == (report if wanted else "Mild.")

    first, second = submitted
    assert first.job.stream == second.job.stream == stream
    assert bool(second.request.options.grammar) == bool(wanted and not output_tool)
    assert "9 degrees in Oslo" in second.prompt
    # LangChain's chat client drops thoughts. The others' turns come back as they were written.
    assert (calling("weather", city="Oslo") if name == "langchain" else call) in second.prompt


def test_langchains_structured_output(thinker):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="any").with_structured_output(Report)
    with scripted(thinker.llm, *[thinking("Easy.") + '{"city": "Oslo", "degrees": 9}'] * 2):
        whole, streamed = model.invoke(QUESTION), list(model.stream(QUESTION))[-1]
    assert whole == streamed == Report(city="Oslo", degrees=9)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", [x for x in CLIENTS if x.startswith(("pydantic", "langchain"))])
def test_frameworks_recognise_a_full_context(name, stream):
    from langchain_core.exceptions import ContextOverflowError
    from pydantic_ai.exceptions import ModelContextWindowExceededError

    with pytest.raises((ContextOverflowError, ModelContextWindowExceededError)):
        CLIENTS[name][0]("\x01" * CONTEXT, stream, None)


def test_the_examples_in_the_docs_run(thinker, submitted, monkeypatch, tmp_path):
    import inspect_ai
    from inspect_ai.dataset import Sample

    names = {"__name__": "docs"}
    with scripted(thinker.llm, "Mild.", "Mild.", *[calling("weather", city="Oslo"), "Mild."] * 3):
        exec(examples("docs/clients.md"), names)
    assert names["answers"] == ["Mild."] * 5

    monkeypatch.setenv("LOCAL_BASE_URL", f"{thinker.url}/v1")
    monkeypatch.setenv("LOCAL_API_KEY", thinker.key)
    task = inspect_ai.Task([Sample(QUESTION)], solver=names["generate_by_epoch"](), epochs=3)
    run = {"seed": 7, "max_tokens": 8, "log_dir": str(tmp_path), "display": "none"}
    [log] = inspect_ai.eval(task, model="openai-api/local/any", **run)
    assert len({sample.output.completion for sample in log.samples}) == 3
    options = [x.request.options for x in submitted[-3:]]
    assert {(x.seed, x.sample) for x in options} == {(7, 0), (7, 1), (7, 2)}
