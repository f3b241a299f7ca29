"""The scheduling rules, with no model: a step draws its sequence's length as a token."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxllm.engine.request import Request
from jaxllm.engine.results import Chunk
from jaxllm.engine.scheduler.edits import POS, TOKEN, WINDOW_CELL, SwapOut
from jaxllm.engine.scheduler.idle import IdleRows
from jaxllm.engine.scheduler.lookahead import Lookahead, Speculation
from jaxllm.engine.scheduler.plan import Outcome, Result
from jaxllm.engine.scheduler.reuse import Reuse
from jaxllm.engine.scheduler.scheduler import Scheduler
from jaxllm.engine.scheduler.shifts import ContextPolicy, ContextShift, SelfExtend
from jaxllm.engine.scheduler.table import Table
from jaxllm.engine.scheduler.window import Window
from jaxllm.engine.sequence import Sequence
from jaxllm.kv.snapshot import Snapshot
from jaxllm.options import Options

NO_TEXT = SimpleNamespace(push=lambda *_: "", stopped=None)


def scheduler(slots=4, cells=64, batch_size=16, context=64, window=None, **more):
    table = Table(8, context, cells, window_cells=cells if window else 0, **more)
    return Scheduler(Reuse(IdleRows(table), window), slots, batch_size, 64, Lookahead(0, 8))


def submit(s, tokens, policy=None):
    tokens, policy = tuple(tokens), policy or ContextPolicy(s.table.context)
    request = Request(
        tokens=tokens,
        options=Options(seed=0),
        policy=policy,
        end_tokens=frozenset(),
        limit=10**6,
        reusable=min(len(tokens) - 1, policy.room(0, 0)),
        prompt_length=len(tokens),
        grammar_start=len(tokens),
    )
    s.waiting.append(Sequence(request, NO_TEXT, "fingerprint"))
    return s.waiting[-1]


def step(s):
    plan = s.plan()
    assert plan.scheduled
    for each in plan.scheduled if s.reuse.window else ():
        assert s.table.held(each.sequence.row)[s.reuse.window.first(each.past.shape[1]) :].all()
    outcomes = [
        Outcome([Chunk("", len(each.sequence.tokens), 0.0)] * each.draws, [], [], None)
        for each in plan.scheduled
    ]
    snapshots = {
        x.row: Snapshot((), *x.entries[[POS, TOKEN]], x.prefix, x.entries[WINDOW_CELL] >= 0, {})
        for x in plan.edits
        if isinstance(x, SwapOut)
    }
    assert not s.commit(plan, Result(outcomes, snapshots))
    return {each.sequence: len(each.tokens) for each in plan.scheduled}


def drain(s, length):
    """Runs everything to that length, and returns each row's end and the tokens evaluated."""
    rows, evaluated = {}, 0
    while s.running or s.waiting:
        evaluated += sum(step(s).values())
        for sequence in [q for q in s.running if len(q.tokens) > length]:
            rows[sequence] = s.table.tokens(sequence.row).tolist()
            s.finish(sequence, "length", None)
    return rows, evaluated


def test_a_long_prompt_is_cut_into_chunks_beside_the_decodes():
    s = scheduler()
    short = submit(s, [1, 2])
    step(s)
    long = submit(s, range(100, 140))
    assert [step(s) for _ in range(3)] == [{short: 1, long: n} for n in (15, 15, 10)]


@pytest.mark.parametrize("layers", [{}, {"recurrent": True}, {"window": Window(20, 16)}])
def test_prompts_that_arrive_together_evaluate_their_common_prefix_once(layers):
    s = scheduler(cells=1200, context=1200, batch_size=256, **layers)
    sequences = [submit(s, [*range(1000), 5000 + i, 7]) for i in range(32)]
    rows, evaluated = drain(s, 1002)
    assert evaluated == 1000 + 32 * 2
    assert [rows[q] for q in sequences] == [q.tokens[:-1] for q in sequences]


@pytest.mark.parametrize(("batch_size", "first"), [(64, [0, 3]), (21, [0])])
def test_those_behind_a_request_that_awaits_a_prefix_fill_the_step_but_leave_it_a_slot(
    batch_size, first
):
    s = scheduler(slots=5, cells=256, batch_size=batch_size)
    sequences = [submit(s, [text] * 20 + [i]) for i, text in enumerate([7, 7, 7, 8, 8, 9])]
    step(s)
    assert s.running == [sequences[i] for i in first]
    step(s)
    assert sequences[1].output.cached == sequences[2].output.cached == 20
    assert sequences[5] in s.waiting


def test_finished_rows_are_reused_until_the_least_recently_used_is_evicted():
    s = scheduler()

    def cached(first):
        sequence = submit(s, range(first, first + 20))
        drain(s, 20)
        return sequence.output.cached

    assert [cached(x) for x in (100, 200, 300, 100, 400, 100, 300, 200)] == [
        0,
        0,
        0,
        19,
        0,
        19,
        19,
        0,
    ]


def test_a_full_pool_preempts_the_youngest_and_loses_nothing():
    s = scheduler()
    sequences = [submit(s, range(100 * i, 100 * i + 5)) for i in range(6)]
    rows, evaluated = drain(s, 60)
    assert s.preemptions > 0 and evaluated == 6 * 60
    assert list(rows.items()) == [(q, q.tokens[:-1]) for q in sequences]


@pytest.mark.parametrize("discard", [7, 15, 30])
def test_rolling_keeps_the_prefix_and_leaves_no_gap(discard):
    s = scheduler()
    sequence = submit(s, range(100), ContextShift(64, 4, discard))
    for _ in range(200):
        step(s)
        row, length = s.table.tokens(sequence.row).tolist(), s.table.lengths[sequence.row]
        assert row == [0, 1, 2, 3, *range(sequence.evaluated - length + 4, sequence.evaluated)]
        assert s.table.positions(sequence.row).tolist() == list(range(length))
        assert s.table.free == 64 - length


@given(st.integers(1, 150), st.integers(1, 150), st.integers(1, 150), st.integers(1, 200))
def test_a_shift_finds_every_cell_that_it_brings_back_into_the_window(size, keep, discard, reused):
    s = scheduler(cells=200, context=200, batch_size=37, window=Window(size, 64))
    submit(s, range(reused))
    drain(s, reused)
    submit(s, range(600), ContextShift(200, keep, min(discard + 10, 200 - keep)))
    drain(s, 600)  # each step checks its window


def test_a_recurrent_state_evaluates_afresh_what_a_shift_keeps():
    s = scheduler(recurrent=True)
    sequence = submit(s, range(100), ContextShift(64, 20, 22))
    rows, evaluated = drain(s, 100)
    assert rows[sequence] == [*range(20), *range(64, 100)] and evaluated == 100 + 2 * 22


def test_a_long_prompt_leaves_snapshots_at_a_spacing():
    s = scheduler(cells=4096, context=4096, batch_size=256, recurrent=True)
    submit(s, range(4000))
    drain(s, 4000)
    other = submit(s, [*range(3000), 0])
    drain(s, 3001)
    assert other.output.cached == 2048


def test_self_extend_groups_each_full_width():
    s = scheduler()
    sequence = submit(s, range(30), SelfExtend(64, 4, 12))
    while sequence.evaluated < 30:
        step(s)
    expected = [index // 4 for index in range(24)] + list(range(6, 12))
    assert s.table.positions(sequence.row).tolist() == expected


def test_a_grouped_row_lends_only_its_true_prefix():
    s = scheduler()
    submit(s, range(20), SelfExtend(64, 4, 12))
    step(s), step(s)
    second = submit(s, range(5))
    step(s)
    assert second.output.cached == 1 and s.table.tokens(second.row).tolist() == [0, 1, 2, 3, 4]


def test_drafts_grow_while_they_hit_and_nearly_stop_when_they_miss():
    good, poor, drafted = Speculation(), Speculation(), 0
    for _ in range(500):
        if length := good.length(0.5, 16):
            good.record(length, length)
        if length := poor.length(0.5, 16):
            poor.record(length, 0)
            drafted += length
    assert good.length(0.5, 16) >= 8 and 2 <= drafted <= 8


@pytest.mark.parametrize(("served", "rounds"), [(True, [1, 2, 4, 5]), (False, [15] * 4)])
def test_bursts_start_short_when_a_client_may_ask_again(served, rounds):
    s = scheduler(cells=256, context=256)
    sequences = submit(s, [1, 2]), submit(s, [3, 4])
    for sequence in sequences:
        sequence.request = replace(sequence.request, interactive=served)
    step(s)
    s.finish(sequences[0], "stop", None)
    s.lookahead.burst = 5
    assert [s.plan().rounds for _ in rounds] == rounds
