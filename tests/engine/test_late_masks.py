"""A grammar that is slow delays nobody else. Events stand in for its slowness."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxllm.engine.runner import masks
from jaxllm.options import Options
from jaxllm.text.grammar import Grammar, GrammarCompiler
from jaxllm.text.matcher import Matcher
from tests.support import outcome, set_burst

PLAIN = {"seed": 1, "max_tokens": 6, "ignore_eos": True}
DIGITS = {"seed": 2, "max_tokens": 6, "regex": "[0-9]{9}"}


@pytest.fixture
def permits(monkeypatch):
    """Each mask waits for one."""
    permits, mask = threading.Semaphore(0), Matcher.mask

    def slow(self):
        assert permits.acquire(timeout=60)
        return mask(self)

    monkeypatch.setattr(Matcher, "mask", slow)
    yield permits
    permits.release(1000)


@pytest.fixture
def engine(load):
    engine = load().engine
    set_burst(engine, 0)
    return engine


def submit(engine, options):
    return engine.submit([engine.inputs.request([4, 5, 6], Options.parse(options))])[0]


def test_a_late_mask_sits_steps_out_and_changes_no_bit(engine, alone, permits):
    slow = submit(engine, DIGITS)
    for made in range(3):
        plain = submit(engine, PLAIN)
        for _ in range(1 + PLAIN["max_tokens"]):  # The first evaluates the prompt that they share.
            engine.step()
        assert outcome(plain.completion()) == outcome(alone([4, 5, 6], **PLAIN))
        assert len(slow.chunks) == made
        permits.release()
        while len(slow.chunks) == made:
            engine.step()
    permits.release(1000)
    assert outcome(engine.wait(slow).completion()) == outcome(alone([4, 5, 6], **DIGITS))


def test_alone_it_sleeps_until_a_request_or_its_mask_comes(engine, permits, monkeypatch):
    monkeypatch.setattr(masks, "LONGEST_SLEEP", None)
    slow, steps, step = submit(engine, DIGITS), [], engine.step
    monkeypatch.setattr(engine, "step", lambda: (steps.append(None), step()))
    with ThreadPoolExecutor(1) as thread:
        done = thread.submit(engine.wait, slow)
        while not steps:
            threading.Event().wait(0.001)
        with engine.submitted([]):  # This needs the lock that the sleeping step holds.
            permits.release(1000)
        assert len(done.result(60).chunks) == 6
    assert len(steps) <= 3 * 6


@pytest.mark.sweep
def test_a_draft_is_cut_where_its_masks_come_late(load, alone, permits, monkeypatch):
    engine = load(draft_ngram=True, draft_min=2).engine
    options = DIGITS | {"regex": "1{40}", "max_tokens": 24}
    slow = submit(engine, options)
    for made in range(6):  # One mask a step is too few for a whole draft.
        while len(slow.chunks) == made:
            permits.release()
            engine.step()
    monkeypatch.setattr(masks, "CHEAP", 60)
    permits.release(1000)
    assert outcome(engine.wait(slow).completion()) == outcome(alone([4, 5, 6], **options))
    assert slow.accepted > 0


def test_the_hosts_of_one_job_all_wait(load, permits, monkeypatch):
    engine = load().engine
    with monkeypatch.context() as patch:
        patch.setattr("jax.process_count", lambda: 2)
        waiting = masks.Masks(engine.inputs.grammars)
    with engine.paused() as core:
        core.runner.masks = waiting
    slow = submit(engine, DIGITS)
    submit(engine, PLAIN)
    threading.Timer(4 * masks.LONGEST_SLEEP, permits.release).start()
    engine.step()
    assert len(slow.chunks) == 1


@pytest.mark.sweep
def test_llguidance_lets_other_threads_run(smollm):
    """With no forced switches, this thread runs only while the other has released the GIL."""
    compiler = GrammarCompiler(smollm.tokenizer, smollm.tokenizer.vocab_size)
    grammar = Grammar.gbnf('root ::= item+\nitem ::= [a-z ]+ | "(" root ")"')
    matcher, twin = compiler.matcher(grammar), compiler.matcher(grammar)
    *tokens, last = smollm.tokenizer.encode("the quick brown fox jumps over it " * 4)
    for token in tokens:
        matcher.accept(token)
    rules = "".join(f'r{n} ::= "a" r{n + 1} | "b"\n' for n in range(3000))
    long = Grammar.gbnf(f'root ::= r0\n{rules}r3000 ::= "c" | "(" root ")"')

    def runs_beside(function, *arguments):
        thread = threading.Thread(target=function, args=arguments)
        thread.start()
        return thread.is_alive(), thread

    usual = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        for calls in (
            [(compiler.matcher, long)],
            [(matcher.mask,), (twin.accept, last)],  # The two share a lexer.
            [(matcher.accept, last)],
        ):
            ran, threads = zip(*(runs_beside(*call) for call in calls), strict=True)
            for thread in threads:
                thread.join()
            assert all(ran)
    finally:
        sys.setswitchinterval(usual)
