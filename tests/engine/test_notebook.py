"""What someone meets at a prompt: reprs, help, progress, interrupts and advice."""

import inspect
import pydoc
import signal

import jax
import pytest

import jaxllm.cli
from jaxllm import InputError, sampling
from jaxllm.options import OPTIONS
from tests.support import outcome, random_tokens, set_burst

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}{{ m.content }}{% endfor %}"
SETTINGS = {"seed": 1, "ignore_eos": True}


def test_reprs_are_short(load):
    llm = load(chat_template=TEMPLATE)
    [out] = llm.generate([5] * 20, max_tokens=40, **SETTINGS)
    params, cache = llm.sampler_params(top_k=3), llm.model.new_cache()
    things = [
        *(llm, llm.model, llm.model.config, llm.tokenizer, cache, params, sampling.init(params, 0)),
        *(out, *llm.score([([5], out.tokens)]), llm.stream([5] * 60), llm.astream([5])),
        llm.chat([{"role": "user", "content": "word " * 1000}]),
        llm.model.final_norm,
        jax.tree.map(jax.numpy.shape, llm.model),
    ]
    for thing in things:
        assert repr(thing).startswith(f"{type(thing).__name__}(") and len(repr(thing)) < 500
    assert "tokens=int32[1, 64]" in repr(cache) and "finish_reason='length'" in repr(out)
    assert repr(sampling.SamplerParams(top_k=3)) == "SamplerParams(top_k=3)"


def test_help_shows_every_option(llm):
    for method in llm.generate, llm.stream, llm.agenerate, llm.astream, llm.chat:
        assert OPTIONS.keys() <= inspect.signature(method).parameters.keys()
    text = pydoc.render_doc(llm.generate, renderer=pydoc.plaintext)
    assert "top_k=0" in text and "n=1" in text and f"min_p: {OPTIONS['min_p'].help}" in text
    assert "--" not in text


@pytest.mark.sweep
def test_tab_completion_offers_the_options(llm):
    import jedi

    found = jedi.Interpreter("llm.generate('Hi', top_", [{"llm": llm}]).complete()
    assert {"top_k=", "top_p=", "top_logprobs="} <= {x.name for x in found}


def test_a_bar_is_shown_only_where_it_is_wanted(llm, capsys):
    llm.generate([[5], [6]], max_tokens=3, **SETTINGS)
    assert not capsys.readouterr().err
    llm.generate([[5], [6]], max_tokens=3, progress=True, **SETTINGS)
    assert "2/2" in (bar := capsys.readouterr().err) and "6 tokens" in bar


@pytest.mark.sweep
def test_embedding_shows_a_bar_and_keeps_what_an_interrupt_leaves(llm, capsys, monkeypatch):
    texts = [[5 + n] for n in range(llm.engine.stats().slots + 1)]  # The last waits for a slot.
    whole = llm.embed(texts, progress=True)
    assert f"{len(texts)}/{len(texts)}" in capsys.readouterr().err
    step = llm.engine.step
    monkeypatch.setattr(llm.engine, "step", lambda: [step(), signal.raise_signal(signal.SIGINT)])
    with pytest.raises(KeyboardInterrupt):
        llm.embed(texts)
    *done, last = llm.interrupted
    assert (whole[:-1] == done).all() and last is None


def test_an_interrupted_call_keeps_its_results_in_order(load, alone, monkeypatch):
    llm, limits, steps = load(), [50, 2, 50, 3], []
    set_burst(llm.engine, 0)
    step = llm.engine.step

    def interrupted_step():
        steps.append(step())
        if len(steps) == 5:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(llm.engine, "step", interrupted_step)
    prompts = [{"prompt": random_tokens(4, n), "max_tokens": x} for n, x in enumerate(limits)]
    with pytest.raises(KeyboardInterrupt) as caught:
        llm.generate(prompts, **SETTINGS)
    assert "2 of 4" in caught.value.__notes__[0]
    assert [x.finish_reason for x in llm.interrupted] == ["cancelled", "length"] * 2
    for prompt, kept in zip(prompts, llm.interrupted, strict=True):
        whole = alone(prompt["prompt"], max_tokens=min(prompt["max_tokens"], 5), **SETTINGS)
        assert outcome(kept)[:2] == outcome(whole)[:2]
    assert not llm.engine.stats().running
    with pytest.raises(KeyboardInterrupt):
        llm.generate(signal.raise_signal(signal.SIGINT) for _ in prompts)
    assert llm.interrupted == []


def test_a_list_of_messages_is_one_prompt(load):
    llm, options = load(chat_template=TEMPLATE), SETTINGS | {"max_tokens": 3}
    chat = [{"role": "system", "content": "Hm"}, {"role": "user", "content": "Hi"}]
    ids = llm.encode_chat(chat)
    assert [x.prompt_ids for x in llm.generate(chat, **options)] == [ids]
    assert [x.prompt_ids for x in llm.generate([chat, {"prompt": chat}], **options)] == [ids] * 2
    assert len(llm.generate([{"prompt": "a"}, {"prompt": "b"}], **options)) == 2
    with pytest.raises(InputError, match="a list of messages"):
        llm.generate(chat[1])
    assert llm.stream(chat, **options).completion().prompt_ids == ids
    ours, theirs = llm.score([(chat, "Hello"), (ids, "Hello")])
    assert (ours.prompt_tokens, ours.logprobs) == (len(ids), theirs.logprobs)


def test_errors_name_the_remedy_in_the_callers_terms(llm, tiny, capsys):
    for prompts in [5] * 65, [[5], [5] * 65]:
        with pytest.raises(InputError, match=r"prompt is too long.* context=") as caught:
            llm.generate(prompts)
        assert "--" not in str(caught.value)
    with pytest.raises(InputError, match="context="):
        llm.score([([5] * 65, [5])])
    assert jaxllm.cli.run(["generate", "-m", str(tiny()), "-c", "64", "-p", "~" * 64])
    error = capsys.readouterr().err.splitlines()[-1]
    assert "--ctx-size" in error and "=" not in error
