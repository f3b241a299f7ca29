"""The scheduling rules, with no model: a step only lists its tokens in the cache."""

import numpy as np
import pytest

from jaxllm import kv
from jaxllm.engine.drafts import Speculation
from jaxllm.engine.pool import Pool
from jaxllm.engine.scheduler import Scheduler, Sequence
from jaxllm.engine.window import Grouped, Rolling, Window
from tests.support import append_tokens, bare_cache


def scheduler(slots=4, cells=64, batch_size=16, context=64):
    return Scheduler(Pool(bare_cache(8, context, cells)), slots, batch_size)


def submit(s, tokens, window=None):
    s.waiting.append(Sequence(list(tokens), window or Window(s.pool.cache.context)))
    return s.waiting[-1]


def step(s):
    """Each sequence that reaches its end draws its own length as a token."""
    plan = s.plan()
    tokens = [x for q, count in plan.items() for x in q.tokens[q.evaluated : q.evaluated + count]]
    rows = [q.row for q, count in plan.items() for _ in range(count)]
    s.pool.cache, status = append_tokens(s.pool.cache, tokens, rows)
    assert status == kv.Status.OK and tokens
    for sequence, count in plan.items():
        sequence.evaluated += count
        if not sequence.pending:
            sequence.tokens.append(len(sequence.tokens))
    return plan


def drain(s, length):
    """Runs everything to that length, and returns each row's end and the tokens evaluated."""
    rows, evaluated = {}, 0
    while s.running or s.waiting:
        evaluated += sum(step(s).values())
        for sequence in [q for q in s.running if len(q.tokens) > length]:
            rows[sequence] = s.pool.tokens(sequence.row)
            s.release(sequence)
    return rows, evaluated


def test_a_long_prompt_is_cut_into_chunks_beside_the_decodes():
    s = scheduler()
    short = submit(s, [1, 2])
    step(s)
    long = submit(s, range(100, 140))
    assert [step(s) for _ in range(3)] == [{short: 1, long: n} for n in (15, 15, 10)]


def test_prompts_that_arrive_together_evaluate_their_common_prefix_once():
    s = scheduler(cells=1200, context=1100, batch_size=256)
    sequences = [submit(s, [*range(1000), 5000 + i, 7]) for i in range(32)]
    rows, evaluated = drain(s, 1002)
    assert evaluated == 1000 + 32 * 2
    assert [rows[q] for q in sequences] == [q.tokens[:-1] for q in sequences]


def test_finished_rows_are_reused_until_the_least_recently_used_is_evicted():
    s = scheduler()

    def cached(first):
        sequence = submit(s, range(first, first + 20))
        drain(s, 20)
        return sequence.cached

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
    sequence = submit(s, range(100), Rolling(64, 4, discard))
    for _ in range(200):
        step(s)
        row, length = s.pool.tokens(sequence.row), s.pool.length(sequence.row)
        assert row == [0, 1, 2, 3, *range(sequence.evaluated - length + 4, sequence.evaluated)]
        assert np.asarray(s.pool.cache.pos)[sequence.row, :length].tolist() == list(range(length))
        assert s.pool.free == 64 - length


def test_self_extend_groups_each_full_width():
    s = scheduler()
    sequence = submit(s, range(30), Grouped(64, 4, 12))
    while sequence.evaluated < 30:
        step(s)
    expected = [index // 4 for index in range(24)] + list(range(6, 12))
    assert np.asarray(s.pool.cache.pos)[sequence.row, :30].tolist() == expected


def test_a_grouped_row_lends_only_its_true_prefix():
    s = scheduler()
    submit(s, range(20), Grouped(64, 4, 12))
    step(s), step(s)
    second = submit(s, range(5))
    step(s)
    assert second.cached == 1 and s.pool.tokens(second.row) == [0, 1, 2, 3, 4]


def test_drafts_grow_while_they_hit_and_nearly_stop_when_they_miss():
    good, poor, drafted = Speculation(), Speculation(), 0
    for _ in range(500):
        if length := good.length(0.5, 16):
            good.record(length, length)
        if length := poor.length(0.5, 16):
            poor.record(length, 0)
            drafted += length
    assert good.length(0.5, 16) >= 8 and 2 <= drafted <= 8
