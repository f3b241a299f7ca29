"""Whole models on the CUDA kernels: portable ones give what the CPU's release recorded."""

import json

import jax
import pytest

import jaxllm
from jaxllm.kernels.cuda import CudaKernels
from tests.core.test_released_bits import DIAGONAL, MODELS, RECORD, bits, checkpoint
from tests.cuda.support import cuda
from tests.tiers import tiered

PROMPTS = [list(range(3, 30, 3)), [7, 5]]


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """A kernel that fails must fail the test, and the trials take minutes on the host."""
    monkeypatch.setattr(CudaKernels, "checked", lambda self, needs: self)


def load(case, backend, **settings):
    family, weights, cache_type = case.split()
    settings = {"context": 16, "slots": 2, "cache_type": cache_type, "progress": False} | settings
    return jaxllm.load(checkpoint(family, weights), backend=backend, **settings)


def generate(llm, prompts=PROMPTS):
    outs = llm.generate(prompts, max_tokens=4, temperature=1.5, top_k=40, top_p=0.95, seed=7)
    return [(out.tokens, out.logprobs, out.fingerprint) for out in outs]


def on_the_cpu(use, case):
    with jax.default_device(jax.devices("cpu")[0]):
        return use(load(case, jaxllm.kernels.CpuKernels()))


@pytest.mark.parametrize("case", tiered(sorted({*MODELS[::4], *DIAGONAL}), DIAGONAL))
def test_a_portable_model_has_the_cpus_released_fingerprint_and_logits(case):
    assert (
        bits(load(case, cuda()), case.split()[2]) == json.loads(RECORD.read_text())["models"][case]
    )


@pytest.mark.parametrize("case", tiered(DIAGONAL, DIAGONAL[:1]))
def test_a_portable_model_generates_the_cpus_tokens_and_logprobs(case):
    assert generate(load(case, cuda())) == on_the_cpu(generate, case)


@pytest.mark.sweep
def test_a_prompt_cache_moves_between_the_cpu_and_a_portable_gpu(tmp_path):
    def continued(llm, name, prompt):
        cache = jaxllm.PromptCache(tmp_path / name, save_all=True)
        [out] = llm.generate([prompt], max_tokens=2, seed=7, prompt_cache=cache)
        return out.cached_tokens, out.tokens, out.logprobs

    case, head, whole = DIAGONAL[0], PROMPTS[0][:5], PROMPTS[0]
    continued(load(case, cuda()), "from the gpu", head)
    on_the_cpu(lambda llm: continued(llm, "from the cpu", head), case)
    cold = on_the_cpu(lambda llm: continued(llm, "new", whole), case)
    assert continued(load(case, cuda()), "from the cpu", whole) == (5, *cold[1:])
    assert on_the_cpu(lambda llm: continued(llm, "from the gpu", whole), case) == (5, *cold[1:])


@pytest.mark.sweep
@pytest.mark.parametrize("case", ["mixtral bfloat16 f16", "gemma2 float16 q8_0"])
def test_a_fast_model_is_close_and_the_same_alone_in_a_batch_and_in_chunks(case):
    def score(llm):
        return llm.score([(PROMPTS[0], [9, 8, 7])])[0].logprobs

    llm = load(case, cuda(fast=True))
    assert llm.fingerprint.startswith("gpu-")
    assert generate(llm)[:1] == generate(load(case, cuda(fast=True), batch_size=4), PROMPTS[:1])
    assert score(llm) == pytest.approx(on_the_cpu(score, case), abs=0.05)
