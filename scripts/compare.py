"""Times jaxllm beside llama.cpp and transformers, in turns, on the same weights and threads.

    python -m scripts.compare -m HuggingFaceTB/SmolLM2-360M-Instruct -w bf16 -w q8_0

It needs the `bench` extra. llama.cpp counts with the better of flash attention on and off.
"""

import json
import statistics
import subprocess
import sys

import click

from jaxllm.kernels.cpu.library import default_threads
from scripts.model_files import FILE_TYPES, folder_of, gguf_of


def run(*arguments: object) -> dict[str, float]:
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return json.loads(done.stdout)


@click.command(help=__doc__)
@click.option("-m", "model", required=True, help="A hub name, a folder, or a shape in configs/.")
@click.option("-w", "kinds", type=click.Choice(FILE_TYPES), multiple=True, default=["bf16"])
@click.option("-t", "threads", default=default_threads())
@click.option("-p", "prompt", default=512)
@click.option("-n", "new", default=64)
@click.option("-d", "depth", default=1)
@click.option("-np", "sequences", default=1)
@click.option("-r", "rounds", default=3)
@click.option("--transformers/--no-transformers", default=True, help="On unquantized weights.")
def main(
    model: str,
    kinds: list[str],
    threads: int,
    prompt: int,
    new: int,
    depth: int,
    sequences: int,
    rounds: int,
    transformers: bool,
) -> None:
    work = ("-t", threads, "-p", prompt, "-n", new, "-d", depth, "-np", sequences)
    for weights in kinds:
        file = gguf_of(model, weights)
        commands = {
            "jaxllm": ("jaxllm", "bench", "--json", "-r", 1, "-m", file),
            "llama.cpp": ("scripts.peers", "llama.cpp", "-m", file),
            "llama.cpp-flash": ("scripts.peers", "llama.cpp-flash", "-m", file),
        }
        if transformers and weights == "bf16":
            commands["transformers"] = ("scripts.peers", "transformers", "-m", folder_of(model))
        runs = [{name: run(*x, *work) for name, x in commands.items()} for _ in range(rounds)]

        def median(name: str, figure: str, runs: list = runs) -> float:
            return statistics.median(results[name][figure] for results in runs)

        for phase in ("decode", "prefill"):
            rates = {name: median(name, f"{phase}_per_second") for name in commands}
            ratio = rates["jaxllm"] / max(rates["llama.cpp"], rates["llama.cpp-flash"])
            listed = ", ".join(f"{name} {rate:.1f}" for name, rate in rates.items())
            print(f"{weights} {phase}: {ratio:.2f}x llama.cpp ({listed} tokens/s)")
        print(
            f"{weights}: {median('jaxllm', 'share_of_bandwidth'):.0%} of "
            f"{median('jaxllm', 'read_gb_per_second'):.1f} GB/s, "
            f"overhead {median('jaxllm', 'overhead_share'):.1%}, "
            f"peak {median('jaxllm', 'peak_memory_mb'):.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
