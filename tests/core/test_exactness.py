"""The contract at the level of steps. Every comparison is of bits."""

import hashlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm import kv
from jaxllm.kernels import CpuKernels
from jaxllm.kernels.cpu import library
from tests import tiny_models
from tests.equality import assert_equal
from tests.support import random_tokens
from tests.tiers import tiered

BACKENDS = ["cpu", "xla"]
TEXT = random_tokens(150)
xla_is_a_sweep = pytest.mark.parametrize("case", tiered(BACKENDS, ["cpu"]), indirect=True)


def in_chunks(model, cache, tokens, sizes, seq=0, between=lambda cache: cache):
    rows, done = [], 0
    while done < len(tokens):
        chunk = tokens[done : done + sizes[len(rows) % len(sizes)]]
        cache, out = jaxllm.prefill(model, between(cache), chunk, seq, all_logits=True)
        rows.append(np.asarray(out.check().logits))
        done += len(chunk)
    return np.concatenate(rows)


def among_others(model, cache, tokens):
    """Runs the tokens as sequence 1, in steps of 64 that also hold a prompt and a decode."""
    rows, random = [], np.random.default_rng(0)
    while done := len(tokens) - sum(map(len, rows)):
        own = tokens[-done:][: random.integers(1, 50)]
        seq = np.array([2] * 13 + [1] * len(own) + [0] + [-1] * (50 - len(own)), np.int32)
        ids = np.array(random_tokens(64, done), np.int32)
        ids[seq == 1] = own
        outputs = np.where(seq >= 0, np.arange(64), -1).astype(np.int32)
        cache, out = jaxllm.step(model, cache, jaxllm.Batch(ids, seq, outputs))
        rows.append(np.asarray(out.check().logits)[seq == 1])
    return np.concatenate(rows)


@pytest.fixture(scope="module", params=BACKENDS)
def case(request, load):
    model = load(context=256, backend=request.param).model
    return model, in_chunks(model, model.new_cache(3), TEXT, [150])


@pytest.mark.parametrize("sizes", [[1], [2, 3], [16], [17, 1, 64], [129]])
def test_any_chunking(case, sizes):
    model, expected = case
    assert_equal(in_chunks(model, model.new_cache(3), TEXT, sizes), expected)


@xla_is_a_sweep
def test_an_8_bit_cache_is_as_exact_and_nearly_the_same(case):
    model, plain = case
    expected = in_chunks(model, model.new_cache(3, cache_type="q8_0"), TEXT, [1])
    assert_equal(among_others(model, model.new_cache(3, cache_type="q8_0"), TEXT), expected)
    assert 0 < np.abs(expected - plain).mean() < 0.02 * plain.std()


def test_prompts_and_decodes_mixed_in_one_batch(case):
    model, expected = case
    assert_equal(among_others(model, model.new_cache(3), TEXT), expected)


@pytest.mark.parametrize(
    ("cells", "page_size", "context"),
    tiered([(150, 1, 150), (157, 7, 200), (999, 64, 256)], [(157, 7, 200)]),
)
def test_any_pool_page_and_slot(case, cells, page_size, context):
    model, expected = case
    cache = model.new_cache(2, context=context, cells=cells, page_size=page_size)
    assert_equal(in_chunks(model, cache, TEXT, [16, 9], seq=1), expected)


def test_cells_are_only_storage(case):
    model, expected = case
    random = np.random.default_rng(0)

    def shuffled(cache):
        source = random.permutation(len(cache.users))
        free = (np.asarray(cache.users) == 0)[:, None, None]

        def move(pools):
            return tuple(np.where(free, np.float16("nan"), pool)[source] for pool in pools)

        cells = np.where(cache.cells >= 0, np.argsort(source)[cache.cells], -1).astype(np.int32)
        return cache.replace(
            keys=move(cache.keys), values=move(cache.values), cells=cells, users=cache.users[source]
        )

    assert_equal(in_chunks(model, model.new_cache(3), TEXT, [1, 16], between=shuffled), expected)


@xla_is_a_sweep
def test_steps_inside_a_users_scan(case):
    model, expected = case

    @jax.jit
    def run(model, cache, tokens):
        def one(cache, token):
            cache, out = jaxllm.decode(model, cache, token[None])
            return cache, out.logits[0]

        cache, first = jaxllm.prefill(model, cache, tokens[:5], all_logits=True)
        return jnp.concatenate([first.logits, jax.lax.scan(one, cache, tokens[5:])[1]])

    assert_equal(run(model, model.new_cache(), jnp.array(TEXT)), expected)


VARIANTS = [(name, "float32", None) for name in tiny_models.NAMES[1:]]
VARIANTS += [("llama", "bfloat16", None), ("llama", "float16", None)]
VARIANTS += [("llama", "float32", "q8_0"), ("mixtral", "float32", "q4_0")]
CASES = [(backend, *variant) for backend in BACKENDS for variant in VARIANTS]
# Llama is the model of the other tests, and the rest of its variants change only rope and biases.
USUAL = [("cpu", name, "float32", None) for name in tiny_models.NAMES if "llama" not in name]
USUAL += [("cpu", "llama", "float32", "q8_0")]


@pytest.mark.parametrize(("backend", "name", "dtype", "quantize"), tiered(CASES, USUAL))
def test_every_family_and_weight_type(tiny, tmp_path, monkeypatch, backend, name, dtype, quantize):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model = jaxllm.load(tiny(name, dtype=dtype), backend=backend, quantize=quantize).model
    expected = in_chunks(model, model.new_cache(3), TEXT, [1])
    assert_equal(among_others(model, model.new_cache(3), TEXT), expected)


@pytest.mark.parametrize("name", tiered(["llama", "gemma2", "mixtral", "gpt2"], ["llama"]))
def test_every_instruction_set_and_thread_count(load, name):
    model = load(name, context=256).model
    expected = in_chunks(model, model.new_cache(), TEXT, [50])
    try:
        for instruction_set in library.instruction_sets():
            other = model.replace(kernels=CpuKernels(instruction_set))
            for threads in (1, 2, 5):
                library.set_threads(threads)
                assert_equal(in_chunks(other, other.new_cache(), TEXT, [50]), expected)
    finally:
        library.set_threads(library.default_threads())


def test_a_real_model_gives_the_recorded_bits_on_any_cpu_and_jax_version(smollm):
    """If a deliberate change to the arithmetic moves these, raise `CpuKernels.revision` too."""
    tokens = smollm.tokenizer.encode("The same bits on every machine: 1, 2, 3, naïve, 猫. " * 4)
    logits = in_chunks(smollm.model, smollm.model.new_cache(), tokens, [64])
    assert hashlib.sha256(logits.tobytes()).hexdigest()[:32] == "d509859827b7a1ebb9057fd8dde77d54"

    filters = {"top_k": 500, "top_p": 0.99, "min_p": 1e-4, "typical_p": 0.99, "top_n_sigma": 9}
    shaping = {"repeat_penalty": 1.1, "frequency_penalty": 0.1, "dry_multiplier": 0.5}
    requests = [{}, filters, shaping, {"dynatemp_range": 0.5, "xtc_probability": 0.5}]
    requests += [{"mirostat": 1}, {"mirostat": 2}]
    outs = smollm.generate([{"prompt": tokens, **x} for x in requests], max_tokens=12, seed=7)
    drawn = repr([(out.tokens, out.logprobs) for out in outs])
    assert hashlib.sha256(drawn.encode()).hexdigest()[:32] == "e278696fb9d8d529075b31952180fb75"


@xla_is_a_sweep
def test_a_step_changes_its_cache_only_when_it_is_donated(case):
    model, _ = case
    cache = model.new_cache(3)
    first, second = (jaxllm.prefill(model, cache, TEXT[:9], all_logits=True) for _ in range(2))
    chex.assert_trees_all_equal(first, second)
    assert not cache.users.any()
    addresses = [pool.unsafe_buffer_pointer() for pool in cache.keys + cache.values]
    new, _ = jaxllm.prefill(model, cache, TEXT[:9], donate=True)
    assert [pool.unsafe_buffer_pointer() for pool in new.keys + new.values] == addresses


@pytest.mark.parametrize("cache_type", tiered(["f32", "f16", "bf16", "q8_0"], ["f16"]))
@xla_is_a_sweep
def test_a_step_needs_no_second_copy_of_a_pool(case, cache_type):
    model, _ = case
    if (model.kernels.name, cache_type, jax.default_backend()) == ("xla", "bf16", "cpu"):
        pytest.skip("XLA on a CPU widens a bf16 array to write to it, as docs/performance.md says")
    cache = jax.eval_shape(lambda: model.new_cache(cells=100_000, cache_type=cache_type))
    step = jax.jit(lambda model, cache: jaxllm.decode(model, cache, [5]), donate_argnums=1)
    memory = step.lower(model, cache).compile().memory_analysis()
    assert memory.temp_size_in_bytes < cache.keys[0].size * cache.keys[0].dtype.itemsize / 2


@pytest.mark.parametrize(
    ("tokens", "seq", "shift", "status", "error"),
    [
        ([5] * 16, 1, 0, kv.Status.POOL_FULL, "no free cells"),
        ([5] * 12, 0, 0, kv.Status.CONTEXT_FULL, "filled its context"),
        ([5] * 8, 0, 240, kv.Status.POSITION_TOO_LARGE, "position"),
        ([5, 5, 5, 5, 320], 0, 0, kv.Status.BAD_TOKEN, "vocabulary"),
        ([5] * 5, 3, 0, kv.Status.BAD_SEQUENCE, "sequence"),
    ],
)
@xla_is_a_sweep
def test_a_failed_step_is_reported_and_leaves_the_cache_whole(
    case, tokens, seq, shift, status, error
):
    model, _ = case
    cache, _ = jaxllm.prefill(model, model.new_cache(3, context=20, cells=24), TEXT[:9])
    cache = kv.shift(cache, 0, 0, None, shift)
    after, out = jaxllm.prefill(model, cache, tokens, seq)
    assert out.status == status and np.isnan(out.logits).all()
    chex.assert_trees_all_equal(after, cache)
    with pytest.raises(jaxllm.JaxllmError, match=error):
        out.check()


@xla_is_a_sweep
def test_an_earlier_token_that_was_shifted_past_the_context_fails_the_step(case):
    model, _ = case
    cache, _ = jaxllm.prefill(model, model.new_cache(3, context=20, cells=24), TEXT[:9])
    _, out = jaxllm.prefill(model, kv.shift(cache, 0, 2, 4, 100_000), [5] * 5)
    assert out.status == kv.Status.POSITION_TOO_LARGE
