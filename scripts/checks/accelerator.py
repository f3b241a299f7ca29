"""Runs the kernel tests, the exactness checks and the benchmarks, and writes a report.

Start it through `scripts/check_accelerator`. Each part is a process with its own time limit, so a
crash or a hang costs that part alone. Time that one part leaves goes to those after it.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from jaxllm.files.disk import replacing
from scripts.checks.accelerator_report import Outcome, report

ROOT = Path(__file__).resolve().parents[2]
WEIGHTS = {"kernels": 6, "exactness": 6, "bf16": 12, "q8_0": 6, "transformers": 9, "inexact": 8}
CHECKS = ("kernels", "exactness")

_DEVICE = "import jax; d = jax.devices()[0]; print(d.platform, jax.__version__, d.device_kind)"
# Small, but with the heads and the weight type of a real model, and wider than one panel.
_VERIFY = """
import sys
from jaxllm import cli
from tests import tiny_models
shape = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "num_attention_heads": 8}
shape |= {"layers": 1, "max_position_embeddings": 4096}
tiny_models.save("llama", sys.argv[1], dtype="bfloat16", **shape)
sys.exit(cli.run(["verify", "-m", sys.argv[1]]))
"""


def run(arguments: list, limit: float, **variables: str) -> Outcome:
    """Runs Python with these arguments, and keeps what it printed even if it must be stopped."""
    started = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as printed:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=printed,
            stderr=printed,
            start_new_session=True,
        )
        try:
            state = "failed" if process.wait(max(limit, 0)) else "passed"
        except subprocess.TimeoutExpired:
            state = "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its children too, which hold the device
            process.wait()
        printed.seek(0)
        return Outcome(state, time.monotonic() - started, printed.read())


def commands(shape: Path, sizes: dict[str, int], platform: str, scratch: str) -> dict[str, list]:
    single = ["-p", sizes["prompt"], "-n", sizes["new"]]
    batch = ["--batch", sizes["batch"], "--batch-depth", sizes["depth"]]
    bench = ["-m", "jaxllm", "bench", "--json", "--random-weights", shape, *single]
    peer = ["-m", "scripts.checks.accelerator_peer", shape, platform, json.dumps(sizes)]
    return {
        "kernels": ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/accelerators"],
        "exactness": ["-c", _VERIFY, scratch],
        "bf16": [*bench, *batch],
        "q8_0": [*bench, "--quantize", "q8_0"],
        "transformers": peer,
        "inexact": [*bench, *batch, "--inexact"],
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="accelerator")
@click.option(
    "--shape",
    type=click.Path(exists=True, resolve_path=True, path_type=Path),
    default=ROOT / "configs/models/llama-3.1-8b.json",
)
@click.option("--only", type=click.Choice(list(WEIGHTS)), multiple=True, help="May be repeated.")
@click.option("--seconds", type=click.IntRange(min=1), default=470, help="For all parts together.")
@click.option("--prompt", type=click.IntRange(min=1), default=2048)
@click.option("--new", type=click.IntRange(min=2), default=65, help="Tokens to decode.")
@click.option("--batch", type=click.IntRange(min=1), default=64)
@click.option("--depth", type=click.IntRange(min=1), default=512, help="Of the batch.")
def main(out: Path, shape: Path, only: tuple[str, ...], seconds: int, **sizes: int) -> None:
    deadline = time.monotonic() + seconds
    out.mkdir(parents=True, exist_ok=True)
    found = run(["-c", _DEVICE], seconds / 8)
    if found.state != "passed":
        raise click.ClickException(f"JAX did not start ({found.state}):\n{found.printed}")
    platform, version, device = found.printed.splitlines()[-1].split(maxsplit=2)

    names = [name for name in WEIGHTS if name in (only or WEIGHTS)]
    # The checks mostly wait for the compiler, so they share a GPU. A TPU serves one process.
    together = [name for name in names if name in CHECKS and platform == "gpu"]
    stages = [together] * bool(together) + [[name] for name in names if name not in together]
    outcomes: dict[str, Outcome] = {}
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as threads:
        arguments = commands(shape, sizes, platform, scratch)
        for stage in stages:
            left = sum(WEIGHTS[name] for name in names if name not in outcomes)
            limit = (deadline - time.monotonic()) * sum(map(WEIGHTS.__getitem__, stage)) / left
            click.echo(f"{' and '.join(stage)}: up to {limit:.0f} s", err=True)
            modest = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if stage[0] in CHECKS else {}
            others = {x: threads.submit(run, arguments[x], limit, **modest) for x in stage[1:]}
            outcomes[stage[0]] = run(arguments[stage[0]], limit, **modest)
            outcomes |= {name: future.result() for name, future in others.items()}

            text, all_met = report(f"{device}, JAX {version}", shape.stem, sizes, outcomes)
            log = "".join(f"==== {name}\n{x.printed}\n" for name, x in outcomes.items())
            for name, content in {"report.md": text, "log.txt": log}.items():
                with replacing(out / name) as partial:
                    partial.write_text(content, encoding="utf-8")
    click.echo(text)
    sys.exit(0 if all_met else 1)


if __name__ == "__main__":
    main()
