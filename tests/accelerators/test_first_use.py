"""A kernel that fails its trial is replaced by xla's, in the open."""

from dataclasses import replace

import jax.numpy as jnp
import pytest

from jaxllm.kernels import XlaKernels, first_use
from jaxllm.kernels.interface import Needs
from tests.accelerators.support import BACK_ENDS, CLASSES, PLATFORM, Rows, normal, product
from tests.equality import assert_equal

KERNELS = BACK_ENDS[0]
XLA = XlaKernels(KERNELS.platform)
SHAPES = 2, 1, 16, "bf16"
NEEDS = Needs(frozenset(), {SHAPES[:3]}, SHAPES[3])


@pytest.fixture
def only(monkeypatch):
    """only(*names) leaves out the other trials, and the longest steps, which are slow here."""
    every = first_use.trials(*SHAPES)

    def keep(*names):
        kept = {name: replace(every[name], sizes=every[name].sizes[-2:]) for name in names}
        monkeypatch.setattr(first_use, "trials", lambda *shapes: kept)

    return keep


def broken(**kernels):
    faulty = {name: staticmethod(kernel) for name, kernel in kernels.items()}
    return type("Broken", (type(KERNELS),), faulty)(interpret=KERNELS.interpret)


@pytest.mark.skipif(PLATFORM == "cpu", reason="the trials at full size are for real hardware")
def test_every_kernel_passes_on_this_device():
    assert KERNELS.checked(Needs(frozenset(), {(32, 8, 128)}, KERNELS.cache_type)).failed == set()


def test_sound_kernels_pass_in_silence(only, caplog):
    only("bf16 weights", "attention", "norms")
    assert KERNELS.checked(NEEDS) == KERNELS
    assert not caplog.messages


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda y: y * 1.001, "differs from xla by 0.001 of the largest result"),
        (lambda y: y * jnp.nan, "differs from xla by nan of the largest result"),
        (lambda y: y + 1e-4 * (len(y) == 1), "gives other bits at another batch size"),
    ],
    ids=["wrong", "nan", "inexact"],
)
def test_a_wrong_kernel_is_replaced(only, caplog, spoil, cause):
    only("bf16 weights")
    wrong = broken(_multiply=lambda x, matrix, bounds, _: spoil(XLA.linear(x, matrix, bounds)))
    checked = wrong.checked(NEEDS)
    assert caplog.messages == [
        f"the {KERNELS.name} kernel for bf16 weights {cause}; using xla for it"
    ]
    assert checked.revision == f"{KERNELS.revision}, xla {XLA.version} for bf16 weights"
    operands = "bf16", (70, 64), normal(1, 64), [0, 1]
    assert_equal(product(checked, *operands), product(XLA, *operands))


def test_a_kernel_that_does_not_compile_is_replaced(only, caplog):
    only("attention", "norms")
    # No CPU compiles Pallas, and no accelerator compiles another's kernels.
    foreign = CLASSES["tpu" if KERNELS.name == "gpu" else "gpu"]._attend
    checked = broken(_attend=lambda *operands: foreign(*operands[:-1], False)).checked(NEEDS)
    [message] = caplog.messages
    assert "kernel for attention does not compile" in message and "\n" not in message
    assert checked.failed == {"attention"} and checked.revision.endswith("for attention")
    rows, tokens = Rows(40, 2, 1, 16, 16, jnp.dtype("bfloat16")), [(0, 39)]
    assert_equal(rows.attend(checked, tokens, 1), rows.attend(XLA, tokens, 1))


def test_a_pool_of_an_unknown_type_goes_to_xla():
    rows, tokens = Rows(40, 2, 1, 16, 16, jnp.dtype("float8_e5m2")), [(0, 39)]
    assert_equal(rows.attend(KERNELS, tokens, 1), rows.attend(XLA, tokens, 1))
    assert "attention" not in first_use.trials(2, 1, 16, "another")
