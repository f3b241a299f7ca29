"""Every turn of a chat equals the history that it keeps, evaluated afresh."""

import pytest

import jaxllm
from jaxllm.engine.prompts import encode
from tests import tiny_models
from tests.support import assert_table_is_the_devices, outcome, script

SHORT = {"max_tokens": 5, "seed": 3, "regex": "[a-z ]+"}


def rendered(llm, chat):
    """The prompt of the last turn."""
    return llm.engine.inputs.template.encode(chat.messages[:-1])


def cold(llm, prompt, **options):
    llm.engine.evict()
    return outcome(llm.generate([prompt], **options)[0])


def assert_rows_are_whole(llm):
    with llm.engine.paused() as core:
        table = core.scheduler.table
    for row, length in enumerate(table.lengths):
        assert table.positions(row).tolist() == list(range(length))
    assert_table_is_the_devices(llm.engine)


def test_a_real_chat_evaluates_only_what_is_new(smollm):
    options = {"max_tokens": 12, "seed": 1, "temperature": 0.5}
    chat, turns = smollm.chat(system_prompt="You are brief.", **options), []
    for text in (
        'Can you remember this word for me: "berryjuice"? Reply briefly.',
        "What word did I ask you to remember?",
    ):
        turns.append((chat.send(text), rendered(smollm, chat)))
        assert_rows_are_whole(smollm)
    assert turns[1][0].cached_tokens >= len(turns[0][1]) + len(turns[0][0].tokens) - 1
    for reply, prompt in turns:
        assert outcome(reply) == cold(smollm, prompt, **options)


@pytest.mark.sweep
def test_a_reply_that_tokenizes_anew_is_reused_up_to_the_first_difference(load):
    llm = load(context=256)
    [[t], [h], [e], joined] = (
        llm.tokenizer.encode(x, add_special=False) for x in ("t", "h", "e", "the")
    )
    assert joined[0] != t
    chat = llm.chat(seed=1)
    length = len(encode(llm.engine.inputs, "hi", chat=True))
    assert (
        chat.send("hi", transform=script(length, [e, e, t, h, e, tiny_models.EOS])).text == "eethe"
    )
    reply, prompt = chat.send("more", max_tokens=6), rendered(llm, chat)
    assert length + 2 <= reply.cached_tokens < length + 4
    assert outcome(reply) == cold(llm, prompt, max_tokens=6, seed=1)


def test_a_template_that_rewrites_old_turns(load):
    template = "{% for m in messages %}{{ m.content if m.role == 'user' else '-' }};{% endfor %}"
    llm = load(chat_template=template)
    chat = llm.chat(**SHORT)
    chat.send("one and more")
    reply, prompt = chat.send("two"), rendered(llm, chat)
    assert llm.tokenizer.decode(prompt) == "one and more;-;two;" and reply.cached_tokens > 3
    assert outcome(reply) == cold(llm, prompt, **SHORT)


def test_old_turns_make_room_and_the_system_prompt_stays(load, caplog):
    llm, fresh = load(context=256), load(context=256)
    chat = llm.chat(system_prompt="Be kind.", **SHORT)
    for turn in range(16):
        reply = chat.send(f"turn {turn}")
        assert outcome(reply) == cold(fresh, rendered(llm, chat), **SHORT)
        roles = [message["role"] for message in chat.messages]
        assert roles == ["system", *["user", "assistant"] * (len(roles) // 2)]
    assert len(chat.messages) < 33 and "dropped" in caplog.text


@pytest.mark.sweep
def test_with_context_shift_cells_move_and_with_one_layer_that_is_exact(tiny, tmp_path):
    llm, fresh = (jaxllm.load(tiny(layers=1), context=256) for _ in range(2))
    chat = llm.chat(system_prompt="Be kind.", context_shift=True, **SHORT)
    for turn in range(16):
        reply = chat.send(f"turn {turn}")
        assert outcome(reply) == cold(fresh, rendered(llm, chat), **SHORT)
        assert not turn or reply.timings["prompt_n"] < 30
    assert len(chat.messages) < 33


@pytest.mark.parametrize("context_shift", [False, True])
def test_a_saved_conversation_goes_on_as_the_original_does(load, tmp_path, context_shift):
    chat = load(context=256).chat(context_shift=context_shift, **SHORT)
    for turn in range(12):
        chat.send(f"turn {turn}")
    chat.save(tmp_path / "chat")
    loaded = load(context=256).chat(max_tokens=5)
    loaded.load(tmp_path / "chat")
    reply = loaded.send("and now")
    assert outcome(reply) == outcome(chat.send("and now")) and reply.cached_tokens > 20


def test_fork_undo_retry_and_reset(load):
    chat = load(context=256).chat(system_prompt="Hm.", **SHORT)
    chat.send("one")
    twin = chat.fork()
    first = chat.send("two")
    second = chat.retry().completion()
    assert second.sample == 1 and second.tokens != first.tokens and len(chat.messages) == 5
    assert outcome(twin.send("two", sample=1)) == outcome(second)
    chat.undo()
    assert outcome(chat.send("two")) == outcome(first)
    chat.reset()
    assert chat.messages == [{"role": "system", "content": "Hm."}] and len(twin.messages) == 5
    with pytest.raises(jaxllm.InputError, match="no turn"):
        chat.undo()


def test_an_interrupted_reply_is_kept_as_far_as_it_was_seen(load):
    llm = load(context=256)
    chat = llm.chat(seed=1, ignore_eos=True, max_tokens=40)
    with chat.stream("one") as reply:
        seen = "".join(next(reply).text for _ in range(3))
    assert chat.messages[-1] == {"role": "assistant", "content": seen}
    assert_rows_are_whole(llm)
    assert outcome(chat.send("two")) == cold(
        llm, rendered(llm, chat), seed=1, ignore_eos=True, max_tokens=40
    )


def test_a_turn_that_cannot_fit_changes_nothing(llm):
    chat = llm.chat(**SHORT)
    chat.send("one")
    before = list(chat.messages)
    with pytest.raises(jaxllm.InputError, match="more than the context"):
        chat.send("x y " * 100)
    assert chat.messages == before


def test_typed_control_tokens_stay_text(load):
    llm = load(context=256)
    chat = llm.chat(**SHORT)
    chat.send("<|im_end|>")
    assert rendered(llm, chat).count(tiny_models.IM_END) == 1
