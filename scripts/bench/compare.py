"""Times jaxllm beside llama.cpp, in turns, on the same GGUF file and threads.

    python -m scripts.bench.compare -m HuggingFaceTB/SmolLM2-360M-Instruct -w bf16 -w q8_0

It needs the `bench` extra, and prints a line of JSON for each figure. llama.cpp counts with the
better of flash attention on and off.
"""

import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

import jaxllm
from jaxllm.diagnostics.machine import sustained_read_bandwidth
from jaxllm.kernels import CpuKernels
from jaxllm.kernels.cpu.library import default_threads
from jaxllm.options import LLAMA_CPP_DEFAULTS
from scripts.bench import peers
from scripts.bench.model_files import FILE_TYPES, folder_of, gguf_of


class Work(NamedTuple):
    depth: int  # tokens that each sequence has already
    tokens: int  # that it then takes
    prefill: bool = False
    sequences: int = 1


WORKS = {
    "decode": Work(1, 64),
    "prefill 512": Work(0, 512, prefill=True),
    "16 sequences": Work(1, 16, sequences=16),
    "prefill 4096": Work(0, 4096, prefill=True),
    "decode at 4096": Work(4096, 32),
}


class Jaxllm:
    """Through `LLM.generate` with the sampler and settings of `jaxllm generate`."""

    def __init__(self, llm: jaxllm.LLM) -> None:
        self.llm, self.text = llm, _random_tokens()

    def __call__(self, work: Work) -> float:
        options = {**LLAMA_CPP_DEFAULTS, "ignore_eos": True, "n": work.sequences}
        if work.prefill:
            self.text = _random_tokens()  # which no cache holds
            [out] = self.llm.generate([self.text[: work.tokens]], max_tokens=1, **options)
            return out.timings["prompt_per_second"]
        outs = self.llm.generate([self.text[: work.depth]], max_tokens=work.tokens + 1, **options)
        return work.sequences * min(out.timings["predicted_per_second"] for out in outs)


class Peer:
    def __init__(self, evaluate: peers.Evaluate, recurrent: bool) -> None:
        self.recurrent = recurrent
        self.evaluate, self.text, self.held = evaluate, _random_tokens(), 0

    def __call__(self, work: Work) -> float:
        # A recurrent state cannot go back to the depth, so it is reached afresh.
        if work.depth and (self.held < work.depth or work.sequences > 1 or self.recurrent):
            self.evaluate(self.text[: work.depth], 0, work.sequences)
        self.held = work.depth + work.tokens
        step, started = work.tokens if work.prefill else 1, time.perf_counter()
        for start in range(work.depth, self.held, step):
            self.evaluate(self.text[start : start + step], start, work.sequences)
        return work.sequences * work.tokens / (time.perf_counter() - started)


class Memory(NamedTuple):
    """An engine that only reads as many bytes as the weights have."""

    nbytes: int
    threads: int

    def __call__(self, work: Work) -> float:
        return sustained_read_bandwidth(self.threads) / self.nbytes


def _random_tokens() -> list[int]:
    return np.random.default_rng().integers(1000, 20000, 8192).tolist()


def in_turns(contestants: dict[str, Callable], work: Work, rounds: int) -> dict[str, list[float]]:
    """Tokens a second in each round. A peer that is far behind another after one round retires."""
    rates: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, results in rates.items():
            time.sleep(0.05)  # for the last one's threads to stop spinning
            results.append(contestants[name](work))
        best = max(rates[name][0] for name in rates if name.startswith("llama.cpp"))
        rates = {
            name: results
            for name, results in rates.items()
            if not name.startswith("llama.cpp") or results[0] > 0.85 * best
        }
    return rates


@click.command(help=__doc__)
@click.option("-m", "model", required=True, help="A hub name, a folder, or a shape in configs/.")
@click.option("-w", "kinds", type=click.Choice(FILE_TYPES), multiple=True, default=["bf16"])
@click.option("--work", "names", type=click.Choice(WORKS), multiple=True, default=[*WORKS][:2])
@click.option("-t", "threads", default=default_threads())
@click.option("-r", "rounds", default=3, help="Of a prefill; a decode gets two more.")
@click.option("--instruction-set", help="Such as avx2; build the peer for the same.")
@click.option("--transformers", is_flag=True, help="Time it too, on the unquantized weights.")
def main(
    model: str,
    kinds: list[str],
    names: list[str],
    threads: int,
    rounds: int,
    instruction_set: str | None,
    transformers: bool,
) -> None:
    works = {name: WORKS[name] for name in names}
    slots = max(work.sequences for work in works.values())
    cells = max(work.depth + work.tokens for work in works.values())
    backend = CpuKernels(instruction_set) if instruction_set else "cpu"
    for weights in kinds:
        file = gguf_of(model, weights)
        llm = jaxllm.load(file, slots=slots, threads=threads, backend=backend, progress=False)
        contestants: dict[str, Callable] = {"jaxllm": Jaxllm(llm)}
        recurrent = llm.model.config.has_sequence_state
        for name, flash in {"llama.cpp": False, "llama.cpp, flash": True}.items():
            evaluate = peers.llama_cpp(str(file), threads, flash, cells, slots)
            contestants[name] = Peer(evaluate, recurrent)
        if transformers:
            contestants["transformers"] = Peer(
                peers.transformers(str(folder_of(model)), threads), recurrent
            )
        for name, work in works.items():
            for who, contestant in contestants.items():  # compiles, and brings the weights in
                contestant(work._replace(tokens=512 if work.prefill and who == "jaxllm" else 4))
            ceiling = {"memory": Memory(llm.model.nbytes, threads)} if name == "decode" else {}
            rates = in_turns(contestants | ceiling, work, rounds + 2 * (not work.prefill))
            medians = {who: statistics.median(results) for who, results in rates.items()}
            peer = max((who for who in rates if who.startswith("llama.cpp")), key=medians.get)
            figures = medians | {"ratio": np.median(np.divide(rates["jaxllm"], rates[peer]))}
            if ceiling:
                figures["bandwidth"] = np.median(np.divide(rates["jaxllm"], rates["memory"]))
            line = {"model": Path(model).name, "weights": weights, "work": name}
            print(json.dumps(line | {key: round(x, 2) for key, x in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
