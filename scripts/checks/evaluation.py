"""Evaluation on real models, against published figures and against other programs.

python -m scripts.checks.evaluation wikitext wikitext-2-test.txt
python -m scripts.checks.evaluation hellaswag hellaswag-val-400.jsonl
python -m scripts.checks.evaluation gsm8k gsm8k-test-200.jsonl
"""

import itertools
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np

from jaxllm.files.disk import read_text

GPT2, PUBLISHED = "openai-community/gpt2", 29.94
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GSM8K = Path(__file__).resolve().parents[2] / "configs" / "evals" / "gsm8k.toml"
NEAR_TIE = 0.02  # nats between two endings, which a 16-bit cache can turn round

main = click.Group(help=__doc__)


def command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "jaxllm", *map(str, arguments)]


def jaxllm(*arguments: object) -> str:
    return subprocess.run(command(*arguments), check=True, stdout=subprocess.PIPE, text=True).stdout


def require(holds: bool, claim: str) -> None:
    if not holds:
        raise click.ClickException(f"not so: {claim}")
    print(f"ok: {claim}", flush=True)


@main.command()
@click.argument("text")
@click.option("--windows", type=int, help="Check only this many, against transformers.")
def wikitext(text: str, windows: int | None) -> None:
    """GPT-2's perplexity, in windows of 1,024 with no overlap."""
    limit = ("--chunks", windows) if windows else ()
    figures = json.loads(jaxllm("perplexity", "-m", GPT2, "-f", text, "--json", *limit))
    print(figures)
    expected, tolerance = (by_transformers(text, windows), 0.002) if windows else (PUBLISHED, 0.02)
    found = figures["perplexity"]
    require(
        abs(found - expected) <= tolerance, f"{found:.4f} is within {tolerance} of {expected:.4f}"
    )


def by_transformers(text: str, windows: int) -> float:
    import torch
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(GPT2)(read_text(text)).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32)
    with torch.no_grad():
        rows = torch.tensor(tokens[: windows * 1024]).view(windows, 1, 1024)
        return math.exp(np.mean([model(row, labels=row).loss.item() for row in rows]))


@main.command()
@click.argument("data")
@click.option("--items", type=int, help="Only so many, spread evenly over the file.")
@click.option("--rounds", default=3, help="Time each this often, in turn, and take its best.")
@click.option("--hf-batch", "batches", multiple=True, default=[16], help="Sizes to try for hf.")
@click.option("--cache-type", default=None)
def hellaswag(
    data: str, items: int | None, rounds: int, batches: tuple[int, ...], cache_type: str | None
) -> None:
    """The real harness through jaxllm, and through its own back end in float32.

    Times are of the harness's whole evaluation, with the model loaded afresh for each round.
    jaxllm's include preparing its programs. Both have a thread for each core.
    """
    os.environ["HF_DATASETS_OFFLINE"] = "1"
    import lm_eval
    import torch
    from lm_eval.api.registry import get_model
    from lm_eval.tasks import TaskManager

    import jaxllm.evaluation.harness  # noqa: F401
    from jaxllm.kernels.cpu.library import default_threads

    torch.set_num_threads(default_threads())
    total = len(read_text(data).splitlines())
    chosen = np.linspace(0, total - 1, min(items or total, total), dtype=int).tolist()
    task = {
        "task": "local_hellaswag",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": data}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "endings",
        "doc_to_target": "label",
        "metric_list": [
            {"metric": name, "aggregation": "mean", "higher_is_better": True}
            for name in ("acc", "acc_norm")
        ],
    }
    picked = {task["task"]: chosen}
    contestants = {"jaxllm": ("jaxllm", {"cache_type": cache_type})} | {
        f"hf, batch {size}": ("hf", {"dtype": "float32", "device": "cpu", "batch_size": size})
        for size in batches
    }
    seconds, samples = dict.fromkeys(contestants, math.inf), {}
    for _, (name, (back_end, arguments)) in itertools.product(range(rounds), contestants.items()):
        model = get_model(back_end)(pretrained=MODEL, **arguments)
        tasks = {"tasks": [dict(task)], "task_manager": TaskManager(include_defaults=False)}
        started = time.perf_counter()
        results = lm_eval.simple_evaluate(model, samples=picked, bootstrap_iters=0, **tasks)
        seconds[name] = min(seconds[name], time.perf_counter() - started)
        samples[name], scores = results["samples"][task["task"]], results["results"][task["task"]]
        print(f"{name}: acc {scores['acc,none']:.4f}, acc_norm {scores['acc_norm,none']:.4f}")
    print({name: f"{x:.1f} s" for name, x in seconds.items()})
    ours = seconds.pop("jaxllm")
    peer = min(seconds, key=seconds.__getitem__)
    print(f"jaxllm is {seconds[peer] / ours:.2f} times as fast as {peer}")
    require(same_picks(samples["jaxllm"], samples[peer]), "the picks differ in near-ties at most")
    require(ours <= seconds[peer] / 3, "jaxllm takes at most a third of the time")


def same_picks(ours: list[dict], theirs: list[dict]) -> bool:
    """Lists each near-tie, and each item on which the two pick different endings."""
    agreed, largest, differing = True, 0.0, 0
    for pair in zip(ours, theirs, strict=True):
        doc = pair[0]["doc"]
        sums = np.array([[logprob for logprob, _ in x["filtered_resps"]] for x in pair])
        largest = max(largest, np.abs(sums[0] - sums[1]).max())
        lengths = np.array([len(ending) for ending in doc["endings"]])
        for metric, scale in ("acc", np.ones_like(lengths)), ("acc_norm", lengths):
            a, b = sums / scale
            mine, best = a.argmax(), b.argmax()
            rival = mine if mine != best else np.argsort(b)[-2]
            gap = (b[best] - b[rival]) * scale[rival]
            if gap < NEAR_TIE or mine != best:
                print(f"item {doc['id']}, {metric}: picks {mine} and {best}; hf's gap {gap:.4f}")
            differing += mine != best
            agreed &= mine == best or gap < NEAR_TIE
    print(f"{len(ours)} items, {differing} picks differ; log-likelihoods within {largest:.4f}")
    return agreed


@main.command()
@click.argument("data")
@click.option("--items", default=8)
@click.option("--tokens", default=48, help="The most in an answer.")
@click.option("--samples", default=2)
def gsm8k(data: str, items: int, tokens: int, samples: int) -> None:
    """One sampled run, made in every way that must not change a byte of it."""
    with tempfile.TemporaryDirectory() as scratch:
        root, lines = Path(scratch), read_text(data).splitlines()[:items]
        (root / "data.jsonl").write_text("\n".join(lines))
        (root / "shuffled.jsonl").write_text("\n".join(random.Random(0).sample(lines, len(lines))))

        def run(name: str, *flags: object) -> tuple[object, ...]:
            task = "--data", root / "data.jsonl", "-n", tokens, "--samples", samples
            return "eval", GSM8K, "-m", MODEL, "-c", 1024, *task, "-o", root / name, *flags

        print(jaxllm(*run("16 slots", "-np", 16)))
        expected = (root / "16 slots" / "results.jsonl").read_bytes()
        kept = kill_midway(
            command(*run("killed and resumed", "-np", 1)), root / "killed and resumed"
        )
        require(0 < kept < items, f"a kill left {kept} of {items} records")
        for part in "12":
            jaxllm(*run(part, "--split", f"{part}/2"))
        ways = {
            "1 slot": ("-np", 1),
            "a draft": ("-md", MODEL, "--draft-min", 3, "--draft-max", 3),
            "killed and resumed": (),
            "shuffled": ("--data", root / "shuffled.jsonl"),
        }
        for name, flags in ways.items():
            jaxllm(*run(name, *flags))
        jaxllm("eval", "merge", root / "1", root / "2", "-o", root / "split in two")
        for name in (*ways, "split in two"):
            same = (root / name / "results.jsonl").read_bytes() == expected
            require(same, f"{name}: the {len(expected)} bytes of 16 slots")


def kill_midway(arguments: list[str], folder: Path) -> int:
    """Kills a run as soon as it has written a record, and says how many it left."""
    partial = folder / "results.partial.jsonl"
    with subprocess.Popen(arguments) as process:
        while process.poll() is None and not (partial.exists() and partial.stat().st_size):
            time.sleep(0.02)
        process.kill()
    return partial.read_bytes().count(b"\n") if partial.exists() else 0


if __name__ == "__main__":
    main()
