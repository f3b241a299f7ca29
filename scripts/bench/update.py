"""Times `LLM.update`, and reading the fingerprint after it, in decode steps of one sequence.

    python -m scripts.bench.update -m HuggingFaceTB/SmolLM2-135M-Instruct

Each update includes setting up the empty cache that the next request needs.
"""

from functools import partial

import click
import jax

import jaxllm
from scripts.bench.gradients import seconds

STEPS = 50


@click.command(help=__doc__)
@click.option("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("-c", "--context", default=512)
@click.option("-r", "--repeats", default=5, help="After one that compiles.")
def main(model: str, context: int, repeats: int) -> None:
    llm = jaxllm.load(model, context=context, progress=False)
    weights = llm.model.params()

    def update(weights: dict[str, jax.Array]) -> object:
        with jax.transfer_guard_device_to_host("disallow_explicit"):
            llm.update(weights)
        llm.engine.stats()
        return llm.model

    runs = {
        "update of all weights": partial(update, weights),
        "update of one layer": partial(update, llm.model.params("layers.0.*")),
        "fingerprint": lambda: llm.fingerprint,
        "decode": partial(llm.generate, [[0]], max_tokens=STEPS, ignore_eos=True),
    }
    times = seconds(runs, repeats)
    step = times.pop("decode") / STEPS
    print("| Work | ms | Decode steps |\n|---|---|---|")
    for name, spent in {"decode step": step, **times}.items():
        print(f"| {name} | {1000 * spent:.1f} | {spent / step:.1f} |")


if __name__ == "__main__":
    main()
