"""`await` and `async for`."""

import asyncio
import threading

import pytest

from jaxllm import InputError, JaxllmError
from tests.support import outcome, random_tokens, set_burst

OPTIONS = {"seed": 1, "ignore_eos": True, "max_tokens": 12}
ENDLESS = OPTIONS | {"max_tokens": None, "context_shift": True}
PROMPTS = [random_tokens(4, seed) for seed in range(12)]


@pytest.fixture
def llm(load):
    llm = load()
    set_burst(llm.engine, 0)
    return llm


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 300))


async def until(condition):
    while not await asyncio.to_thread(condition):
        await asyncio.sleep(0.001)


def gate(llm, monkeypatch):
    """Holds the engine, with its lock, in its first step. Records how many each step ran."""
    entered, opened, step, sizes = threading.Event(), threading.Event(), llm.engine.step, []

    def held_step():
        entered.set()
        assert opened.wait(300)
        step()
        sizes.append(llm.engine.stats().running)

    monkeypatch.setattr(llm.engine, "step", held_step)
    return entered, opened, sizes


def test_tasks_are_batched_and_the_loop_runs_during_a_step(llm, alone, monkeypatch):
    entered, opened, sizes = gate(llm, monkeypatch)

    async def streamed(prompt):
        stream = llm.astream(prompt, **OPTIONS)
        tokens = [chunk.token async for chunk in stream]
        out = await stream.completion()
        assert out.tokens == tokens
        return [out]

    async def main():
        calls = [llm.agenerate(x, **OPTIONS) for x in PROMPTS[:10]] + [*map(streamed, PROMPTS[10:])]
        tasks = asyncio.gather(*calls)
        await until(entered.is_set)
        await asyncio.sleep(0.05)
        opened.set()
        return await tasks, await llm.ascore([PROMPTS[:2]])

    results, [score] = run(main())
    assert [outcome(out) for [out] in results] == [outcome(alone(x, **OPTIONS)) for x in PROMPTS]
    assert max(sizes) == 8 and score.logprobs == llm.score([PROMPTS[:2]])[0].logprobs


@pytest.mark.parametrize("how", ["generate", "stream"])
def test_cancelling_a_task_cancels_its_request_alone(llm, alone, monkeypatch, how):
    entered, opened, _ = gate(llm, monkeypatch)

    async def main():
        if how == "generate":
            doomed = asyncio.create_task(llm.agenerate(PROMPTS[0], **ENDLESS))
        else:
            doomed = asyncio.create_task(llm.astream(PROMPTS[0], **ENDLESS).completion())
        await until(entered.is_set)
        other = asyncio.create_task(llm.agenerate(PROMPTS[1], **OPTIONS))
        doomed.cancel()
        with pytest.raises(asyncio.CancelledError):
            await doomed
        opened.set()
        [out] = await other
        await until(lambda: llm.engine.stats().running + llm.engine.stats().waiting == 0)
        return out

    assert outcome(run(main())) == outcome(alone(PROMPTS[1], **OPTIONS))


def test_a_stream_that_is_closed_or_dropped_is_cancelled(llm):
    async def main():
        async with llm.astream(PROMPTS[0], **ENDLESS) as stream:
            first = await anext(stream)
        out = await stream.completion()
        assert (out.tokens, out.finish_reason) == ([first.token], "cancelled")
        async for _ in llm.stream(PROMPTS[0], **ENDLESS):
            break
        await until(lambda: not llm.engine.stats().running)

    run(main())


def test_errors_reach_the_task(llm, monkeypatch):
    with pytest.raises(InputError, match="top_kay"):
        run(llm.agenerate(PROMPTS[0], top_kay=1))
    with llm.engine.paused() as core:
        monkeypatch.setattr(core.runner, "run", lambda plan: 1 / 0)

    async def main():
        calls = (llm.agenerate(x, **OPTIONS) for x in PROMPTS[:2])
        return await asyncio.gather(*calls, return_exceptions=True)

    assert any(isinstance(x, JaxllmError | ZeroDivisionError) for x in run(main()))
    assert len(run(llm.agenerate(PROMPTS[0], **OPTIONS))[0].tokens) == 12


def test_a_cancelled_turn_is_in_the_history_before_the_task_ends(load, monkeypatch):
    llm = load(chat_template="{% for m in messages %}{{ m.content }}{% endfor %}")
    set_burst(llm.engine, 0)
    chat, (entered, opened, _) = llm.chat(**OPTIONS), gate(llm, monkeypatch)

    async def main():
        turn = asyncio.create_task(chat.asend("Hi"))
        await until(entered.is_set)
        turn.cancel()
        asyncio.get_running_loop().call_later(0.05, opened.set)
        with pytest.raises(asyncio.CancelledError):
            await turn
        return [message["role"] for message in chat.messages]

    assert run(main()) == ["user", "assistant"]


def test_a_conversation_and_a_prompt_cache_can_be_awaited(load, tmp_path):
    llm = load(chat_template="{% for m in messages %}{{ m.content }}{% endfor %}")
    chat, twin = llm.chat(**OPTIONS), llm.chat(**OPTIONS)
    assert outcome(run(chat.asend("Hi"))) == outcome(twin.send("Hi"))
    assert chat.messages == twin.messages
    [out] = run(llm.agenerate(PROMPTS[0], prompt_cache=tmp_path / "cache", **OPTIONS))
    assert len(out.tokens) == 12 and (tmp_path / "cache").exists()
