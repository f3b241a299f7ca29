"""The cache's operations beside a plain model of their rules, and their effect on logits."""

import collections

import jax
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import jaxllm
from jaxllm import kv
from tests.equality import assert_equal
from tests.support import append_tokens, bare_cache, random_tokens
from tests.tiers import tiered

ROWS, CONTEXT, CELLS = 3, 12, 22
remove, keep, shift, divide, copy = map(jax.jit, (kv.remove, kv.keep, kv.shift, kv.divide, kv.copy))
one = st.integers(0, ROWS - 1)
one_or_all = st.integers(-1, ROWS - 1)
position = st.integers(-1, 14)

# `seen` is the row, as (token, position) pairs, that the token attended to when it was written.
Entry = collections.namedtuple("Entry", "token pos seen")


class Rules(RuleBasedStateMachine):
    """Each token is new, so it names its cell."""

    def __init__(self):
        super().__init__()
        self.cache = bare_cache(ROWS, CONTEXT, CELLS, page_size=4)
        self.rows = [[] for _ in range(ROWS)]
        self.cell_of = {}

    def change(self, seq, start, end, inside, outside=lambda pos: pos):
        for index, row in enumerate(self.rows):
            chosen = [seq in (index, -1) and within(x.pos, start, end) for x in row]
            moved = (
                x._replace(pos=(inside if c else outside)(x.pos))
                for x, c in zip(row, chosen, strict=True)
            )
            self.rows[index] = [x for x in moved if x.pos >= 0]

    @rule(seqs=st.lists(one, min_size=1, max_size=8))
    def append(self, seqs):
        tokens = list(range(len(self.cell_of), len(self.cell_of) + len(seqs)))
        fits = all(len(row) + seqs.count(index) <= CONTEXT for index, row in enumerate(self.rows))
        fits &= len({x.token for row in self.rows for x in row}) + len(seqs) <= CELLS
        self.cache, status = append_tokens(self.cache, tokens, seqs)
        assert (status == kv.Status.OK) == fits
        for token, seq in zip(tokens, seqs, strict=True) if fits else ():
            row = self.rows[seq]
            pos = row[-1].pos + 1 if row else 0
            self.cell_of[token] = np.asarray(self.cache.cells)[seq, len(row)]
            row.append(Entry(token, pos, [*(x[:2] for x in row), (token, pos)]))

    @rule(seq=one_or_all, start=position, end=position)
    def removes(self, seq, start, end):
        self.cache = remove(self.cache, seq, start, end)
        self.change(seq, start, end, lambda pos: -1)

    @rule(seq=one_or_all, start=position, end=position)
    def keeps(self, seq, start, end):
        self.cache = keep(self.cache, seq, start, end)
        self.change(seq, start, end, lambda pos: pos, lambda pos: -1)

    @rule(seq=one_or_all, start=position, end=position, delta=st.integers(-5, 5))
    def shifts(self, seq, start, end, delta):
        self.cache = shift(self.cache, seq, start, end, delta)
        self.change(seq, start, end, lambda pos: pos + delta)

    @rule(seq=one_or_all, start=position, end=position, by=st.integers(1, 3))
    def divides(self, seq, start, end, by):
        self.cache = divide(self.cache, seq, start, end, by)
        self.change(seq, start, end, lambda pos: pos // by)

    @rule(source=one, taker=one_or_all, start=position, end=position)
    def copies(self, source, taker, start, end):
        self.cache = copy(self.cache, source, taker, start, end)
        shared = [x for x in self.rows[source] if within(x.pos, start, end)]
        for index, row in enumerate(self.rows):
            if taker in (index, -1) and index != source:
                after = [x for x in row if x.pos >= start and not within(x.pos, start, end)]
                self.rows[index] = ([x for x in row if x.pos < start] + shared + after)[:CONTEXT]

    @invariant()
    def agrees(self):
        cache = jax.device_get(self.cache)
        for seq, row in enumerate(self.rows):
            empty = [-1] * (CONTEXT - len(row))
            assert cache.tokens[seq].tolist() == [x.token for x in row] + empty
            assert cache.pos[seq].tolist() == [x.pos for x in row] + empty
            assert cache.cells[seq].tolist() == [self.cell_of[x.token] for x in row] + empty
            assert cache.prefix[seq] <= len(row)
            for index, entry in enumerate(row[: cache.prefix[seq]]):
                assert entry.seen == [(x.token, i) for i, x in enumerate(row[: index + 1])]
                assert entry.pos == index
        live = {x.token for row in self.rows for x in row}
        assert len({self.cell_of[token] for token in live}) == len(live)
        assert_equal(cache.users, np.bincount(cache.cells[cache.cells >= 0], minlength=CELLS))


def within(pos, start, end):
    return pos >= start and (end < 0 or pos < end)


TestRules = Rules.TestCase
TestRules.settings = settings(max_examples=120, stateful_step_count=40)


def test_sequences_fill_pages_of_their_own_and_the_picture_shows_it():
    cache = bare_cache(ROWS, CONTEXT, CELLS, page_size=4)
    cache, _ = append_tokens(cache, [9] * 7, [0, 1, 0, 1, 0, 0, 0])
    cache, _ = append_tokens(copy(cache, 1, 2, 0, -1), [9] * 2, [2, 0])
    assert kv.picture(cache).splitlines() == [
        "9 of 22 cells in use",
        "     0 000000..**..2.........",
        "seq 0: 6 tokens, true prefix 6",
        "  pos 0..5 in cells 0..5",
        "seq 1: 2 tokens, true prefix 2",
        "  pos 0..1 in cells 8..9",
        "seq 2: 3 tokens, true prefix 3",
        "  pos 0..1 in cells 8..9",
        "  pos 2 in cells 12",
    ]


def test_removal_goes_by_position_and_not_by_cell():
    cache = bare_cache(2, 16, 16, page_size=1)
    cache, _ = append_tokens(cache, [9] * 16, [0] * 7 + [1] * 9)
    assert cache.cells[1, :9].tolist() == list(range(7, 16))
    assert kv.remove(cache, 1, 8).lengths.tolist() == [7, 8]
    assert kv.remove(cache, None, 5).lengths.tolist() == [5, 5]


TEXT = random_tokens(16)


def next_logits(model, cache, seq=0):
    return np.asarray(jaxllm.prefill(model, cache, [77], seq)[1].check().logits)


@pytest.mark.parametrize("cache_type", tiered(["f32", "f16", "bf16"], ["f16"]))
def test_shifts_add_up_and_never_drift(load, cache_type):
    model = load(context=256).model
    plain, _ = jaxllm.prefill(model, model.new_cache(3, cache_type=cache_type), TEXT)
    thrice = shift(shift(shift(plain, 0, 4, -1, 5), 0, 4, -1, 9), 0, 4, -1, -3)
    assert_equal(next_logits(model, thrice), next_logits(model, shift(plain, 0, 4, -1, 11)))
    assert not np.array_equal(next_logits(model, thrice), next_logits(model, plain))
    shaken = plain
    for token in random_tokens(200):
        plain, expected = jaxllm.prefill(model, plain, [token])
        shaken, out = jaxllm.prefill(
            model, shift(shift(shaken, 0, 0, -1, 7), 0, 0, -1, -7), [token]
        )
        assert_equal(out.check().logits, expected.logits)


def test_shifting_below_zero_drops_tokens_and_their_cells_forget_them(load):
    model = load().model
    cache, _ = jaxllm.prefill(model, model.new_cache(2, cells=16), TEXT[:8])
    cache, _ = jaxllm.prefill(model, kv.shift(cache, 0, 0, None, -2), [77])
    assert cache.pos[0, :8].tolist() == [0, 1, 2, 3, 4, 5, 6, -1]
    assert cache.tokens[0, :7].tolist() == [*TEXT[2:8], 77]
    cache, reused = jaxllm.prefill(model, cache, TEXT[7:], 1)
    assert cache.free_cells == 0
    _, fresh = jaxllm.prefill(model, model.new_cache(2, cells=16), TEXT[7:])
    assert_equal(reused.check().logits, fresh.logits)


def test_shifting_a_fork_leaves_its_twin_alone(load):
    model = load(context=256).model
    cache, _ = jaxllm.prefill(model, model.new_cache(3), TEXT)
    forked = kv.shift(kv.remove(kv.copy(cache, 0, 1), 1, 2, 6), 1, 6, None, -4)
    assert_equal(next_logits(model, forked, 0), next_logits(model, cache))
    assert forked.prefix.tolist() == [16, 2, 0]


@pytest.mark.parametrize("name", tiered(["llama", "llama3", "llama-yarn", "mistral"], ["mistral"]))
def test_with_one_layer_a_shift_equals_the_shortened_text(tiny, name):
    model = jaxllm.load(tiny(name, layers=1)).model
    cache, _ = jaxllm.prefill(model, model.new_cache(), TEXT)
    cache = shift(remove(cache, 0, 3, 12), 0, 12, -1, -9)
    shifted = jaxllm.prefill(model, cache, TEXT[:5])[1].check()
    fresh = jaxllm.prefill(model, model.new_cache(), TEXT[:3] + TEXT[12:] + TEXT[:5])[1]
    assert_equal(shifted.logits, fresh.logits)


def test_removing_thousands_of_tokens_leaves_no_gap_and_frees_their_cells():
    cache, _ = append_tokens(bare_cache(1, 7500, 7500), list(range(7500)), [0] * 7500)
    cache = kv.shift(kv.remove(cache, 0, 5, 2005), 0, 2005, None, -2000)
    cache, status = append_tokens(cache, list(range(7500, 9500)), [0] * 2000)
    assert status == kv.Status.OK
    assert cache.pos[0].tolist() == list(range(7500))
    assert cache.tokens[0].tolist() == [*range(5), *range(2005, 9500)]
