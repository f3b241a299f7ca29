"""Random traffic through the scheduler, against a mock device that notices any wrong read."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from jaxllm.engine.capacity import Capacity
from jaxllm.engine.request import Request
from jaxllm.engine.results import Chunk
from jaxllm.engine.scheduler import edits
from jaxllm.engine.scheduler.edits import CELL, POS, TOKEN, WINDOW_CELL
from jaxllm.engine.scheduler.idle import IdleRows
from jaxllm.engine.scheduler.lookahead import DraftLimits, Lookahead
from jaxllm.engine.scheduler.plan import Outcome, Result
from jaxllm.engine.scheduler.reuse import Reuse
from jaxllm.engine.scheduler.scheduler import Scheduler
from jaxllm.engine.scheduler.shifts import ContextPolicy, ContextShift
from jaxllm.engine.scheduler.table import Table
from jaxllm.engine.scheduler.window import Window
from jaxllm.engine.sequence import Sequence
from jaxllm.kv.snapshot import Snapshot
from jaxllm.options import Options
from tests.tiers import tiered

CONTEXT, END = 200, 0
NO_TEXT = SimpleNamespace(push=lambda *_: "", flush=lambda: "", stopped=None)


class Device:
    """A cell holds its token, and a recurrent state the tuple of all that it has taken in."""

    def __init__(self, table, window):
        self.table, self.window = table, window
        self.rows = np.zeros((table.rows, 4, CONTEXT), int)
        self.pools = {line: np.full(pool.size, -1) for line, pool in enumerate(table.pools, CELL)}
        self.states = [None] * table.rows

    def apply(self, changes):
        snapshots = {}
        for edit in changes:
            match edit:
                case edits.Write(row, entries):
                    self.rows[row][:, entries[0]] = entries
                case edits.Fork(row, source):
                    self.states[row] = self.states[source]
                case edits.Grow(size):
                    self.pools[WINDOW_CELL] = np.resize(self.pools[WINDOW_CELL], size)
                case edits.SwapOut(row, entries, prefix, states):
                    pools = {line: pool[entries[line]] for line, pool in self.pools.items()}
                    states = {length: self.states[each] for length, each in states.items()}
                    held = entries[WINDOW_CELL] >= 0
                    snapshots[row] = Snapshot(pools, *entries[[POS, TOKEN]], prefix, held, states)
                case edits.SwapIn(row, entries, saved):
                    for line, pool in self.pools.items():
                        taken = entries[line] >= 0
                        pool[entries[line][taken]] = saved.pools[line][taken]
                    self.states[row] = saved.states.get(len(saved.tokens))
        return snapshots

    def evaluate(self, scheduled, ahead):
        sequence, row, start = scheduled.sequence, scheduled.sequence.row, scheduled.past.shape[1]
        keep, end = getattr(sequence.request.policy, "keep", 0), start + len(scheduled.tokens)
        text = sequence.tokens[:keep] + sequence.tokens[keep + sequence.evaluated - start :]
        assert scheduled.tokens == text[start:end]
        text = text[:end] + ahead
        entries = scheduled.entries[:, : len(text) - start]
        self.rows[row][:, entries[0]] = entries
        assert self.rows[row, POS, : len(text)].tolist() == list(range(len(text)))
        for line, pool in self.pools.items():
            pool[entries[line]] = text[start:]
            first = self.window.first(start) if line == WINDOW_CELL else 0
            assert pool[self.rows[row, line, first : len(text)]].tolist() == text[first:]
        assert not (self.table.recurrent and start) or self.states[row] == text[:start]
        self.states[row] = text


def random_scheduler(rng, recurrent, window):
    slots, cells = rng.choice([1, 2, 5]), rng.choice([CONTEXT, 250, 900])
    capacity = Capacity(CONTEXT, slots, cells, rng.choice([3, 16, 256]), rng.choice([0, 8]))
    heads = [SimpleNamespace(kv_heads=1, head_dim=1)] * 2
    config = SimpleNamespace(cell_heads=heads, cell_windows=[None, 1])
    window_cells, *larger = capacity.window_cells(config, window)
    table = Table(capacity.rows, CONTEXT, cells, rng.choice([1, 16]), window_cells, recurrent)
    lookahead = Lookahead(rng.choice([0, 16]), 8, rng.choice([None, DraftLimits(3, 8, 0.0)]))
    reuse = Reuse(IdleRows(table, larger), window)
    return Scheduler(reuse, slots, capacity.batch_size, 64, lookahead)


def random_request(rng, texts):
    keep = rng.choice([0, 4, 120])
    shifts = ContextShift(CONTEXT, keep, rng.randint(20, CONTEXT - keep))
    policy = rng.choice([ContextPolicy(CONTEXT), shifts])
    tokens = rng.choice(texts)[: rng.choice([0, 1, 90, 150, 300])]
    tokens += rng.choices(range(30), k=rng.choice([1, 1, 20, 150]))
    tokens = tokens if policy is shifts else tokens[:CONTEXT]
    limit = rng.choice([0, 5, 120])
    return Request(
        tokens=tuple(tokens),
        options=Options(seed=0, stop=rng.choice([(), ("stop",)])),
        policy=policy,
        end_tokens=frozenset([END]),
        limit=limit if policy is shifts else min(limit, CONTEXT + 1 - len(tokens)),
        reusable=min(len(tokens) - 1, CONTEXT),
        save_end=rng.random() < 0.1,
        hold_back=rng.random() < 0.1,
        prompt_length=len(tokens),
        grammar_start=len(tokens),
    )


def random_outcome(rng, scheduled, plan, bursts):
    rounds = plan.rounds if bursts else 1
    drawn = rng.choices(range(80), k=scheduled.draws * (scheduled.draft + rounds))
    ahead = drawn[:-1]
    if scheduled.draft and (right := rng.randint(0, len(ahead))) < len(ahead):
        ahead[right], drawn = 99, drawn[: right + 1]
    return Outcome([Chunk("", token, 0.0) for token in drawn], [], ahead, None)


def run_traffic(seed, recurrent, sliding):
    rng = random.Random(seed)
    window = Window(rng.choice([1, 20, 70]), rng.choice([16, 64])) if sliding else None
    s = random_scheduler(rng, recurrent, window)
    device, texts, to_come = Device(s.table, window), [[]], 12
    while to_come or s.running or s.waiting:
        while to_come and (rng.random() < 0.2 or not (s.running or s.waiting)):
            s.waiting.append(Sequence(random_request(rng, texts), NO_TEXT, "fingerprint"))
            texts.append(s.waiting[-1].tokens)
            to_come -= 1
        plan = s.plan()
        assert plan.scheduled
        snapshots, outcomes = device.apply(plan.edits), []
        for index, each in enumerate(plan.scheduled):
            outcomes.append(random_outcome(rng, each, plan, index < plan.bursting))
            device.evaluate(each, outcomes[-1].ahead)
        for sequence, ending in s.commit(plan, Result(outcomes, snapshots)).items():
            s.finish(sequence, *ending)
        if (live := [*s.running, *s.waiting]) and rng.random() < 0.005:
            s.finish(rng.choice(live), "cancelled", None)
    for row in s.idle.rows:
        s.table.truncate(row, 0)
    assert all(pool.free == pool.size for pool in s.table.pools)


@pytest.mark.parametrize("seeds", tiered([range(3), range(3, 30)], [range(3)]))
@pytest.mark.parametrize("sliding", [False, True])
@pytest.mark.parametrize("recurrent", [False, True])
def test_every_step_finds_the_cells_and_the_state_of_its_own_text(recurrent, sliding, seeds):
    for seed in seeds:
        run_traffic(seed, recurrent, sliding)
