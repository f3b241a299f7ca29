"""Times a plain request alone, and beside each kind of request that could stall it.

Then sends oversized requests to a server whose memory is capped (on Linux).

python -m scripts.bench.stalls -m HuggingFaceTB/SmolLM2-135M-Instruct -c 131072
"""

import contextlib
import itertools
import json
import statistics
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import click
import httpx
import psutil

import jaxllm
from scripts.bench.servers import JAXLLM_SERVE, serving

MOST_SLOWDOWN, MOST_SECONDS = 2.0, 0.5
PLAIN = {"prompt": "Once upon a time", "seed": 1, "ignore_eos": True}
AMBIGUOUS = 'root ::= item+\nitem ::= [a-z ]+ | "(" root ")"'
SENTENCE = "The farmer counted his sheep twice, and found that 17 had wandered off. "
_MEGABYTE = 10**6


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median(call: Callable[[], object], repeats: int) -> float:
    call()  # which may compile a new shape
    return statistics.median(seconds(call) for _ in range(repeats))


@contextlib.contextmanager
def beside(neighbour: Generator[object, None, None], head_start: int) -> Iterator[None]:
    """Takes so many of its items, and then goes on taking them on a thread."""
    done = threading.Event()

    def go_on() -> None:
        for _ in neighbour:
            if done.is_set():
                return
        raise click.ClickException("the neighbour ended too soon")

    list(itertools.islice(neighbour, head_start))
    with ThreadPoolExecutor(1) as thread, contextlib.closing(neighbour):
        running = thread.submit(go_on)
        try:
            yield
        finally:
            done.set()
            running.result()


def streamed(client: httpx.Client, **fields: object) -> Generator[str, None, None]:
    with client.stream("POST", "/completion", json=PLAIN | fields | {"stream": True}) as response:
        yield from filter(None, response.raise_for_status().iter_lines())


def oversized(client: httpx.Client, size: int) -> Generator[float, None, None]:
    """The seconds that each refusal takes, on one route after another."""
    text = SENTENCE * (size // len(SENTENCE))
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    routes = {
        "/v1/chat/completions": chat,
        "/v1/messages": chat,
        "/v1/completions": {"prompt": text},
        "/completion": {"prompt": text},
        "/v1/responses": {"input": text},
    }
    bodies = [(route, json.dumps(fields).encode()) for route, fields in routes.items()]
    for route, body in itertools.cycle(bodies):
        start = time.perf_counter()
        response = client.post(route, content=body)
        if "prompt is too long" not in response.text:
            raise click.ClickException(f"{route} answered {response.text:.200}")
        yield time.perf_counter() - start


@contextlib.contextmanager
def capped(server: psutil.Process, more: int) -> Iterator[None]:
    if not hasattr(server, "rlimit"):
        click.echo("this system cannot cap the server's memory")
        yield
        return
    usual = server.rlimit(psutil.RLIMIT_DATA)
    server.rlimit(psutil.RLIMIT_DATA, (server.memory_info().data + more, usual[1]))
    yield
    server.rlimit(psutil.RLIMIT_DATA, usual)


def report(name: str, alone: float, together: float) -> bool:
    ratio = together / alone
    click.echo(f"{name:22}{alone:7.3f} s alone{together:8.3f} s beside it{ratio:7.2f} times")
    return ratio <= MOST_SLOWDOWN


@click.command(help=__doc__)
@click.option("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("-c", "--context", default=8192)
@click.option("-n", "--tokens", default=32, help="Of the plain request.")
@click.option("--repeats", default=9)
@click.option("--head-start", default=35, help="Tokens of the grammar; ten times as many of stops.")
@click.option("--refusals", default=20)
@click.option("--cap", default=256, help="Megabytes that the server may add to its memory.")
def main(
    model: str, context: int, tokens: int, repeats: int, head_start: int, refusals: int, cap: int
) -> None:
    passed = []
    with serving(*JAXLLM_SERVE, "-m", model, "-c", context, "--cells", context) as (client, server):
        before = server.memory_info().rss
        with capped(server, cap * _MEGABYTE):
            times = itertools.islice(oversized(client, 4 * _MEGABYTE), refusals)
            each = [(x, (server.memory_info().rss - before) / _MEGABYTE) for x in times]
        click.echo("seconds of each refusal: " + " ".join(f"{x:.2f}" for x, _ in each))
        click.echo("MB more resident after it: " + " ".join(f"{x:.0f}" for _, x in each))
        passed.append(max(each)[0] < MOST_SECONDS)

        def plain() -> None:
            client.post("/completion", json=PLAIN | {"n_predict": tokens}).raise_for_status()

        # The text is the start of every stop string, so all of it is held back.
        stops = ["a" * 4090 + f"b{number}" for number in range(256)]
        stopping = streamed(client, stop=stops, logit_bias=[["aaaa", 100]], repeat_penalty=1)
        for name, neighbour, start in (
            ("an ordinary stream", streamed(client), head_start),  # for comparison
            ("an ambiguous grammar", streamed(client, grammar=AMBIGUOUS), head_start),
            ("4 MB prompts", oversized(client, 4 * _MEGABYTE), 1),
            ("256 long stop strings", stopping, 10 * head_start),
        ):
            alone = median(plain, repeats)
            with beside(neighbour, start):
                passed.append(report(name, alone, median(plain, repeats)))

    llm = jaxllm.load(model, context=context, cells=context, progress=False)
    generate = partial(llm.generate, [PLAIN], max_tokens=tokens)
    alone = median(generate, repeats)
    streams = [llm.stream(f"Story {number}:", ignore_eos=True) for number in range(8)]
    for stream in streams:
        next(stream)
    passed.append(report("8 unread streams", alone, median(generate, repeats)))
    if not all(passed):
        raise click.ClickException(
            f"the limits are {MOST_SLOWDOWN} times as long, and {MOST_SECONDS} s for a refusal"
        )


if __name__ == "__main__":
    main()
