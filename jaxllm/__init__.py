"""Exact, fast inference for open language models in JAX.

llm = jaxllm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
[out] = llm.generate(["Once upon a time"], max_tokens=32, temperature=0.8, seed=7)
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxllm._version import __version__
from jaxllm.errors import CacheFileError, CacheFullError, InputError, JaxllmError, ModelError

if TYPE_CHECKING:
    from jaxllm import kv, sampling
    from jaxllm.api import LLM
    from jaxllm.api.async_stream import AsyncStream
    from jaxllm.api.cache_file import PromptCache
    from jaxllm.api.conversation import Conversation
    from jaxllm.api.stream import Stream
    from jaxllm.engine.results import Chunk, Completion, Score
    from jaxllm.evaluation.report import report
    from jaxllm.evaluation.run import Run
    from jaxllm.evaluation.study import evaluate
    from jaxllm.evaluation.sweep import Sweep, open_runs
    from jaxllm.inside import activations, unembed
    from jaxllm.loading import load
    from jaxllm.rollouts import Rollout, rollout
    from jaxllm.scoring import logprobs
    from jaxllm.steps import Batch, decode, prefill, step

# Imported on first use, so that `jaxllm --help` does not wait for JAX.
_HOMES = {
    "api": ["LLM"],
    "api.async_stream": ["AsyncStream"],
    "api.cache_file": ["PromptCache"],
    "api.conversation": ["Conversation"],
    "engine.results": ["Chunk", "Completion", "Score"],
    "api.stream": ["Stream"],
    "evaluation.report": ["report"],
    "evaluation.run": ["Run"],
    "evaluation.study": ["evaluate"],
    "evaluation.sweep": ["Sweep", "open_runs"],
    "inside": ["activations", "unembed"],
    "loading": ["load"],
    "rollouts": ["Rollout", "rollout"],
    "scoring": ["logprobs"],
    "steps": ["Batch", "decode", "prefill", "step"],
}

__all__ = [
    "LLM",
    "AsyncStream",
    "Batch",
    "CacheFileError",
    "CacheFullError",
    "Chunk",
    "Completion",
    "Conversation",
    "InputError",
    "JaxllmError",
    "ModelError",
    "PromptCache",
    "Rollout",
    "Run",
    "Score",
    "Stream",
    "Sweep",
    "__version__",
    "activations",
    "decode",
    "evaluate",
    "kv",
    "load",
    "logprobs",
    "open_runs",
    "prefill",
    "report",
    "rollout",
    "sampling",
    "step",
    "unembed",
]


def __getattr__(name: str) -> Any:
    if name in ("kv", "sampling"):
        return importlib.import_module(f"jaxllm.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"jaxllm.{home}"), name)
    raise AttributeError(f"module 'jaxllm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
