"""Times this checkout beside another, in turns, to show what a change costs.

    python -m scripts.bench.checkouts ../other -m HuggingFaceTB/SmolLM2-360M-Instruct

The other checkout needs its kernels built. Both must draw the same tokens and log-probabilities.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

# Prompt length, new tokens and sequences.
WORKS = {"decode": (1, 65, 1), "prefill 512": (512, 1, 1), "16 sequences": (1, 17, 16)}
# It uses public names alone, so it runs in any release.
_WORKER = """
import json, sys, time
import jaxllm, numpy as np
llm = jaxllm.load(sys.argv[1], context=1024, slots=16, quantize=sys.argv[2] or None, progress=False)
for seed, length, new, n in map(json.loads, sys.stdin):
    prompt = np.random.default_rng(seed).integers(1000, 20000, length).tolist()
    started = time.perf_counter()
    outs = llm.generate([prompt], max_tokens=new, n=n, seed=seed, ignore_eos=True)
    seconds = time.perf_counter() - started
    print(json.dumps([seconds, [(x.tokens, x.logprobs, x.fingerprint) for x in outs]]), flush=True)
"""


def ratios(other: str, model: str, quantize: str, rounds: int) -> Iterator[tuple[str, float]]:
    """The other checkout's time over this one's, in each round of one pair of processes."""
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", _WORKER, model, quantize],
            cwd=checkout,
            env=os.environ | {"PYTHONPATH": checkout},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for checkout in (str(Path(__file__).resolve().parents[2]), other)
    ]

    def ask(worker: subprocess.Popen, *request: int) -> list:
        time.sleep(0.05)  # for the last one's threads to stop spinning
        print(json.dumps(request), file=worker.stdin, flush=True)
        return json.loads(worker.stdout.readline())

    for name, work in WORKS.items():
        for seed in range(rounds + 1):
            order = 1 if seed % 2 else -1
            ours, theirs = [ask(worker, seed, *work) for worker in workers[::order]][::order]
            if ours[1] != theirs[1]:
                raise click.ClickException(f"the two checkouts give other results for {name}")
            if seed:  # the first round compiles
                yield name, theirs[0] / ours[0]
    for worker in workers:
        worker.communicate()


@click.command(help=__doc__)
@click.argument("other", type=click.Path(exists=True, file_okay=False, resolve_path=True))
@click.option("-m", "model", required=True)
@click.option("--quantize", default="")
@click.option("-r", "rounds", default=6, help="For each pair of processes.")
@click.option("--pairs", default=5, help="Where its memory lands moves a process by a few percent.")
def main(pairs: int, **settings: Any) -> None:
    found = [each for _ in range(pairs) for each in ratios(**settings)]
    for work in WORKS:
        low, median, high = statistics.quantiles([x for name, x in found if name == work], n=4)
        click.echo(f"{work}: {median:.3f} times as fast (quartiles {low:.3f} and {high:.3f})")


if __name__ == "__main__":
    main()
