"""Times jaxllm beside llama.cpp and other engines, in turns, with the same threads.

    python -m scripts.bench.compare -m HuggingFaceTB/SmolLM2-360M-Instruct -w bf16 -w q8_0

It needs the `bench` extra, and prints a line of JSON for each figure. llama.cpp counts with the
better of flash attention on and off. docs/benchmarks.md has the method.
"""

import contextlib
import functools
import json
import statistics
import time
from pathlib import Path
from typing import Any

import click
import numpy as np

import jaxllm
from jaxllm.kernels import ARITHMETICS, CpuKernels, FastCpuKernels
from jaxllm.kernels.cpu.library import default_threads
from scripts.bench import peers
from scripts.bench.contestants import Contestant, Jaxllm, Memory, OtherEngine, Peer, Round, Work
from scripts.bench.model_files import FILE_TYPES, folder_of, gguf_of
from scripts.bench.other_engines import BITS, ENGINES, engines_for

WORKS = {
    "decode": Work(1, 64),
    "prefill 512": Work(0, 512, prefill=True),
    "16 sequences": Work(1, 16, sequences=16),
    "prefill 4096": Work(0, 4096, prefill=True),
    "decode at 4096": Work(4096, 32),
}
FLASH = {"llama.cpp": False, "llama.cpp, flash": True}
UNIFIED = {f"{who}, unified": flash for who, flash in FLASH.items()}  # llama-server's --kv-unified
# Only the fastest of each team counts. Its ratio has this key in the figures.
TEAMS = {"ratio": FLASH | UNIFIED, "other ratio": ENGINES}
Rates = dict[str, list[float]]  # each contestant's tokens a second, round by round


def behind(rates: Rates, share: float) -> set[str]:
    """Those whose best round is under that share of the best in their team."""
    bests = [{who: max(rates[who]) for who in team if who in rates} for team in TEAMS.values()]
    return {who for best in bests for who in best if best[who] < share * max(best.values())}


def in_turns(runs: dict[str, Round], rounds: int) -> Rates:
    """A peer retires when it is far behind a teammate, or somewhat behind after two rounds."""
    rates: Rates = {who: [] for who in runs}
    retired: set[str] = set()
    for number in range(rounds):
        for who, run in runs.items():
            if who not in retired:
                time.sleep(0.1)  # for the last one's threads to stop spinning
                rates[who].append(run())
        retired |= behind(rates, 0.9 if number else 0.7)
    return rates


def figures(rates: Rates, ours: str) -> dict[str, Any]:
    """Medians, and for each team the median over rounds of our ratio to its fastest."""

    def ratio(who: str) -> float:
        return round(float(np.median(np.divide(rates[ours], rates[who]))), 2)

    medians = {who: round(statistics.median(results), 2) for who, results in rates.items()}
    found: dict[str, Any] = {}
    for key, team in TEAMS.items():
        if finishers := [who for who in team if len(rates.get(who, ())) == len(rates[ours])]:
            fastest = max(finishers, key=medians.__getitem__)
            found |= {key: ratio(fastest), key.replace("ratio", "peer"): fastest}
    if "memory" in rates:
        found["bandwidth"] = ratio("memory")
    return found | {"rates": medians}


def compare(contestants: dict[str, Contestant], names: list[str], rounds: int, **tags: str) -> None:
    hopeless: set[str] = set()
    for name in names:
        work = WORKS[name]
        absent = hopeless if work.depth > 1 else set()  # a depth takes long to reach
        entered = {who: x for who, x in contestants.items() if who not in absent}
        if name != "decode":
            del entered["memory"]
        turns = rounds if work.prefill or work.sequences > 1 else rounds + 2
        rates = in_turns({who: x.enter(work) for who, x in entered.items()}, turns)
        if name == "decode":
            hopeless = behind(rates, 0.5)
        sizes = {"megabytes": {who: round(x.nbytes / 1e6) for who, x in entered.items()}}
        for arithmetic in ARITHMETICS:
            if (ours := f"jaxllm, {arithmetic}") in rates:
                line = tags | {"work": name, "arithmetic": arithmetic} | figures(rates, ours)
                print(json.dumps(line | sizes), flush=True)


@click.command(help=__doc__)
@click.option("-m", "model", required=True, help="A hub name, a folder, or a shape in configs/.")
@click.option("-w", "kinds", type=click.Choice(FILE_TYPES), multiple=True, default=["bf16"])
@click.option("--work", "names", type=click.Choice(WORKS), multiple=True, default=[*WORKS][:2])
@click.option("-t", "threads", default=default_threads())
@click.option("-r", "rounds", default=3, help="The decode of one sequence gets two more.")
@click.option(
    "--arithmetic",
    "arithmetics",
    type=click.Choice(ARITHMETICS),
    multiple=True,
    default=["portable"],
    help="Give it twice for both. They differ only on bf16 weights.",
)
@click.option("--instruction-set", help="Such as avx2; build the peer for the same.")
@click.option("--others", is_flag=True, help="Time OpenVINO GenAI and ONNX Runtime GenAI too.")
@click.option("--transformers", is_flag=True, help="Time it too, on the unquantized weights.")
def main(
    model: str,
    kinds: list[str],
    names: list[str],
    threads: int,
    rounds: int,
    arithmetics: list[str],
    instruction_set: str | None,
    others: bool,
    transformers: bool,
) -> None:
    if others and (unlike := set(kinds) - set(BITS)):
        raise click.UsageError(f"the other engines have no weights of the size of {min(unlike)}")
    slots = max(WORKS[name].sequences for name in names)

    def load(file: Path, arithmetic: str) -> jaxllm.LLM:
        kernels = FastCpuKernels if arithmetic == "fast" else CpuKernels
        backend = kernels(instruction_set) if instruction_set else kernels()
        return jaxllm.load(file, slots=slots, threads=threads, backend=backend, progress=False)

    def run(weights: str, stack: contextlib.ExitStack) -> None:
        file = gguf_of(model, weights)
        llms = {f"jaxllm, {x}": load(file, x) for x in arithmetics}
        contestants: dict[str, Contestant] = {who: Jaxllm(llm) for who, llm in llms.items()}
        ours = next(iter(llms.values())).model
        recurrent, llama = ours.config.has_sequence_state, peers.LlamaCpp(str(file), threads)
        for who, flash in FLASH.items():
            contestants[who] = Peer(functools.partial(llama.open, flash), llama.nbytes, recurrent)
        for who in engines_for(weights) if others else ():
            engine = OtherEngine(who, model, weights, threads)
            contestants[who] = stack.enter_context(contextlib.closing(engine))
        if transformers:
            evaluate, nbytes = peers.transformers(str(folder_of(model)), threads)
            contestants["transformers"] = Peer(lambda *_: evaluate, nbytes, recurrent)
        contestants["memory"] = Memory(ours.bytes_read(1), threads)
        compare(contestants, names, rounds, model=Path(model).name, weights=weights)

    for weights in kinds:
        with contextlib.ExitStack() as stack:
            run(weights, stack)


if __name__ == "__main__":
    main()
