"""Checks and times this checkout on the machine's accelerator, and writes a report.

Start it through `scripts/check_accelerator`. The parts run in order of value, each as a process
with its own time limit, so a crash or a hang costs that part alone. The report is saved after each.
On a CPU it is a rehearsal, with the CUDA kernels on the host shim and a tiny model to time.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import click

from jaxllm.files.disk import replacing
from scripts import build_kernels
from scripts.checks.accelerator_report import (
    BENCHMARKS,
    TARGET_SHAPE,
    TARGET_SIZES,
    Outcome,
    report,
)

ROOT = Path(__file__).resolve().parents[2]
# The checks mostly wait for compilers, so they share a GPU. Nothing runs beside a benchmark.
CHECKS = ("launcher", "digests", "kernels", "contract", "portable contract")
CUDA_ONLY = ("launcher", "digests", "portable contract", "portable")
REHEARSAL_SIZES = {"prompt": 64, "batch": 4, "depth": 16}

_DEVICE = "import jax; d = jax.devices()[0]; print(d.platform, jax.__version__, d.device_kind)"
# Small, but with the heads and the weight type of a real model, and wider than one panel.
_VERIFY = """
import sys
from jaxllm import cli
from tests import tiny_models
shape = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "num_attention_heads": 8}
shape |= {"layers": 1, "max_position_embeddings": 4096}
tiny_models.save("llama", sys.argv[1], dtype="bfloat16", **shape)
sys.exit(cli.run(["verify", "-m", *sys.argv[1:]]))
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
    portable = ["--arithmetic", "portable"]
    pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    pytest += ["--numprocesses", min((os.cpu_count() or 1) // 4, 4)] * (platform == "gpu")
    first = "tests/cuda/test_launcher.py", "tests/cuda/test_models.py"
    rest = ["tests/tpu"] if platform == "tpu" else ["tests/cuda", *(f"--ignore={x}" for x in first)]
    every = {
        "launcher": [*pytest, first[0]],
        "digests": [*pytest, first[1]],
        "kernels": [*pytest, *rest],
        "contract": ["-c", _VERIFY, f"{scratch}/default"],
        "portable contract": ["-c", _VERIFY, f"{scratch}/portable", *portable],
        "bf16": [*bench, *batch],
        "portable": [*bench, *portable],
        "q8_0": [*bench, "--quantize", "q8_0"],
        "q4_k_m": [*bench, "--quantize", "q4_k_m"],
        "transformers": [
            "-m",
            "scripts.checks.accelerator_peer",
            shape,
            platform,
            json.dumps(sizes),
        ],
        "inexact": [*bench, *batch, "--inexact"],
    }
    return {name: x for name, x in every.items() if platform != "tpu" or name not in CUDA_ONLY}


def outcomes_of(
    parts: dict[str, list], share: bool, deadline: float
) -> Iterator[tuple[str, Outcome]]:
    """A stage may take a third of the time that is left, and the last ones more."""
    together = [name for name in parts if name in CHECKS and share]
    stages = [together] * bool(together) + [[name] for name in parts if name not in together]
    for done, stage in enumerate(stages):
        limit = (deadline - time.monotonic()) / min(len(stages) - done, 3)
        click.echo(f"{', '.join(stage)}: up to {limit:.0f} s", err=True)
        modest = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if stage[0] in CHECKS else {}
        with ThreadPoolExecutor(len(stage)) as threads:
            running = {threads.submit(run, parts[name], limit, **modest): name for name in stage}
            yield from ((running[future], future.result()) for future in as_completed(running))


@click.command("scripts/check_accelerator", help=__doc__)
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="accelerator")
@click.option("--shape", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--only", type=click.Choice(CHECKS + BENCHMARKS), multiple=True, help="Repeatable.")
@click.option("--seconds", type=click.IntRange(min=1), default=470, help="For all parts.  [470]")
@click.option("--prompt", type=click.IntRange(min=1), help="[2048]")
@click.option("--new", type=click.IntRange(min=2), default=65, help="Tokens to decode.  [65]")
@click.option("--batch", type=click.IntRange(min=1), help="[64]")
@click.option("--depth", type=click.IntRange(min=1), help="Of the batch.  [512]")
def main(out: Path, shape: Path | None, only: tuple[str, ...], seconds: int, **given: int) -> None:
    deadline = time.monotonic() + seconds
    out.mkdir(parents=True, exist_ok=True)
    if not (build_kernels.LIBRARY.exists() and build_kernels.LAUNCHER.exists()):
        build_kernels.build()
    found = run(["-c", _DEVICE], seconds / 8)
    if found.state != "passed":
        raise click.ClickException(f"JAX did not start ({found.state}):\n{found.printed}")
    platform, version, device = found.printed.splitlines()[-1].split(maxsplit=2)
    name, sizes = ("tiny", REHEARSAL_SIZES) if platform == "cpu" else (TARGET_SHAPE, TARGET_SIZES)
    shape = shape or ROOT / f"configs/models/{name}.json"
    sizes = sizes | {key: value for key, value in given.items() if value}

    outcomes: dict[str, Outcome] = {}
    with tempfile.TemporaryDirectory() as scratch:
        every = commands(shape, sizes, platform, scratch)
        if not (parts := {name: x for name, x in every.items() if name in (only or every)}):
            raise click.ClickException(f"a {platform.upper()} has none of those parts")
        for name, outcome in outcomes_of(parts, platform == "gpu", deadline):
            outcomes[name] = outcome
            text, all_met = report(f"{device}, JAX {version}", shape.stem, sizes, outcomes)
            log = "".join(f"==== {name}\n{x.printed}\n" for name, x in outcomes.items())
            for file, content in {"report.md": text, "log.txt": log}.items():
                with replacing(out / file) as partial:
                    partial.write_text(content, encoding="utf-8")
    click.echo(text)
    sys.exit(0 if all_met else 1)


if __name__ == "__main__":
    main()
