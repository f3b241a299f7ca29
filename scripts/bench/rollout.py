"""Times `rollout` beside `generate`, in turns. Both must draw the same tokens.

python -m scripts.bench.rollout -m HuggingFaceTB/SmolLM2-135M-Instruct
"""

import statistics
import time
from typing import NamedTuple

import click
import jax
import numpy as np

import jaxllm


class Work(NamedTuple):
    prompts: int
    samples: int  # of each prompt
    shared: int  # tokens at the start of every prompt
    longest: int  # of the rest of a prompt, whose length is drawn
    stops: bool  # whether rows end at different times


WORKS = {
    "one row": Work(1, 1, 0, 32, False),
    "16 ragged prompts": Work(16, 1, 0, 128, False),
    "4 prompts, 4 samples each": Work(4, 4, 32, 32, False),
    "16 prompts with one long start": Work(16, 1, 256, 16, False),
    "16 rows that stop early": Work(16, 1, 0, 32, True),
}
SAMPLER = {"temperature": 0.8, "top_k": 40}


def speeds(llm: jaxllm.LLM, work: Work, max_tokens: int, seed: int) -> tuple[float, float]:
    """Tokens a second, of `generate` and then of `rollout`."""
    random, size = np.random.default_rng(seed), llm.model.config.vocab_size
    lengths = [work.longest, *random.integers(1, work.longest, work.prompts - 1)]
    start = random.integers(size, size=work.shared).tolist()
    prompts = [start + random.integers(size, size=length).tolist() for length in lengths]
    # With this bias, an end token comes within some tens of draws.
    ending = {"logit_bias": {min(llm.tokenizer.end_tokens): 8}} if work.stops else {}
    options = SAMPLER | (ending or {"ignore_eos": True})
    params, rows = llm.sampler_params(**options), [x for x in prompts for _ in range(work.samples)]
    settings = {"max_tokens": max_tokens, "stop_tokens": llm.tokenizer.end_tokens}
    settings["samples"] = list(range(work.samples)) * work.prompts

    llm.engine.evict()
    started = time.perf_counter()
    done = llm.generate(prompts, n=work.samples, seed=seed, max_tokens=max_tokens, **options)
    between = time.perf_counter()
    out = jax.device_get(jaxllm.rollout(llm.model, rows, None, params, seed, **settings))
    ended = time.perf_counter()
    if [row[row >= 0].tolist() for row in out.tokens] != [each.tokens for each in done]:
        raise click.ClickException("rollout and generate drew different tokens")
    return out.lengths.sum() / (between - started), out.lengths.sum() / (ended - between)


@click.command(help=__doc__)
@click.option("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("-n", "--max-tokens", default=64)
@click.option("-r", "--rounds", default=3, help="After one that compiles.")
@click.option("-w", "--work", "names", multiple=True, type=click.Choice(list(WORKS)))
def main(model: str, max_tokens: int, rounds: int, names: tuple[str, ...]) -> None:
    llm = jaxllm.load(model, context=512, slots=16, progress=False)
    print("| Work | `generate`, tokens/s | `rollout`, tokens/s | Ratio |\n|---|---|---|---|")
    for name in names or WORKS:
        _, *pairs = (speeds(llm, WORKS[name], max_tokens, seed) for seed in range(rounds + 1))
        theirs, ours = map(statistics.median, zip(*pairs, strict=True))
        ratio = statistics.median(ours / theirs for theirs, ours in pairs)
        print(f"| {name} | {theirs:.1f} | {ours:.1f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
