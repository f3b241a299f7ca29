"""A prompt that cannot fit is refused from its size."""

from dataclasses import replace

import pytest

from jaxllm.engine import prompts
from jaxllm.errors import PromptTooLong
from jaxllm.text import tokenizer

HUGE = "The farmer counted his sheep twice, and found 17 gone. " * 72_000  # 4 MB
REFUSAL = r"the prompt is too long: it has at least \d+ tokens, more than the context of "


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that reaches the tokenizer."""
    lengths, encoded = [0], tokenizer._encoded
    monkeypatch.setattr(tokenizer, "_encoded", lambda *x: lengths.append(len(x[1])) or encoded(*x))
    return lengths


def test_no_call_of_the_library_tokenizes_it(llm, tokenized):
    for call in (
        lambda: llm.generate(HUGE),
        lambda: llm.generate(HUGE, chat=True),
        lambda: llm.stream([{"role": "user", "content": HUGE}]),
        lambda: llm.chat().send(HUGE, context_shift=False),
        lambda: llm.score([(HUGE, "a")]),
        lambda: llm.score([("a", HUGE)]),
        lambda: llm.embed([HUGE]),
    ):
        with pytest.raises(PromptTooLong, match=REFUSAL + "64"):
            call()
    assert max(tokenized) < 1000


@pytest.mark.parametrize("second", ["assistant", "user"])
@pytest.mark.parametrize(("pairs", "length"), [(200, 100), (2000, 0)])
def test_many_short_messages_are_not_even_checked(llm, monkeypatch, second, pairs, length):
    turns = [{"role": role, "content": HUGE[:length]} for role in ("user", second) * pairs]
    monkeypatch.setattr("jaxllm.text.chat.checked_messages", None)
    with pytest.raises(PromptTooLong, match=REFUSAL):
        llm.generate(turns)


@pytest.mark.sweep
def test_a_conversation_of_any_length_can_be_encoded(llm):
    assert len(llm.encode_chat("1 " * 2**18)) > 2**18


def test_what_a_template_leaves_out_does_not_count(llm):
    source = "{% for m in messages %}{{ m.content.split('</think>')[-1] | trim }}{% endfor %}"
    inputs = replace(llm.engine.inputs, chat_template=source)
    texts = {"assistant": HUGE[:20_000] + "</think>a", "user": "b" + "\n" * 20_000}
    turns = [{"role": role, "content": text} for role, text in texts.items()]
    assert llm.tokenizer.decode(prompts.encode(inputs, turns)).strip() == "ab"


def test_a_context_shift_takes_any_length(llm):
    settings = {"context_shift": True}
    [request] = prompts.for_prompt(llm.engine.inputs, HUGE[:20_000], settings)
    assert list(request.tokens) == llm.tokenizer.encode(HUGE[:20_000])


@pytest.mark.sweep
def test_a_large_context_refuses_it_too_and_takes_what_just_fits(smollm, tokenized):
    inputs = replace(smollm.engine.inputs, context=2**18)
    with pytest.raises(PromptTooLong, match=REFUSAL + str(2**18)):
        prompts.for_prompt(inputs, HUGE, {"chat": True})
    assert max(tokenized) < 1000

    text = "hello world " * 5000
    inputs.context = len(inputs.tokenizer.encode(text))
    assert len(prompts.for_prompt(inputs, text, {})[0].tokens) == inputs.context
