"""Times a batch whose requests have adapters or steering vectors, in turns with a plain one.

python -m scripts.bench.variants -m HuggingFaceTB/SmolLM2-135M-Instruct
"""

import statistics
import tempfile
import time
from pathlib import Path

import click
import numpy as np

import jaxllm


def adapters(model: str, ranks: tuple[int, ...], folder: Path) -> dict[str, Path]:
    """One of each rank, on every linear layer."""
    llm = jaxllm.load(model, context=16, progress=False)
    plain, folders = llm.model, {str(number): folder / str(number) for number in range(len(ranks))}
    for seed, (rank, path) in enumerate(zip(ranks, folders.values(), strict=True)):
        llm.update(plain.with_lora(rank=rank, seed=seed))
        llm.save_adapter(path)
    return folders


def speed(llm: jaxllm.LLM, options: list[dict], max_tokens: int) -> float:
    """Tokens a second."""
    requests = [{"prompt": [5 + row], **own} for row, own in enumerate(options)]
    started = time.perf_counter()
    llm.generate(requests, seed=0, ignore_eos=True, max_tokens=max_tokens)
    return len(requests) * max_tokens / (time.perf_counter() - started)


@click.command(help=__doc__)
@click.option("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("-n", "--max-tokens", default=64)
@click.option("-r", "--rounds", default=3, help="After one that compiles.")
@click.option("--rank", "ranks", multiple=True, default=[8] * 4, help="One for each request.")
def main(model: str, max_tokens: int, rounds: int, ranks: tuple[int, ...]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        lora = adapters(model, ranks, Path(folder))
        llm = jaxllm.load(model, context=max_tokens + 1, lora=lora, progress=False)
    vectors = np.random.default_rng(0).normal(size=(len(ranks), llm.model.config.hidden_size))
    works: dict[str, list[dict]] = {
        "neither": [{} for _ in ranks],
        "one adapter for all": [{"lora": "0"} for _ in ranks],
        "an adapter each": [{"lora": name} for name in llm.adapters],
        "a vector each": [{"steer": {"layers.0.residual": vector}} for vector in vectors],
    }
    _, *turns = ([speed(llm, x, max_tokens) for x in works.values()] for _ in range(rounds + 1))
    print(f"| {len(ranks)} requests with | Tokens/s |\n|---|---|")
    for name, speeds in zip(works, zip(*turns, strict=True), strict=True):
        print(f"| {name} | {statistics.median(speeds):.1f} |")


if __name__ == "__main__":
    main()
