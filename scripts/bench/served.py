"""Times `jaxllm serve` beside llama-server, in turns, under the same streaming clients.

    python -m scripts.bench.served -m HuggingFaceTB/SmolLM2-360M-Instruct --llama-server PATH

Every prompt is a shared prefix and a question of its own. Each client sends its next request when
the last one ends. It prints a line of JSON, as compare.py does.
"""

import contextlib
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import click
import httpx
import numpy as np

from jaxllm.kernels import ARITHMETICS
from jaxllm.kernels.cpu.library import default_threads
from jaxllm.options import LLAMA_CPP_DEFAULTS
from scripts.bench.compare import FLASH, UNIFIED, figures, in_turns
from scripts.bench.model_files import FILE_TYPES, gguf_of
from scripts.bench.servers import JAXLLM_SERVE, serving

LENGTHS = (8, 16, 32, 64, 96)  # of questions and of replies
TOKENS = range(300, 1000)  # past the single bytes, which a stream holds back until they are text


class Reply(NamedTuple):
    first_token: float  # seconds after the request was sent
    tokens: int
    cached: int  # tokens of the prompt


def ask(client: httpx.Client, prompt: list[int], length: int) -> Reply:
    request = {"prompt": prompt, "n_predict": length, "ignore_eos": True, "stream": True, "seed": 1}
    started, arrivals = time.perf_counter(), []
    with client.stream("POST", "/completion", json=request | LLAMA_CPP_DEFAULTS) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: "):
                arrivals.append((time.perf_counter() - started, line))
    timings = json.loads(arrivals[-1][1].removeprefix("data: ")).get("timings", {})
    if timings.get("predicted_n") != length:
        raise click.ClickException(f"a reply of {length} tokens ended with {arrivals[-1][1]}")
    return Reply(arrivals[0][0], length, timings["cache_n"])


class Traffic:
    """One server's clients. Each server gets the same requests in the same round."""

    def __init__(self, client: httpx.Client, clients: int, requests: int, prefix: int) -> None:
        self.client, self.clients, self.requests = client, clients, requests
        self.rng = random.Random(0)
        self.prefix = self.rng.choices(TOKENS, k=prefix)
        self.replies: list[Reply] = []
        # This compiles, and leaves the prefix in each of llama-server's slots.
        self._send([[self._request(8, 8 + number)] for number in range(clients)])

    def __call__(self) -> float:
        """A round's tokens a second. Its lengths are those of every round, and its text is new."""
        lengths = random.Random(0)
        plans = [
            [self._request(*lengths.choices(LENGTHS, k=2)) for _ in range(self.requests)]
            for _ in range(self.clients)
        ]
        started, replies = time.perf_counter(), self._send(plans)
        self.replies += replies
        return sum(reply.tokens for reply in replies) / (time.perf_counter() - started)

    def summary(self) -> dict[str, Any]:
        seconds, _, cached = np.transpose(self.replies)
        median, slow = np.percentile(seconds, [50, 90]).round(3)
        return {"median": median, "90th percentile": slow, "cached tokens": cached.mean().round()}

    def _request(self, question: int, reply: int) -> tuple[list[int], int]:
        return self.prefix + self.rng.choices(TOKENS, k=question), reply

    def _send(self, plans: list[list[tuple[list[int], int]]]) -> list[Reply]:
        with ThreadPoolExecutor(self.clients) as pool:
            replies = pool.map(lambda plan: [ask(self.client, *x) for x in plan], plans)
            return [reply for own in replies for reply in own]


@click.command(help=__doc__)
@click.option("-m", "model", required=True, help="A hub name, a folder, or a shape in configs/.")
@click.option("-w", "weights", type=click.Choice(FILE_TYPES), default="q4_k_m")
@click.option("--llama-server", type=click.Path(exists=True), help="Without it, jaxllm runs alone.")
@click.option("--arithmetic", type=click.Choice(ARITHMETICS), default="portable")
@click.option("--clients", default=16)
@click.option("--requests", default=2, help="From each client, in each round.")
@click.option("--prefix", default=256, help="Tokens that all prompts share.")
@click.option("-t", "threads", default=default_threads())
@click.option("-r", "rounds", default=3)
def main(
    model: str,
    weights: str,
    llama_server: str | None,
    arithmetic: str,
    clients: int,
    requests: int,
    prefix: int,
    threads: int,
    rounds: int,
) -> None:
    ours, context = f"jaxllm, {arithmetic}", prefix + 2 * max(LENGTHS) + clients
    commands = {ours: [*JAXLLM_SERVE, "-c", context, "--arithmetic", arithmetic]}
    for who, flash in (FLASH | UNIFIED).items() if llama_server else ():
        # Its context is that of all slots. Each keeps the prefix, so it needs no copies in RAM.
        sizes = ["-c", context * clients, "--cache-ram", 0]
        sizes += ["--kv-unified"] if who in UNIFIED else []
        quiet = ["--offline", "--no-webui", "--log-verbosity", 1]
        commands[who] = [llama_server, *sizes, *quiet, "-fa", "on" if flash else "off"]
    shared = ["-m", gguf_of(model, weights), "-np", clients, "-t", threads]
    with contextlib.ExitStack() as stack:
        traffic = {}
        for who, command in commands.items():
            client, _ = stack.enter_context(serving(*command, *shared))
            traffic[who] = Traffic(client, clients, requests, prefix)
        rates = in_turns(traffic, rounds)
    line = {"model": Path(model).name, "weights": weights, "work": f"{clients} clients"}
    line |= {"arithmetic": arithmetic} | figures(rates, ours)
    print(json.dumps(line | {"first token": {who: x.summary() for who, x in traffic.items()}}))


if __name__ == "__main__":
    main()
