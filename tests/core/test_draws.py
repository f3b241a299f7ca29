"""A step's draws: all rows at once against one row at a time, and arithmetic that a GPU repeats."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core

from jaxllm import sampling
from jaxllm.kernels import CpuKernels
from jaxllm.sampling import Breakers, SamplerParams
from jaxllm.sampling.batch import Draws
from jaxllm.sampling.transforms import Stack, traced
from tests.equality import assert_equal

ROWS, LINES, VOCAB, WINDOW = 6, 16, 150, 32
COMMON = {
    "temperature": [0.0, 0.8, 1.0, 1.7],
    "top_k": [0, 1, 40],
    "top_p": [1.0, 0.95, 0.3],
    "min_p": [0.0, 0.05],
}
RARE = {
    "typical_p": 0.6,
    "top_n_sigma": 1.5,
    "min_keep": 5,
    "repeat_penalty": 1.3,
    "frequency_penalty": 0.4,
    "dry_multiplier": 0.8,
    "xtc_probability": 0.7,
    "dynatemp_range": 0.5,
}


@dataclass(frozen=True)
class AtOnce(CpuKernels):
    """Like a GPU's kernels: they take all rows at once, and divide and take roots themselves."""

    rows_at_once = True

    def divide(self, a, b):
        with jax.named_scope("kernel"):
            return super().divide(a, b)

    def sqrt(self, x):
        with jax.named_scope("kernel"):
            return super().sqrt(x)


def centred(logits, state):
    return 1.5 * (logits - logits.mean(where=logits > -jnp.inf))


def no_repeat(logits, state):
    return logits.at[state.history[-1]].set(-jnp.inf)


def random_params(random, common):
    settings = {name: random.choice(values) for name, values in COMMON.items()}
    if not common:
        settings |= {name: x for name, x in RARE.items() if random.random() < 0.3}
        settings["mirostat"] = random.choice([0, 0, 0, 0, 1, 2])
        if random.random() < 0.5:
            settings["order"] = sampling.order("".join(random.permutation(list("edskypmxt"))[:7]))
    tails = np.full((32, 2), -1, np.int32)
    tails[1] = random.integers(4, size=2)
    return SamplerParams(
        **settings,
        logit_bias=np.float32(random.normal(size=VOCAB) * (random.random(VOCAB) < 0.1)),
        dry_breakers=Breakers(random.choice(np.uint32([0, 0, 0, 0, 1, 2]), VOCAB), tails),
    ).with_fixed_types()


def random_step(seed, common=False, drafts=False, transforms=()):
    """Some rows' draws, in any order. The drafted tokens are likely ones, so that some hold."""
    random = np.random.default_rng(seed)
    params = [random_params(random, common) for _ in range(ROWS)]
    states = [
        sampling.accept(sampling.init(x, seed, row, window=WINDOW), random.integers(4, size=20))
        for row, x in enumerate(params)
    ]
    logits = np.float32(random.normal(size=(LINES, VOCAB)).round(1) * 2)  # with many ties
    logits[:, :4] += 3
    likely = random.integers(4, size=LINES)
    logits[np.arange(LINES), likely] += 6 * drafts
    outputs, lines = iter(random.permutation(LINES)), []
    for row in random.permutation(ROWS)[: random.integers(1, ROWS + 1)]:
        after, transform = -1, random.integers(len(transforms) + 1)
        for _ in range(min(random.integers(1, 5) if drafts else 1, LINES - len(lines))):
            lines.append((row, output := next(outputs), after, transform))
            after = likely[output]
    table = np.int32(lines + [(-1,) * 4] * (LINES - len(lines)))
    masks = random.integers(2**32, size=(LINES, -(-VOCAB // 32)), dtype=np.uint32)
    masks[random.random(LINES) < 0.7] = 2**32 - 1
    params, states = (jax.tree.map(lambda *x: np.stack(x), *rows) for rows in (params, states))
    # A draw may fail, though not under mirostat, whose mu would be NaN and equal nothing.
    masks[(random.random(LINES) < 0.05) & (params.mirostat[table[:, 0]] == 0)] = 0
    stacks = tuple(Stack.of([traced(x, VOCAB, WINDOW)]) for x in transforms)
    return Draws(params, table, masks, CpuKernels(), stacks), states, logits


run = jax.jit(Draws.__call__)


@pytest.mark.parametrize(
    "kind",
    [
        {"common": True},
        {},
        {"common": True, "drafts": True},
        {"drafts": True},
        {"drafts": True, "transforms": (centred, no_repeat)},
    ],
    ids="-".join,
)
def test_all_rows_at_once_equal_one_row_at_a_time(kind):
    held = dropped = 0
    for seed in range(60):
        draws, states, logits = random_step(seed, **kind)
        expected = run(draws, states, logits)
        jax.tree.map(assert_equal, run(draws.replace(kernels=AtOnce()), states, logits), expected)
        drafted = np.asarray(expected[1])[draws.table[:, 2] >= 0, 0]
        held, dropped = held + (drafted >= 0).sum(), dropped + (drafted < 0).sum()
    assert min(held, dropped) > 20 or "drafts" not in kind


def test_a_drafts_draws_are_those_of_the_public_functions():
    for seed in range(10):
        draws, states, logits = random_step(seed, drafts=True)
        results, token = np.asarray(run(draws, states, logits)[1]), -1
        for line, (row, output, after, _) in enumerate(draws.table[draws.table[:, 0] >= 0]):
            if after < 0:
                params, state = jax.tree.map(
                    partial(np.take, indices=row, axis=0), (draws.params, states)
                )
            if after < 0 or after == token:
                state, draw = sampling.sample(params, state, logits[output], mask=draws.masks[line])
                state, token = sampling.accept(state, draw.token), draw.token
            else:
                token = -1
            assert results[line, 0] == token


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def test_a_stage_that_no_row_uses_is_not_run():
    calls = []

    @dataclass(frozen=True)
    class Watched(AtOnce):
        def sqrt(self, x):  # only top-n-sigma takes a root
            jax.debug.callback(calls.append, x)
            return super().sqrt(x)

    draws, states, logits = random_step(0, common=True, drafts=True)
    for sigma in (-1, 2):
        params = draws.params.replace(top_n_sigma=np.full(ROWS, sigma, np.float32))
        jax.block_until_ready(run(draws.replace(params=params, kernels=Watched()), states, logits))
        jax.effects_barrier()
        assert bool(calls) == (sigma > 0)


def test_the_common_sampler_has_no_loop_and_no_branch():
    draws, states, logits = random_step(0, common=True)
    draws = jax.tree.map(jnp.asarray, draws.replace(kernels=AtOnce()))
    assert draws._all_common()
    names = {x.primitive.name for x in equations(jax.make_jaxpr(draws._at_once)(states, logits))}
    assert "ffi_call" in names and not names & {"while", "cond", "sort", "top_k"}


# Operations on floats that move them, or round once as IEEE 754 says, on every device.
MOVES = {
    *("broadcast_in_dim", "reshape", "squeeze", "slice", "dynamic_slice", "gather", "concatenate"),
    *("stack", "transpose", "scatter", "dynamic_update_slice", "select_n", "neg", "abs"),
    *("stop_gradient", "convert_element_type", "max", "min"),
}
EXACT = {
    *("add", "sub", "mul", "square", "round", "top_k", "eq", "ne", "lt", "le", "gt", "ge"),
    *("bitcast_convert_type", "optimization_barrier", "ffi_call"),
}


def unportable(jaxpr, products=()):
    """Float operations whose bits XLA chooses, and which outputs hold a product, unrounded yet."""
    found, products, flags = set(), set(products), set()
    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, equation.invars
        fed = [not isinstance(x, core.Literal) and x in products for x in inputs]
        counted = name == "scatter-add" and inputs[2] in flags
        inner = list(core.jaxprs_in_params(equation.params))
        if inner and not name.startswith("scatter"):
            inlined = name in ("jit", "custom_vmap_call")
            for body in inner:
                taken = (
                    [x for x, flag in zip(body.invars, fed, strict=True) if flag] if inlined else ()
                )
                faults, gives = unportable(body, taken)
                found |= faults
                if inlined:
                    products |= {x for x, flag in zip(equation.outvars, gives, strict=True) if flag}
            continue
        if name == "convert_element_type" and inputs[0].aval.dtype == bool:
            flags.update(equation.outvars)
        if not any(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in inputs):
            continue
        if name in ("mul", "square") or (name in MOVES and any(fed)):
            products.update(x for x in equation.outvars if x.aval.dtype == jnp.float32)
        if name in ("add", "sub") and any(fed):
            found.add("a product feeds a sum")
        in_kernel = "kernel" in str(equation.source_info.name_stack)
        if name not in MOVES | EXACT and not (counted or in_kernel):
            found.add(name)
    return found, [not isinstance(x, core.Literal) and x in products for x in jaxpr.outvars]


def test_the_sampler_leaves_no_rounding_to_xla():
    draws, states, logits = random_step(0)
    traced = jax.make_jaxpr(Draws.__call__)(draws.replace(kernels=AtOnce()), states, logits)
    assert unportable(traced.jaxpr)[0] == set()


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda x: 1 / x, "div"),
        (jnp.sqrt, "sqrt"),
        (jnp.sum, "reduce_sum"),
        (lambda x: x.at[jnp.zeros(4, int)].add(x), "scatter-add"),
        (lambda x: jax.lax.cond(x[0] > 0, jnp.exp, jnp.abs, x), "exp"),
        (lambda x: jnp.where(x > 0, jnp.square(x), 0) - x, "a product feeds a sum"),
    ],
)
def test_roundings_that_differ_on_a_gpu_are_found(function, fault):
    assert unportable(jax.make_jaxpr(function)(np.ones(4, np.float32)).jaxpr)[0] == {fault}


def test_floats_become_integers_as_on_a_gpu():
    """PTX's `cvt` saturates, and gives 0 for NaN. A row with no token allowed meets both."""
    floats = np.float32([np.nan, np.inf, -np.inf, -1.9])
    assert jax.jit(lambda x: x.astype(jnp.int32))(floats).tolist() == [0, 2**31 - 1, -(2**31), -1]
