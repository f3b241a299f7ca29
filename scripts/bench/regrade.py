"""Times `jaxllm eval regrade` on stored samples of GSM8K's size, from the process's start.

python -m scripts.bench.regrade --samples 10000
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from jaxllm.evaluation import manifest, writing
from jaxllm.evaluation.folder import MANIFEST, data_files
from jaxllm.evaluation.grading import Grader, Record
from jaxllm.evaluation.items import items_of, read_data
from jaxllm.evaluation.task import Task

_ENDINGS = ["So she has {} left.", "The answer is ${}.00.", "$\\boxed{{{}}}$", "#### {}"]
_FORMULAS = ["\\frac{{\\sqrt{{{}}}}}{{2}}", "{}\\pi", "x^2+{}x+1", "({}, 2)", *["{}"] * 8]
_EACH = 8  # samples of an item


@click.command()
@click.option("--samples", default=10_000)
@click.option("--tokens", default=200, help="In each sample.")
@click.option("--formulas", is_flag=True, help="A third of the answers are no plain numbers.")
def main(samples: int, tokens: int, formulas: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        make_run(Path(folder), samples // _EACH, tokens, formulas)
        for match in ["math"] if formulas else ["number", "math", "exact"]:
            command = sys.executable, "-m", "jaxllm", "eval", "regrade", folder, "--match", match
            started = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            print(f"{samples} samples, --match {match}: {time.perf_counter() - started:.1f} s")


def make_run(folder: Path, count: int, tokens: int, formulas: bool) -> None:
    """Its outputs are made up, since regrading reads only their text."""
    rng = random.Random(0)
    settings = {"prompt": "{question}", "answer": "answer", "samples": _EACH}
    task = Task.parse(settings | {"sampling": {"temperature": 1}})
    forms, endings = (_FORMULAS, _ENDINGS[2:3]) if formulas else (["{}"], _ENDINGS)

    def written(number: int, error: int = 0) -> str:
        return forms[number % len(forms)].format(number + error)

    rows = [{"question": n, "answer": written(n)} for n in range(count)]
    items, grader = items_of(task, read_data(rows, [task])), Grader(task)

    def output(answer: int) -> Record:
        steps = (f"Then {n} + 7 = {n + 7} eggs.\n" for n in rng.choices(range(99), k=tokens // 12))
        return {
            "text": "".join(steps) + rng.choice(endings).format(written(answer, rng.randrange(3))),
            "finish_reason": "stop",
            "tokens": rng.choices(range(50_000), k=tokens),
            "logprobs": [-rng.expovariate(1) for _ in range(tokens)],
        }

    head = {"seed": 0, "prompt_hash": ""}
    records = (
        grader.graded(x, head | {"outputs": [output(x.row["question"]) for _ in range(_EACH)]})
        for x in items
    )
    files = data_files(items, [])
    description = manifest.describe_job(task, count, files, (1, 1))
    description |= {name: {} for name in ("model", "load", "versions", "machine")}
    writing.commit(folder, files | {MANIFEST: writing.pretty(description)}, records)


if __name__ == "__main__":
    main()
