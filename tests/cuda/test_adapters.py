"""Adapters on the CUDA kernels."""

import pytest

import jaxllm
from tests.adapters.conftest import save_adapter
from tests.adapters.test_each_request import check_stacks
from tests.core.test_released_bits import bits
from tests.cuda.support import cuda, on_cpu
from tests.cuda.test_models import unchecked  # noqa: F401


@pytest.mark.sweep
@pytest.mark.parametrize(
    "settings", [{}, {"use_dora": True, "target_modules": ["embed_tokens", "lm_head", "v_proj"]}]
)
def test_a_portable_gpu_gives_the_cpus_bits(tiny, tmp_path, settings):
    base = tiny("mixtral", layers=1)
    save_adapter(base, tmp_path, **settings)

    def run(backend):
        llm = jaxllm.load(base, lora=tmp_path, backend=backend, context=16, slots=1, progress=False)
        return bits(llm, "f16")

    assert run(cuda()) == on_cpu(run).item()


@pytest.mark.sweep
@pytest.mark.parametrize("fast", [False, True])
def test_a_stack_gives_each_token_the_bits_of_its_adapter(fast):
    check_stacks(cuda(fast))
