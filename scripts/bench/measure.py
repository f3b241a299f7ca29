"""The measurements in docs/performance.md, other than those beside a peer's decode and prefill.

    python -m scripts.bench.measure costs

Timed ones take turns with their baseline and report medians.
"""

import dataclasses
import json
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click
import jsonschema
import numpy as np
import psutil

import jaxllm
from jaxllm.checkpoints import open_checkpoint
from jaxllm.diagnostics.random_weights import random_checkpoint
from jaxllm.kernels.cpu import library
from jaxllm.options import LLAMA_CPP_DEFAULTS
from scripts.bench.model_files import folder_of
from scripts.bench.schemas import random_schema

SMALL, MEDIUM = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
PLAIN: dict[str, Any] = {"seed": 1, "max_tokens": 48, "ignore_eos": True}
CODE = "".join(Path(json.decoder.__file__).read_text().splitlines(keepends=True)[58:84])

main = click.Group(help=__doc__)


def in_turns(jobs: Mapping[str, Callable[[], float]], unit: str, rounds: int = 5) -> None:
    """Prints each job's median, and its median ratio to the first job in the same round."""
    results = [[job() for job in jobs.values()] for _ in range(rounds + 1)][1:]
    for index, name in enumerate(jobs):
        ratio = statistics.median(row[index] / row[0] for row in results)
        value = statistics.median(row[index] for row in results)
        print(f"{name}: {value:.2f} {unit}, {ratio:.3f}x", flush=True)


def decode_time(llm: jaxllm.LLM, prompt: Any, **options: Any) -> Callable[[], float]:
    return lambda: llm.generate([prompt], **options)[0].timings["predicted_per_token_ms"]


@main.command()
def costs() -> None:
    """What samplers and a grammar add to a decode step."""
    llm = jaxllm.load(MEDIUM, slots=1)
    schema = {"type": "array", "items": random_schema(1), "minItems": 30}
    variants = {
        "greedy": {"temperature": 0},
        "default chain": LLAMA_CPP_DEFAULTS,
        "mirostat 2": {"mirostat": 2},
        "mirostat 1": {"mirostat": 1},
        "JSON grammar": {"temperature": 0, "json_schema": schema},
    }
    jobs = {name: decode_time(llm, "Pets:", **PLAIN, **x) for name, x in variants.items()}
    in_turns(jobs, "ms", rounds=11)


@main.command()
def batching() -> None:
    """A step of 16 sequences, beside a step of one."""
    llm = jaxllm.load(MEDIUM, slots=16, context=512)
    options = {**PLAIN, **LLAMA_CPP_DEFAULTS, "max_tokens": 17}
    in_turns({f"{n} at once": decode_time(llm, [5], n=n, **options) for n in (1, 16)}, "ms")


@main.command()
def drafts() -> None:
    """Speculation on a task that copies, on prose, and with a draft that is never right."""
    plain, ngram = (jaxllm.load(MEDIUM, slots=1, draft_ngram=x) for x in (False, True))
    small = jaxllm.load(MEDIUM, slots=1, draft=SMALL)
    tasks = {
        "copy": f"Repeat this code exactly:\n```python\n{CODE}```",
        "prose": "Why is the sky blue?",
    }
    options = {**LLAMA_CPP_DEFAULTS, "chat": True, "seed": 1, "max_tokens": 128}
    for task, prompt in tasks.items():
        contestants = {"no draft": plain, "n-gram": ngram, "135M": small}
        jobs = {
            f"{task}, {name}": decode_time(llm, prompt, **options)
            for name, llm in contestants.items()
        }
        in_turns(jobs, "ms", rounds=3)
        for llm in (ngram, small):
            timings = llm.generate([prompt], **options)[0].timings
            print(f"  kept {timings['draft_n_accepted']} of {timings['draft_n']}")

    checkpoint = open_checkpoint(SMALL)
    scrambled = dataclasses.replace(
        checkpoint, read=lambda name: checkpoint.read(name)[::-1].copy()
    )
    poor = jaxllm.load(MEDIUM, slots=1, draft=scrambled)
    contestants = {"prose, no draft": plain, "prose, 135M with its weights scrambled": poor}
    in_turns(
        {name: decode_time(llm, tasks["prose"], **options) for name, llm in contestants.items()},
        "ms",
    )


@main.command()
def shifting() -> None:
    """Decode with context shift, beside decode at the same mean depth without."""
    rolling, roomy = (jaxllm.load(SMALL, slots=1, context=size) for size in (512, 1024))
    options = PLAIN | {"max_tokens": 258}
    jobs = {
        "no shift": decode_time(roomy, list(range(256)), **options),
        "shifting": decode_time(rolling, list(range(384)), context_shift=True, **options),
    }
    in_turns(jobs, "ms")


@main.command()
def restore() -> None:
    """A prompt of 2,000 tokens from a file, beside evaluating it; each on a new engine."""
    prompt = np.random.default_rng(0).integers(49152, size=2000).tolist()

    def first_token(**options: Any) -> float:
        llm = jaxllm.load(SMALL, slots=1, context=2048)
        llm.generate([[5]], max_tokens=1)
        started = time.perf_counter()
        llm.generate([prompt], max_tokens=1, **options)
        return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as folder:
        first_token(prompt_cache=f"{folder}/cache")
        jobs = {
            "restored": lambda: first_token(prompt_cache=f"{folder}/cache"),
            "evaluated": first_token,
        }
        in_turns(jobs, "s", rounds=3)


@main.command()
def start() -> None:
    """From the start of a process to its first token."""
    peer = (
        "from transformers import AutoModelForCausalLM as M, AutoTokenizer as T\n"
        f"path = {str(folder_of(MEDIUM))!r}\n"
        "ids = T.from_pretrained(path)('Once upon a time', return_tensors='pt')\n"
        "print(M.from_pretrained(path).generate(**ids, max_new_tokens=1), flush=True)"
    )
    ours = ["-m", "jaxllm", "generate", "-m", MEDIUM, "-p", "Once upon a time", "-n", "1"]

    def first_output(*arguments: str) -> float:
        started = time.perf_counter()
        pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([sys.executable, *arguments], **pipes) as process:
            if not process.stdout.read(1):
                sys.exit(f"{arguments} printed nothing")
            return time.perf_counter() - started

    jobs = {
        "transformers": lambda: first_output("-c", peer),
        "jaxllm": lambda: first_output(*ours, "--no-display-prompt", "--temp", "0"),
    }
    in_turns(jobs, "s", rounds=3)


@main.command()
def crowded() -> None:
    """Decode while another process takes a core, beside one thread on a quiet machine."""
    decode = decode_time(jaxllm.load(MEDIUM, slots=1), [5], **PLAIN)

    def with_threads(count: int) -> float:
        library.set_threads(count)
        return decode()

    def beside_a_hog() -> float:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
            try:
                return with_threads(library.default_threads())
            finally:
                hog.kill()

    jobs = {
        "one thread": lambda: with_threads(1),
        "all threads": lambda: with_threads(library.default_threads()),
        "all threads, one core taken": beside_a_hog,
    }
    in_turns(jobs, "ms")


@main.command()
def scaling() -> None:
    """Ten times the prompts, the prompt's length, the context and the generated length."""
    jobs = {  # prompts, their length, new tokens, context
        "prompts": [(count, 8, 4, 512) for count in (32, 320)],
        "prompt length": [(1, length, 1, 10 * length // 9) for length in (400, 4000)],
        "context": [(1, 8, 100, context) for context in (800, 8000)],
        "new tokens": [(1, 8, count, 256) for count in (300, 3000)],
    }
    for name, sizes in jobs.items():
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as processes:
            # The first of the three compiles.
            _, small, large = processes.starmap(_job_cost, [sizes[1], *sizes], chunksize=1)
        print(
            f"{name}: {small[0]:.2f} to {large[0]:.2f} s, {large[0] / small[0]:.1f}x; "
            f"peak {small[1]:.0f} to {large[1]:.0f} MB",
            flush=True,
        )


def _job_cost(prompts: int, length: int, new: int, context: int) -> tuple[float, float]:
    llm = jaxllm.load(SMALL, context=context, slots=min(prompts, 8), quantize="q8_0")
    options = PLAIN | LLAMA_CPP_DEFAULTS | {"max_tokens": new, "context_shift": new > context}
    warm, batch = np.random.default_rng(0).integers(49152, size=(2, prompts, length))
    llm.generate(warm[:32, : 256 + length % 256], **options | {"max_tokens": min(new, 300)})
    started = time.perf_counter()
    llm.generate(batch, **options)
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


@main.command()
@click.argument("shape", default="configs/models/qwen3.5-0.8b.json")
@click.option("--quantize", default="q8_0")
def unused_context(shape: str, quantize: str) -> None:
    """A decode step and the resident memory, at a context of 32,768 beside one of 1,024."""
    checkpoint, jobs = random_checkpoint(shape, quantize), {}
    for context in 1024, 32_768:
        llm = jaxllm.load(checkpoint, context=context, slots=1)
        before = psutil.Process().memory_info().rss
        job = jobs[f"context {context}"] = decode_time(llm, [1, 2, 3], **PLAIN)
        job()
        added = psutil.Process().memory_info().rss - before
        print(f"context {context}: the first request adds {added / 1e6:.0f} MB, compiling included")
    in_turns(jobs, "ms", rounds=11)


@main.command()
def schemas() -> None:
    """200 requests, each with its own JSON Schema."""
    llm = jaxllm.load(SMALL, slots=16)
    requests = [
        {"prompt": "Describe a pet as JSON.", "json_schema": random_schema(seed), "seed": seed}
        for seed in range(200)
    ]
    results = llm.generate(requests, chat=True, **LLAMA_CPP_DEFAULTS)
    for request, result in zip(requests, results, strict=True):
        jsonschema.validate(json.loads(result.text), request["json_schema"])
    print(f"all valid; {sum(x.finish_reason == 'stop' for x in results)} of 200 finished")


if __name__ == "__main__":
    main()
