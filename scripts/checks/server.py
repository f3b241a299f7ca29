"""The server's long and timed checks. Each starts its own server on loopback.

python -m scripts.checks.server soak
python -m scripts.checks.server throughput
"""

import json
import random
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click
import httpx

import jaxllm
from scripts.bench.measure import MEDIUM, SMALL, in_turns
from scripts.bench.schemas import random_schema
from scripts.bench.servers import JAXLLM_SERVE, serving

SOAK_CONTEXT = 128
WORDS = ("once", "upon", "a", "time", "the", "river", "wrote", "small", "letters", "home")

main = click.Group(help=__doc__)


def visit(client: httpx.Client, rng: random.Random) -> str:
    """Sends one random request, and says how it ended."""
    text = " ".join(rng.choices(WORDS, k=rng.randint(1, SOAK_CONTEXT)))
    request = {"context_shift": True, "n_keep": rng.randint(0, 16), "mirostat": rng.randint(0, 2)}
    rolling = {"n_predict": rng.randint(SOAK_CONTEXT, 2 * SOAK_CONTEXT), "ignore_eos": True}
    turn = {"messages": [{"role": "user", "content": text}], "max_tokens": 40}
    path, fields = rng.choice(
        [
            *[("/completion", {"prompt": text, **rolling})] * 2,
            ("/v1/completions", {"prompt": text, "n": 2, "echo": True, "logprobs": 3}),
            ("/v1/chat/completions", turn | {"json_schema": random_schema(rng.randrange(10**6))}),
        ]
    )
    leaves = rng.random() < 0.2
    request |= fields | {"stream": leaves or rng.random() < 0.5}
    with client.stream("POST", path, json=request) as response:
        if not response.is_success:
            return f"failed with {response.status_code}"
        outcome = "finished"
        for line in response.iter_lines():
            if line.startswith('data: {"error"'):
                return "failed in mid-stream"
            if leaves:
                return "disconnected"
            if '"truncated":true' in line:
                outcome = "finished, shifted"
    return outcome


@main.command()
@click.option("-m", "--model", default=SMALL)
@click.option("--seconds", default=600)
@click.option("--clients", default=16)
def soak(model: str, seconds: int, clients: int) -> None:
    """Mixed traffic with rolling contexts. Fails on any error, or if memory grows by 5%."""
    flags = "-c", SOAK_CONTEXT, "-np", 8, "--cells", 768
    with serving(*JAXLLM_SERVE, "-m", model, *flags) as (client, process):
        end = time.monotonic() + seconds

        def keep_visiting(seed: int) -> Counter[str]:
            rng, outcomes = random.Random(seed), Counter[str]()
            while time.monotonic() < end:
                outcomes[visit(client, rng)] += 1
            return outcomes

        sizes = []
        with ThreadPoolExecutor(clients) as threads:
            results = threads.map(keep_visiting, range(clients))
            for _ in range(100):
                time.sleep(seconds / 100)
                sizes.append(process.memory_info().rss / 1e6)
            outcomes = sum(results, Counter[str]())
        time.sleep(2)  # for the last disconnects to arrive
        running = sum(x["running"] for x in client.get("/cells").json()["sequences"])

    fifths = [statistics.median(sizes[start : start + 20]) for start in range(0, 100, 20)]
    print(dict(outcomes), f"and {running} still running")
    print("resident MB in each fifth of the run:", ", ".join(f"{size:.0f}" for size in fifths))
    if running or any(name.startswith("failed") for name in outcomes):
        raise click.ClickException("a request failed, or was left running")
    if not outcomes["finished, shifted"]:
        raise click.ClickException("no context rolled; run for longer")
    if fifths[-1] > 1.05 * fifths[1]:  # the first fifth fills the caches
        raise click.ClickException("memory grew")


@main.command()
@click.option("-m", "--model", default=MEDIUM)
@click.option("--requests", default=16)
@click.option("--tokens", default=128)
@click.option("--rounds", default=5)
def throughput(model: str, requests: int, tokens: int, rounds: int) -> None:
    """Total tokens a second in 8 slots: the library, and one client for each request."""
    options: dict[str, Any] = {"max_tokens": tokens, "seed": 1, "ignore_eos": True}
    rng = random.Random(0)

    def prompts() -> list[list[int]]:
        """New ones each time, so that neither side has them cached."""
        return [rng.choices(range(10, 300), k=16) for _ in range(requests)]

    llm = jaxllm.load(model, context=1024, slots=8)
    server = serving(*JAXLLM_SERVE, "-m", model, "-c", 1024, "-np", 8)
    with server as (client, _), ThreadPoolExecutor(requests) as pool:

        def in_process() -> float:
            started = time.perf_counter()
            made = sum(len(out.tokens) for out in llm.generate(prompts(), **options))
            return made / (time.perf_counter() - started)

        def over_http(stream: bool) -> float:
            def ask(prompt: list[int]) -> int:
                how = {"stream": stream, "stream_options": {"include_usage": True}}
                text = client.post("/v1/completions", json=options | how | {"prompt": prompt}).text
                last = text.split("\n\n")[-3].removeprefix("data: ") if stream else text
                return json.loads(last)["usage"]["completion_tokens"]

            started = time.perf_counter()
            return sum(pool.map(ask, prompts())) / (time.perf_counter() - started)

        jobs = {
            "library": in_process,
            "HTTP": lambda: over_http(False),
            "HTTP, streamed": lambda: over_http(True),
        }
        in_turns(jobs, "tokens/s", rounds)


if __name__ == "__main__":
    main()
