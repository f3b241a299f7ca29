"""The first-use check, on back ends made of the CPU's kernels with a fault planted in each."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.kernels import CpuKernels, first_use
from jaxllm.kernels.accelerator import AcceleratorKernels
from jaxllm.kernels.interface import Heads, Needs
from tests.kernel_support import PLATFORM

pytestmark = pytest.mark.skipif(PLATFORM != "cpu", reason="these kernels run on the CPU")

MATRICES = frozenset({("q4_k", 70, 256), ("bf16", 96, 40), ("bf16", 40, 96)})
NEEDS = Needs(MATRICES, frozenset({Heads(2, 1, 40)}), "q8_0")


def unspoiled(result, _):
    return result


@dataclass(frozen=True)
class Copy(AcceleratorKernels):
    """Must give the very bits of the kernels that it calls."""

    spoil_product: Callable = unspoiled
    spoil_attention: Callable = unspoiled

    name = "copy"

    def reference(self, kernel):
        return CpuKernels()

    def tolerance(self, kernel, cache_type):
        return 0

    def linear_sizes(self, kind, outputs, inputs):
        return 1, 4, 20

    def attention_sizes(self, heads, cache_type):
        return 20, 4

    def panels(self, *arguments):
        return CpuKernels().panels(*arguments)

    def norm(self, *arguments):
        return CpuKernels().norm(*arguments)

    def linear(self, x, matrix, bounds):
        return self.spoil_product(CpuKernels().linear(x, matrix, bounds), x)

    def attention(self, *arguments):
        out, *pools = CpuKernels().attention(*arguments)
        return self.spoil_attention(out, arguments[5]), *pools


def test_sound_kernels_pass_in_silence(caplog):
    assert Copy().checked(NEEDS) == Copy() and not Copy().replacements
    assert not caplog.messages


def refuse(y):
    raise ValueError("too wide\nand a second line")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda y: y * 1.001, "differs from cpu by 0.001 of the largest result"),
        (lambda y: y * jnp.nan, "differs from cpu by nan of the largest result"),
        (lambda y: y + 1e-4 * (len(y) == 4), "gives other bits at another batch size"),
        (refuse, "does not compile or run here (ValueError: too wide)"),
    ],
    ids=["wrong", "nan", "inexact", "refused"],
)
def test_a_product_that_fails_at_one_of_the_models_shapes_is_replaced(caplog, spoil, cause):
    wrong = Copy(spoil_product=lambda y, x: spoil(y) if x.shape[1] == 96 else y)
    checked = wrong.checked(NEEDS._replace(heads=frozenset()))
    assert caplog.messages == [f"the cpu kernel for bf16 weights {cause}; using xla for it"]
    assert checked.replacements == f", xla {Copy.version} for bf16 weights"


def test_attention_that_depends_on_the_sequence_beside_it_is_replaced():
    wrong = Copy(spoil_attention=lambda out, at: out + 1e-6 * at.seq[:, None, None])
    assert wrong.checked(NEEDS).failed == {"attention"}


def test_the_trials_are_of_the_models_own_sizes_with_fewer_outputs_for_a_vocabulary():
    matrices = {("q6_k", 128256, 4096), ("q4_k", 14336, 4096), ("q4_k", 4096, 14336)}
    needs = Needs(matrices, {Heads(8, 4, 256), Heads(8, 1, 512)}, "bf16")
    assert [(trial.kernel, *trial.settings) for trial in Copy().trials(needs)] == [
        ("q4_k weights", "q4_k", 4096, 14336),
        ("q4_k weights", "q4_k", 14336, 4096),
        ("q6_k weights", "q6_k", 16384, 4096),
        ("attention", Heads(8, 1, 512), "bf16"),
        ("attention", Heads(8, 4, 256), "bf16"),
        *[("norms", size) for size in (256, 512, 4096)],
    ]


def test_a_back_end_can_add_a_trial_of_its_own():
    def exponentials(kernels, sizes):
        x = np.linspace(-9, 9, sizes[0], dtype=np.float32)
        return (kernels.apply("exp", x[-size:]) for size in sizes)

    class Sampling(Copy):
        def trials(self, needs):
            yield first_use.Trial("the sampler", exponentials, (1000, 1))

    # Its exponential is xla's, which is close to the CPU's and not equal.
    assert Sampling().checked(NEEDS).failed == {"the sampler"}
