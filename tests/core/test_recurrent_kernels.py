"""The convolution and the recurrence: against NumPy, and exact however they are run."""

import jax
import numpy as np
import pytest

from jaxllm.kernels import CpuKernels, XlaKernels, recurrent_trials
from jaxllm.kernels.accelerator import AcceleratorKernels
from jaxllm.kernels.cpu import library
from jaxllm.kernels.cuda import CudaKernels
from jaxllm.kernels.first_use import fault, normal
from jaxllm.kernels.interface import Needs, Placement
from jaxllm.kernels.interface.recurrent import (
    ConvolutionShape,
    Gates,
    RecurrenceParams,
    RecurrenceShape,
)
from tests.cuda.support import cuda, sweep
from tests.kernel_support import assert_close

# Sequence 1 starts afresh, 0 and 3 go on, and 2 rests. The last two tokens are padding.
SEQ = np.int32([3, 1, 1, 0, 1, 1, 1, 3, 1, 2, 2])
COLUMN = np.int32([4, 0, 1, 9, 2, 3, 4, 5, 5, 0, 0])
REAL = 9
AT = Placement(*np.zeros((2, 4, 1), np.int32), SEQ, COLUMN, np.int32(REAL))

each_back_end = pytest.mark.parametrize(
    "kernels", [CpuKernels(), sweep(XlaKernels())], ids=lambda x: x.name
)
SHAPES = [
    ConvolutionShape(4, 1100, bias=True, silu=True),
    RecurrenceShape(heads=6, key_heads=2, key_dim=48, value_dim=64, delta=True),
    sweep(RecurrenceShape(heads=10, key_heads=1, key_dim=128, value_dim=32, delta=False)),
    sweep(ConvolutionShape(3, 37, bias=False, silu=False)),
]


def initial(*shape):
    states = normal(4, *shape, seed=9)
    states[1] = np.nan  # a sequence that starts must not read what was there
    return states


def token_by_token(update, states):
    states, outputs = states.astype(np.float64), []
    for token in range(REAL):
        state = states[SEQ[token]] if COLUMN[token] else np.zeros_like(states[0])
        states[SEQ[token]], y = update(state, token)
        outputs.append(y)
    return np.stack(outputs + [0 * y] * (len(SEQ) - REAL)), states


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@each_back_end
@pytest.mark.parametrize(("width", "plain"), [(4, False), sweep(3, True), sweep(1, True)])
def test_the_convolution_matches_numpy(kernels, width, plain):
    x, weight, tails = normal(len(SEQ), 21), normal(width, 21, seed=1), initial(width - 1, 21)
    bias = None if plain else normal(21, seed=2)

    def update(tail, token):
        window = np.vstack([tail, x[token]])
        y = np.einsum("wc,wc->c", window, weight)
        return window[1:], y if plain else (y + bias) * sigmoid(y + bias)

    y, after = jax.jit(kernels.convolve, static_argnums=5)(x, weight, bias, tails, AT, not plain)
    expected, expected_tails = token_by_token(update, tails)
    assert_close(y, expected, 1e-6)
    np.testing.assert_array_equal(after, expected_tails)


@each_back_end
@pytest.mark.parametrize("delta", [True, False], ids=["delta", "mamba"])
def test_the_recurrence_matches_numpy(kernels, delta):
    (q, k), v = normal(2, len(SEQ), 2, 48), normal(len(SEQ), 4, 64, seed=1)
    (step, beta), (bias, rate, skip) = 3 * normal(2, len(SEQ), 4, seed=2), normal(3, 4, seed=3)
    rate, key_head, params = abs(rate), np.int32([1, 0, 0, 1]), RecurrenceParams(0.3, 0.05, 2.0)

    def update(state, token):
        query, key = q[token, key_head], k[token, key_head]
        dt = np.log1p(np.exp(step[token] + bias)).clip(0.05, 2.0)
        state = state * np.exp(-rate * dt)[:, None, None]
        written = dt[:, None] * v[token]
        if delta:
            query, key = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (query, key))
            written = sigmoid(beta[token, :, None]) * (
                v[token] - np.einsum("hk,hkv->hv", key, state)
            )
        state = state + np.einsum("hk,hv->hkv", key, written)
        y = 0.3 * np.einsum("hk,hkv->hv", query, state)
        return state, y if delta else y + skip[:, None] * v[token]

    def in_panels(states):
        return states.reshape(4, 4, 48, 2, 32).swapaxes(2, 3)

    gates = Gates(step, beta if delta else None, bias, rate, None if delta else skip, key_head)
    run, states = jax.jit(kernels.recurrence, static_argnums=4), initial(4, 48, 64)
    y, after = run((q, k, v), gates, in_panels(states), AT, params)
    expected, expected_states = token_by_token(update, states)
    assert_close(y, expected, 2e-6)
    assert_close(after, in_panels(expected_states), 2e-6)
    assert not np.asarray(y[REAL:]).any()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_instruction_set_and_size_of_step_gives_the_same_bits(shape):
    for name in library.instruction_sets():
        assert fault(recurrent_trials.trial(shape), CpuKernels(name), CpuKernels(), 0) is None


@pytest.mark.sweep
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_twin_is_close_and_has_the_same_bits_at_every_size_of_step(shape):
    assert fault(recurrent_trials.trial(shape), XlaKernels(), CpuKernels(), 1e-5) is None


@pytest.mark.parametrize("shape", [sweep(SHAPES[0]), *SHAPES[1:]], ids=str)
def test_cuda_gives_the_cpus_bits(shape):
    assert fault(recurrent_trials.trial(shape), cuda(), CpuKernels(), 0) is None


@pytest.mark.sweep
def test_a_cuda_kernel_that_fails_its_first_use_gives_way_to_the_twin(monkeypatch, caplog):
    def broken(*operands):
        raise RuntimeError("no such instruction")

    monkeypatch.setattr("jaxllm.kernels.cuda.recurrent.convolve", broken)
    shape, trials = ConvolutionShape(2, 8, bias=False, silu=True), CudaKernels.trials
    trial = recurrent_trials.trial(shape)
    monkeypatch.setattr(CudaKernels, "trials", lambda *x: [t for t in trials(*x) if t == trial])
    needs = Needs(frozenset([("f32", 32, 32)]), frozenset(), "f16", frozenset([shape]))
    kernels = AcceleratorKernels.checked(cuda(), needs)
    assert "the gpu kernel for the convolution does not compile" in caplog.text
    assert kernels.name == "gpu" and fault(trial, kernels, CpuKernels(), 1e-5) is None
