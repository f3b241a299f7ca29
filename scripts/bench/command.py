"""Times a whole `jaxllm generate`, in turns with a Python process that does the same on llama.cpp.

    python -m scripts.bench.command -m HuggingFaceTB/SmolLM2-360M-Instruct

Then it sets the decode rate that a short `generate` reports beside that of `jaxllm bench`. Every
command has run once before it is timed.
"""

import functools
import json
import re
import subprocess
import sys
import time
from typing import Any

import click

from jaxllm.kernels.cpu.library import default_threads
from scripts.bench.compare import FLASH
from scripts.bench.measure import in_turns
from scripts.bench.model_files import FILE_TYPES, gguf_of

PROMPT = "Once upon a time"
# Its sampler's defaults are those of `jaxllm generate`. It streams, and ignores the end of text.
PEER = """
import itertools, sys
from llama_cpp import Llama

path, prompt, count, threads, flash = *sys.argv[1:3], *map(int, sys.argv[3:])
settings = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": bool(flash)}
llm = Llama(path, n_ctx=count + 64, seed=1, verbose=False, **settings)
for token in itertools.islice(llm.generate(llm.tokenize(prompt.encode())), count):
    sys.stdout.buffer.write(llm.detokenize([token]))
    sys.stdout.flush()
"""


def python(*arguments: Any) -> subprocess.CompletedProcess:
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, errors="replace", stdin=subprocess.DEVNULL)
    if done.returncode:
        raise click.ClickException(done.stderr)
    return done


def seconds(*arguments: Any) -> float:
    started = time.perf_counter()
    python(*arguments)
    return time.perf_counter() - started


@click.command(help=__doc__)
@click.option("-m", "model", required=True, help="A hub name, a folder, or a shape in configs/.")
@click.option("-w", "weights", type=click.Choice(FILE_TYPES), default="q4_0")
@click.option("-n", "count", default=256, help="Tokens of the whole command.")
@click.option("--short", default=64, help="Tokens of the short one.")
@click.option("-t", "threads", default=default_threads())
@click.option("-r", "rounds", default=3)
def main(model: str, weights: str, count: int, short: int, threads: int, rounds: int) -> None:
    file = gguf_of(model, weights)
    shared = ["-m", file, "-t", threads]
    generate = ["-m", "jaxllm", "generate", *shared, "-p", PROMPT, "--seed", 1, "--ignore-eos"]
    peers = {
        name: functools.partial(seconds, "-c", PEER, file, PROMPT, count, threads, int(flash))
        for name, flash in FLASH.items()
    }
    faster = min(peers, key=lambda name: min(peers[name]() for _ in range(min(rounds, 2))))
    ours = functools.partial(seconds, *generate, "-n", count)
    in_turns({faster: peers[faster], "jaxllm generate": ours}, "s", rounds)

    def bench() -> float:
        sizes = ["-p", 4, "-n", short, "--json"]
        report = python("-m", "jaxllm", "bench", *shared, *sizes).stdout
        return json.loads(report)["decode_per_second"]

    def reported() -> float:
        [rate] = re.findall(r"generated at ([\d.]+)/s", python(*generate, "-n", short).stderr)
        return float(rate)

    in_turns({"jaxllm bench": bench, f"generate -n {short}": reported}, "tokens/s", rounds)


if __name__ == "__main__":
    main()
