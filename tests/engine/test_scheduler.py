"""The scheduling rules, with no model: a step draws its sequence's length as a token."""

from types import SimpleNamespace

import numpy as np
import pytest

from jaxllm.engine.request import Request
from jaxllm.engine.results import Chunk
from jaxllm.engine.scheduler.lookahead import Lookahead, Speculation
from jaxllm.engine.scheduler.plan import Outcome, Result
from jaxllm.engine.scheduler.scheduler import Scheduler
from jaxllm.engine.scheduler.shifts import ContextPolicy, ContextShift, SelfExtend
from jaxllm.engine.scheduler.table import Table
from jaxllm.engine.sequence import Sequence
from jaxllm.kv.snapshot import Snapshot
from jaxllm.options import Options

NO_TEXT = SimpleNamespace(push=lambda token: "", stopped=None)


def scheduler(slots=4, cells=64, batch_size=16, context=64):
    return Scheduler(Table(8, context, cells), slots, batch_size, 64, Lookahead(0, 8))


def submit(s, tokens, policy=None):
    tokens, policy = tuple(tokens), policy or ContextPolicy(s.table.cells)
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
    assert 0 < sum(len(each.tokens) for each in plan.scheduled) <= s.table.free
    outcomes = [
        Outcome([Chunk("", len(each.sequence.tokens), 0.0)] * each.draws, [], [], None)
        for each in plan.scheduled
    ]
    snapshots = {
        row: Snapshot(None, np.arange(q.evaluated), np.array(q.tokens[: q.evaluated]), q.evaluated)
        for row, q in plan.preempted.items()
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


def test_prompts_that_arrive_together_evaluate_their_common_prefix_once():
    s = scheduler(cells=1200, context=1200, batch_size=256)
    sequences = [submit(s, [*range(1000), 5000 + i, 7]) for i in range(32)]
    rows, evaluated = drain(s, 1002)
    assert evaluated == 1000 + 32 * 2
    assert [rows[q] for q in sequences] == [q.tokens[:-1] for q in sequences]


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
